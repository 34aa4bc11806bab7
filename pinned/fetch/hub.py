"""Lists and downloads models and data sets from the Hugging Face Hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.fetch import hub_http
from samebits._pinned.fetch.hub_address import HubAddress
from samebits._pinned.fetch.retry import HttpStatusError, RetryPolicy
from samebits._pinned.fetch.web import download_resumable

_MAX_TIMEOUT_SECONDS = 86_400
_MAX_RESPONSE_BYTES = 64 << 20
_MAX_TREE_PAGES = 2000
"""The Hub returns up to 1,000 entries per page."""


class RemoteFileInfo(NamedTuple):
    """A file's metadata from the Hub. A mirror may omit `size`, and only LFS files have a `sha256`."""

    size: int | None
    sha256: str | None


@dataclass(frozen=True)
class Snapshot:
    """The files of a repository at one commit."""

    commit: str
    files: dict[str, RemoteFileInfo]


def find_in_hub_cache(file: HubAddress) -> Path | None:
    """Return the copy of `file` in huggingface_hub's cache, or None. Using it avoids storing a model twice."""
    path = try_to_load_from_cache(file.repo, file.path, revision=file.revision, repo_type=file.repo_type)
    return Path(path).resolve() if isinstance(path, str) else None


def download_file(file: HubAddress, directory: Path | None = None) -> Path:
    """Download `file` into `directory`, or else into huggingface_hub's cache, and return its path.

    huggingface_hub does the transfer where only it can: from Xet storage, and into its own cache.
    """
    if directory is None and re.fullmatch("[0-9a-f]{40}", file.revision or "") and find_in_hub_cache(file):
        return _download_with_library(file, None)
    # This request also checks that the token may be sent, and fails quickly when offline.
    response, _ = hub_http.fetch_response(file, "HEAD", file.url)
    if directory is None or ("X-Xet-Hash" in response.headers and not constants.HF_HUB_DISABLE_XET):
        return RetryPolicy(file).run(partial(_download_with_library, file, directory))
    (target := directory / file.path).parent.mkdir(parents=True, exist_ok=True)
    return download_resumable(file, partial(hub_http.send_request, file, "GET", file.url), target, decode=True)


def _download_with_library(file: HubAddress, directory: Path | None) -> Path:
    """Call `hf_hub_download`, and convert its errors to a one-line error about `file` or to TransientError."""
    # httpcore2 raises OverflowError for a connect timeout above 2**31 ms, which users set to mean "none".
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    disable_progress_bars()
    try:
        return Path(
            hf_hub_download(file.repo, file.path, repo_type=file.repo_type, revision=file.revision, local_dir=directory)
        )
    except errors.HFValidationError as error:
        raise SamebitsError(f"{file}: {error}") from None
    except errors.GatedRepoError:
        raise Unavailable(f"{file}: {hub_http.MESSAGES_BY_ERROR_CODE['GatedRepo']}") from None
    except httpx2.LocalProtocolError, UnicodeEncodeError:
        raise SamebitsError(f"{file}: {hub_http.MALFORMED_TOKEN_MESSAGE}") from None
    except (httpx2.HTTPError, errors.EntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        cause = (error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None) or error
        if isinstance(cause, errors.HfHubHTTPError):
            hub_http.check_hub_status(file, cause.response)
        reason = str(cause).partition("\n")[0]
        raise Unavailable(f"{file}: cannot be downloaded from the Hub: {reason}") from None


def fetch_file_info(file: HubAddress) -> RemoteFileInfo:
    """Return the metadata that a listing omits. A plain ETag is ignored: a CDN's only resembles a sha256."""
    response, _ = hub_http.fetch_response(file, "HEAD", file.url)
    size = response.headers.get("X-Linked-Size") or response.headers.get("Content-Length")
    linked_etag = response.headers.get("X-Linked-Etag", "") if hub_http.is_hub_url(response.url) else ""
    return _parse_file_info(size, linked_etag.strip('"'))


def _parse_file_info(size: object, sha256: object) -> RemoteFileInfo:
    """Validate a size and a digest from the Hub. An invalid one becomes None."""
    return RemoteFileInfo(
        int(str(size)) if re.fullmatch("[0-9]{1,18}", str(size)) else None,
        str(sha256) if re.fullmatch("[0-9a-f]{64}", str(sha256)) else None,
    )


def fetch_snapshot(repository: HubAddress) -> Snapshot:
    """Resolve the revision to a commit, and list that commit through the tree API.

    The revision's `siblings` can be incomplete for a large repository, but some mirrors have nothing else.
    """
    api_url = f"{constants.ENDPOINT}/api/{repository.repo_type}s/{repository.repo}"
    revision_url = f"{api_url}/revision/{quote(repository.revision or 'main', safe='')}?blobs=true"
    _, body = hub_http.fetch_response(repository, "GET", revision_url, _MAX_RESPONSE_BYTES)
    with _convert_parse_errors(repository):
        info = json.loads(body)
        if not re.fullmatch("[0-9a-f]{40}", commit := info["sha"]):
            raise ValueError(commit)
        files = _parse_entries(info.get("siblings") or [], "rfilename", "sha256")
    page_count = 0
    try:
        for page in _fetch_tree_pages(repository, f"{api_url}/tree/{commit}"):
            page_count += 1
            for name, file in page.items():
                sibling = files.get(name, file)
                size = sibling.size if file.size is None else file.size
                files[name] = RemoteFileInfo(size, file.sha256 or sibling.sha256)
    except HttpStatusError as error:
        if page_count or not files:
            raise
        progress.log_info(
            f"{repository}: the tree API answered {error.status_code}; "
            "using the revision's `siblings`, which can omit files of a large repository."
        )
    return Snapshot(commit, files)


def _fetch_tree_pages(repository: HubAddress, tree_url: str) -> Iterator[dict[str, RemoteFileInfo]]:
    query, seen_queries = "recursive=true&expand=false", set[str]()
    while query not in seen_queries and len(seen_queries) < _MAX_TREE_PAGES:
        seen_queries.add(query)
        response, body = hub_http.fetch_response(repository, "GET", f"{tree_url}?{query}", _MAX_RESPONSE_BYTES)
        with _convert_parse_errors(repository):
            page = _parse_entries([entry for entry in json.loads(body) if entry["type"] == "file"], "path", "oid")
            next_link = response.links.get("next")
            # Only the cursor is taken, since a mirror may pass on a link to the Hub behind it.
            query = httpx2.URL(next_link["url"]).query.decode() if next_link else ""
        yield page
        if not next_link:
            return
    raise Unavailable(f"{repository}: the tree listing does not end after {len(seen_queries):,} pages")


def _parse_entries(entries: Any, path_key: str, digest_key: str) -> dict[str, RemoteFileInfo]:
    return {
        entry[path_key]: _parse_file_info(entry.get("size"), (entry.get("lfs") or {}).get(digest_key))
        for entry in entries
        if not {"", ".", ".."} & set(entry[path_key].split("/"))
    }


@contextmanager
def _convert_parse_errors(repository: HubAddress) -> Iterator[None]:
    try:
        yield
    except ValueError, KeyError, TypeError, AttributeError, RecursionError, httpx2.InvalidURL:
        raise Unavailable(f"{repository}: the Hub's response is not a valid file listing") from None
