"""Resolves a local path or Hub address to a file or a directory."""

from contextlib import nullcontext
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.fetch.hub_address import HubAddress, is_hub_address
from samebits._verify.storage.base import ByteSource, Directory
from samebits._verify.storage.local import LocalDirectory, LocalFile


def open_location(location: str | Path) -> ByteSource | Directory:
    """Open `location` as a file or a directory, whichever it is."""
    if is_hub_address(location):
        # Imported only for a Hub address, because huggingface_hub and httpx2 add 80 ms to start-up.
        from samebits._verify.storage.hub import open_hub_location

        return open_hub_location(HubAddress.parse(str(location)))
    path = Path(location)
    return LocalDirectory(path) if path.is_dir() else LocalFile(path)


def open_file(location: str | Path) -> ByteSource:
    """Open `location`. Raise SamebitsError if it is a directory."""
    if isinstance(resolved := open_location(location), Directory):
        raise SamebitsError(f"{location}: expected a file, found a directory")
    return resolved


def split_location(location: str | Path) -> tuple[Directory, str]:
    """Return the parent directory of `location` and its base name. `location` may be a `ByteSource.name`."""
    if is_hub_address(location):
        from samebits._verify.storage.hub import split_hub_address

        return split_hub_address(HubAddress.parse(str(location)))
    return LocalDirectory(Path(location).parent), Path(location).name


def get_local_path(location: str | Path) -> Path:
    """Return a local path for `location`. A Hub file is downloaded into huggingface_hub's cache."""
    if not is_hub_address(location):
        return Path(location)
    from samebits._pinned.fetch.hub import download_file

    with open_file(location) as source:
        title = f"download {source.name} ({source.size / 1e6:,.0f} MB)"
        with progress.track_task(title) if source.remote else nullcontext():
            path = download_file(HubAddress.parse(source.name))
    if path.stat().st_size != source.size:
        raise SamebitsError(f"{path.resolve()}: this cached copy of {source.name} has the wrong size; delete it")
    return path
