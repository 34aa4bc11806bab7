"""The content-addressed cache of downloaded files."""

from collections.abc import Callable
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256, compute_json_sha256, has_sha256
from samebits._pinned.common.errors import DigestMismatchError
from samebits._pinned.runtime.cache import Cache, mark_used


def mark_download_used(cache: Cache, sha256: str) -> None:
    """Protect the download from pruning, although this run does not read it."""
    mark_used(_get_cache_path(cache, sha256))


def get_or_download(cache: Cache, sha256: str, name: str, download: Callable[[Path], Path]) -> Path:
    """Return the cached file with the digest `sha256`. On a miss, `download` writes it to a given directory."""
    # The lock includes `name`, since extracting an archive member acquires the archive's lock inside its own.
    with cache.lock(compute_json_sha256([sha256, name])):
        if not has_sha256(path := _get_cache_path(cache, sha256), sha256):
            download_to_cache(cache, name, download, sha256)
        return mark_used(path)


def download_to_cache(cache: Cache, name: str, download: Callable[[Path], Path], expected: str | None = None) -> str:
    """Cache a downloaded file and return its sha256, which must equal `expected` unless that is None."""
    with cache.create_scratch_directory() as scratch, progress.track_task(f"fetch {name}"):
        sha256 = compute_file_sha256(downloaded_path := download(scratch))
        if expected not in (None, sha256):
            raise DigestMismatchError(name, f"sha256 {expected}", f"sha256 {sha256}")
        (path := _get_cache_path(cache, sha256)).parent.mkdir(exist_ok=True)
        downloaded_path.chmod(0o444)
        return mark_used(downloaded_path.replace(path)).name


def _get_cache_path(cache: Cache, sha256: str) -> Path:
    return (cache.root / "inputs").resolve() / sha256
