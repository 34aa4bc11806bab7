"""The file and directory interfaces through which every check reads."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.limits import MIB

_TOOL_METADATA_PATTERN = re.compile(r"\.git[a-z]*|\.samebits-(wrote\.json|[0-9a-f]+\.part)|\.cache|\.DS_Store")


class ByteSource(ABC):
    """A random-access file. Reads are thread-safe."""

    name: str
    size: int
    remote: bool = False
    """Whether each read is a network request, so that few large reads are faster than many small ones."""
    hub_sha256: str | None = None
    """The digest that the Hub reports. It was not computed from the bytes."""
    is_cached_copy: bool = False
    """Whether this is a Hub file that is read from huggingface_hub's cache."""
    directory: Directory | None = None
    """A strong reference to a Hub file's directory, which keeps the revision at its commit while the file is in use."""

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Return exactly `length` bytes at `offset`. The range must be within the file."""

    def iter_chunks(self, start: int, stop: int) -> Iterator[bytes]:
        """Stream the bytes from `start` to `stop`."""
        # Small enough to stay in the CPU cache from one digest to the next.
        return self.iter_reads(start, stop, MIB)

    def iter_reads(self, start: int, stop: int, length: int) -> Iterator[bytes]:
        """Yield the bytes from `start` to `stop`, with one `read` for every `length` bytes."""
        return (self.read(offset, min(length, stop - offset)) for offset in range(start, stop, length))

    def read_all(self, limit: int) -> bytes:
        """Return the whole file. Raise SamebitsError if it exceeds `limit` bytes."""
        if self.size > limit:
            raise SamebitsError(
                f"{self.name}: size {self.size:,} bytes exceeds the limit of {limit:,} for this kind of file"
            )
        return self.read(0, self.size)

    def close(self) -> None:  # noqa: B027 - optional for subclasses
        """Release the underlying resources."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Directory(ABC):
    """A local or remote directory. `str` returns its address."""

    remote: bool = False

    @abstractmethod
    def open(self, name: str) -> ByteSource | None:
        """Open the file with the relative path `name`. Return None if it does not exist."""

    @abstractmethod
    def list_all_names(self) -> Iterable[str]:
        """Return the relative path of every file, except those for which `is_tool_metadata` is true.

        A directory that cannot be traversed is returned as `name/`, for which `open` raises the cause.
        """

    def read_file[T](self, reader: Callable[[ByteSource], T], name: str) -> T | None:
        """Return the result of `reader` on the file `name`, or None if it does not exist."""
        if (source := self.open(name)) is None:
            return None
        with source:
            return reader(source)

    def list_visible_names(self) -> list[str]:
        """Return the sorted names of the files that are not hidden."""
        return sorted(name for name in self.list_all_names() if not is_hidden(name))

    def list_hidden_names(self) -> list[str]:
        """Return the sorted names of the hidden files."""
        return sorted(name for name in self.list_all_names() if is_hidden(name))


def is_hidden(name: str) -> bool:
    """Return whether any component of the relative path `name` starts with a dot."""
    return "/." in f"/{name}"


def is_tool_metadata(part: str) -> bool:
    """Return whether the path component `part` belongs to samebits, Git, a Hub download or the macOS Finder."""
    return bool(_TOOL_METADATA_PATTERN.fullmatch(part))


class MemorySource(ByteSource):
    """A byte source over `content`."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.size, self.content = name, len(content), content

    def read(self, offset: int, length: int) -> bytes:
        return self.content[offset : offset + length]
