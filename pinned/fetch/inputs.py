"""A recipe input: files pinned by sha256, and their source.

Every manifest reader imports this module, so the slow HTTP and archive libraries are imported on first use.
"""

import re
import shutil
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, Field, model_validator

from samebits._pinned.common.digests import compute_file_sha256, require_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.paths import join_safe_path, validate_relative_name
from samebits._pinned.common.validation import Commit, Digest, RelativeName, StrictModel
from samebits._pinned.fetch import downloads
from samebits._pinned.fetch.hub_address import HubAddress
from samebits._pinned.runtime.cache import Cache

_SECRET_IN_QUERY = re.compile(r"(token|key|sig|signature|secret|credential|password|auth)[^&=]*=", re.IGNORECASE)


def _validate_public_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError("must start with https:// or http://")
    if "@" in parts.netloc or _SECRET_IN_QUERY.search(parts.query):
        raise ValueError("contains a credential, which would be published; download the file and set `path`")
    return url


def _validate_local_directory(path: str) -> str:
    return "." if path in (".", "./") else validate_relative_name(path.removeprefix("./").removesuffix("/"))


class CheckedFile(NamedTuple):
    """A file's identity at the time that its digest was verified."""

    path: Path
    stat_key: tuple[int, int, int]

    @classmethod
    def from_path(cls, path: Path) -> CheckedFile:
        status = path.stat()
        return cls(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))

    def require_unchanged(self) -> None:
        """Raise SamebitsError if the file has been replaced or modified since."""
        if CheckedFile.from_path(self.path) != self:
            raise SamebitsError(f"{self.path} changed after its digest was checked, so its outputs are discarded")


class PypiArchive(StrictModel):
    """An sdist or wheel on the package index."""

    package: Annotated[str, Field(pattern=r"^[\w.-]+$")]
    """The project name on the package index."""
    archive: Annotated[str, Field(pattern=r"^[\w.+!-]+\.(tar\.gz|zip|whl)$")]
    """The file name of the sdist or wheel."""
    sha256: Digest
    """The sha256 of the archive."""
    folder: RelativeName | None = None
    """The directory inside the archive that contains the files. Defaults to the archive's root."""

    def fetch(self, cache: Cache) -> Path:
        """Return the cached archive, after downloading it if it is absent."""

        def download_archive(scratch: Path) -> Path:
            from samebits._pinned.fetch import pypi

            cache.require_network(self.archive)
            return pypi.download_archive(self.package, self.archive, scratch)

        return downloads.get_or_download(cache, self.sha256, self.archive, download_archive)

    def extract(self, cache: Cache, name: str, target: Path) -> Path:
        """Write the archive member `name` to `target`, and return `target`."""
        import tarfile
        import zipfile

        member = f"{self.folder}/{name}" if self.folder else name
        path = self.fetch(cache)
        try:
            with tarfile.open(path) if self.archive.endswith(".gz") else zipfile.ZipFile(path) as archive:
                open_member = archive.extractfile if isinstance(archive, tarfile.TarFile) else archive.open
                if (member_stream := open_member(member)) is None:
                    raise KeyError(member)
                with member_stream, target.open("wb") as stream:
                    shutil.copyfileobj(member_stream, stream)
        except KeyError:
            raise SamebitsError(f"{self.archive} has no file {member}") from None
        return target


class Input(StrictModel):
    """Files pinned by sha256, from exactly one of `hub`, `pypi`, `url` and `path`."""

    hub: Annotated[str, Field(pattern=r"^(datasets/)?[\w.-]+/[\w.-]+$")] | None = None
    """A Hub repository: `OWNER/REPO` or `datasets/OWNER/REPO`. Requires `revision`."""
    revision: Commit | None = None
    """The full commit hash in the `hub` repository."""
    pypi: PypiArchive | None = None
    """An archive on the package index that contains the files."""
    url: Annotated[str, AfterValidator(_validate_public_url)] | None = None
    """The HTTP(S) URL of one file, or of a directory if it ends with `/`. It must not contain a credential."""
    path: Annotated[str, AfterValidator(_validate_local_directory)] | None = None
    """A local directory, relative to the recipe's directory and inside it."""
    public: bool | None = None
    """Whether a new release may publish outputs from which this local input's text can be recovered."""
    files: Annotated[dict[RelativeName, Digest], Field(min_length=1)]
    """The sha256 of each file, by relative path."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(source is not None for source in (self.hub, self.pypi, self.url, self.path)) != 1:
            raise ValueError("exactly one of `hub`, `pypi`, `url` and `path` is required")
        if (self.hub is None) != (self.revision is None):
            raise ValueError("`hub` and `revision` must be set together")
        if self.url and not self.url.endswith("/") and len(self.files) > 1:
            raise ValueError("`url` must be a directory, ending with /, when `files` has several entries")
        return self

    def fetch(self, name: str, cache: Cache) -> Path:
        """Return the verified file `name`, from the cache or from the source."""
        sha256 = self.files[name]
        if self.hub:
            from samebits._pinned.fetch import hub

            address = HubAddress.parse(f"hf://{self.hub}@{self.revision}/{name}")
            if (path := hub.find_in_hub_cache(address)) and compute_file_sha256(path) == sha256:
                return path

        def download_file(scratch: Path) -> Path:
            if self.pypi:
                return self.pypi.extract(cache, name, scratch / "member")
            if self.hub:
                cache.require_network(address)
                return hub.download_file(address, scratch)
            if self.url:
                from samebits._pinned.fetch import web

                cache.require_network(self.url)
                return web.download_url(self.url + quote(name) * self.url.endswith("/"), scratch / "download")
            raise Unavailable(f"{self.path}/{name} is missing; pass its directory with --input NAME=DIR")

        return downloads.get_or_download(cache, sha256, f"{self.hub}/{name}" if self.hub else name, download_file)

    def find_local_files(self, directory: Path, subdirectory: str = ".") -> dict[str, CheckedFile]:
        """Return the files that exist in `directory / subdirectory`, after verifying their digests."""
        paths = {name: join_safe_path(directory, f"{subdirectory}/{name}") for name in self.files}
        checked_files = {name: CheckedFile.from_path(path) for name, path in paths.items() if path.is_file()}
        for name in checked_files:
            require_sha256(paths[name], self.files[name], paths[name])
        return checked_files
