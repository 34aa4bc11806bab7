"""Directories and files on the Hugging Face Hub, resolved to one commit."""

from dataclasses import replace
from weakref import WeakValueDictionary

from huggingface_hub import constants

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.fetch import hub
from samebits._pinned.fetch.hub import Snapshot
from samebits._pinned.fetch.hub_address import HubAddress
from samebits._verify.storage.base import ByteSource, Directory, is_tool_metadata
from samebits._verify.storage.local import LocalFile
from samebits._verify.storage.remote_file import RemoteFile

_open_snapshots: WeakValueDictionary[tuple[str, HubAddress], Snapshot] = WeakValueDictionary()
"""While any file of a revision is open, the revision resolves to the same commit, even if the branch moves."""


class HubDirectory(Directory):
    """A directory of a Hub repository at one commit."""

    remote = True

    def __init__(self, address: HubAddress) -> None:
        repository = HubAddress(address.repo, address.repo_type, address.revision or "main")
        self._snapshot = _open_snapshots.get((constants.ENDPOINT, repository)) or hub.fetch_snapshot(address)
        for revision in (repository.revision, self._snapshot.commit):
            _open_snapshots[constants.ENDPOINT, replace(repository, revision=revision)] = self._snapshot
        self.address = replace(address, revision=self._snapshot.commit)
        self._prefix = f"{address.path}/" if address.path else ""

    def open(self, name: str) -> ByteSource | None:
        if (file_info := self._snapshot.files.get(self._prefix + name)) is None:
            return None
        file = replace(self.address, path=self._prefix + name)
        if file_info.size is None:
            file_info = self._snapshot.files[file.path] = hub.fetch_file_info(file)
        if file_info.size is None:
            raise Unavailable(f"{file}: the Hub does not report its size")
        cached_path = hub.find_in_hub_cache(file)
        if cached_path and cached_path.stat().st_size == file_info.size:
            source: ByteSource = LocalFile(cached_path)
            source.is_cached_copy = True
        else:
            source = RemoteFile(file, file_info.size)
        source.name, source.hub_sha256, source.directory = str(file), file_info.sha256, self
        return source

    def list_all_names(self) -> list[str]:
        names = (name.removeprefix(self._prefix) for name in self._snapshot.files if name.startswith(self._prefix))
        return [name for name in names if not any(map(is_tool_metadata, name.split("/")))]

    def exists(self) -> bool:
        """Return whether the directory is the repository root or contains a file."""
        return not self._prefix or any(name.startswith(self._prefix) for name in self._snapshot.files)

    def __str__(self) -> str:
        return str(self.address)


def split_hub_address(address: HubAddress) -> tuple[HubDirectory, str]:
    """Return the parent directory of `address` and its base name."""
    parent, _, name = address.path.rpartition("/")
    return HubDirectory(replace(address, path=parent)), name


def open_hub_location(address: HubAddress) -> ByteSource | Directory:
    """Open the file or directory at `address`."""
    parent, name = split_hub_address(address)
    if source := parent.open(name):
        return source
    if not (directory := HubDirectory(address)).exists():
        raise SamebitsError(f"{address}: no such file or directory in commit {parent.address.revision}")
    return directory
