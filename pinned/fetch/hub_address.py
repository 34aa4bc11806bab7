"""Hugging Face Hub addresses. huggingface_hub is slow to import, so it is imported only when one is used."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from samebits._pinned.common.errors import SamebitsError

# One slash is accepted, since `Path` collapses two into one.
_SCHEME, _SITE = r"(?i:hf)://?", r"(?i:https?://(?:www\.)?(?:huggingface|hf)\.co)/"
_ADDRESS_SYNTAX = "a Hub address is hf://[datasets/]OWNER/REPO[@REVISION][/PATH]"


def is_hub_address(location: str | Path) -> bool:
    """Return whether `location` is an hf:// address or a huggingface.co URL."""
    return bool(re.match(f"{_SCHEME}|{_SITE}", str(location)))


@dataclass(frozen=True)
class HubAddress:
    """hf://[datasets/]OWNER/REPO[@REVISION][/PATH], or the equivalent huggingface.co URL."""

    repo: str
    repo_type: str = "model"
    revision: str | None = None
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> HubAddress:
        """Parse a model or data set address. Spaces, buckets and kernels are refused."""
        from huggingface_hub import errors, parse_hf_uri

        link, is_link = re.subn(f"^{_SITE}", "https://huggingface.co/", text)
        try:
            uri = parse_hf_uri(link if is_link else re.sub(f"^{_SCHEME}", "hf://", text))
        except errors.HfUriError:
            raise SamebitsError(f"{text}: {_ADDRESS_SYNTAX}") from None
        if uri.type not in ("model", "dataset"):
            raise SamebitsError(f"{text}: this is a {uri.type}, and only models and data sets are supported")
        if uri.revision in (".", ".."):
            raise SamebitsError(f"{text}: {_ADDRESS_SYNTAX}")
        path = uri.path_in_repo.replace("%2F", "/") if is_link else uri.path_in_repo
        return cls(uri.id, uri.type, uri.revision, path)

    @property
    def _repo_path(self) -> str:
        return f"datasets/{self.repo}" if self.repo_type == "dataset" else self.repo

    @property
    def url(self) -> str:
        from huggingface_hub import constants

        revision = quote(self.revision or "main", safe="")
        return f"{constants.ENDPOINT}/{self._repo_path}/resolve/{revision}/{quote(self.path)}"

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{self._repo_path}{revision}/{self.path}".removesuffix("/")
