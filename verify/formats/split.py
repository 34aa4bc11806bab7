"""A GGUF model in one file or in several shards."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.formats.header import Header, PrefixBuffer, Tensor
from samebits._verify.formats.reader import get_file_format, read_complete_gguf_header
from samebits._verify.storage.base import ByteSource, Directory
from samebits._verify.storage.locations import open_location

SPLIT_KEYS = _SHARD_INDEX_KEY, _SHARD_COUNT_KEY, _TENSOR_COUNT_KEY = "split.no", "split.count", "split.tensors.count"
_OPEN_FILE_LIMIT = 10_240
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class Shard(NamedTuple):
    """One open file of a model."""

    source: ByteSource
    prefix: PrefixBuffer
    header: Header


class StoredTensor(NamedTuple):
    """A tensor and the shard that contains it."""

    tensor: Tensor
    shard: Shard

    @property
    def start(self) -> int:
        """The offset of the tensor's data in its shard."""
        return self.shard.header.data_offset + self.tensor.offset


class GgufModel(AbstractContextManager["GgufModel"]):
    """An open GGUF model. An unsplit file has one shard. Leaving the context closes every shard."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards, self.name = shards, shards[0].source.name
        self.header, self.prefix = shards[0].header, shards[0].prefix
        self.fields = [field for field in self.header.fields if field.key not in SPLIT_KEYS]
        self.tensors: dict[str, StoredTensor] = {}
        for shard in shards:
            for tensor in shard.header.tensors:
                if duplicate := self.tensors.get(tensor.name):
                    raise SamebitsError(
                        f"{shard.source.name}: tensor {tensor.name} is also in {duplicate.shard.source.name}"
                    )
                self.tensors[tensor.name] = StoredTensor(tensor, shard)

    def __exit__(self, *_: object) -> None:
        for shard in self.shards:
            shard.source.close()


def open_model(location: str | Path) -> GgufModel:
    """Open `location`: a GGUF, any one of its shards, or a directory that contains one model."""
    if isinstance(resolved := open_location(location), ByteSource):
        return _open_shards(resolved, str(location), _open_file_if_present)
    models = group_model_shards(resolved.list_visible_names())
    if len(models) != 1:
        model_names = ", ".join(names[0] for names in models) or "none"
        raise SamebitsError(f"{location}: expected one GGUF model in this directory, found {model_names}")
    return open_model_in_directory(resolved, models[0][0])


def open_model_in_directory(directory: Directory, name: str) -> GgufModel:
    """Open the model that file `name` belongs to. Raise Unavailable if it or another shard is absent."""
    if (source := directory.open(name)) is None:
        raise Unavailable(f"{name} is absent from {directory}")
    return _open_shards(source, name, directory.open)


def group_model_shards(names: Iterable[str]) -> list[list[str]]:
    """Return the GGUF files in `names`, grouped by model, with each model's shards in order."""
    models: dict[object, list[str]] = {}
    for name in sorted(names):
        if get_file_format(name) == "gguf":
            match = _SHARD_NAME.fullmatch(name)
            models.setdefault(match.group(1, 3) if match else name, []).append(name)
    return list(models.values())


def _open_file_if_present(location: str) -> ByteSource | None:
    with suppress(FileNotFoundError):
        if isinstance(resolved := open_location(location), ByteSource):
            return resolved
    return None


def _open_shards(first_source: ByteSource, name: str, open_shard: Callable[[str], ByteSource | None]) -> GgufModel:
    with ExitStack() as stack:

        def read_shard(source: ByteSource) -> Shard:
            prefix = PrefixBuffer(stack.enter_context(source))
            return Shard(source, prefix, read_complete_gguf_header(prefix))

        shards = [read_shard(first_source)]
        if other_names := _get_other_shard_names(name, shards[0].header):
            _raise_open_file_limit()
        for other_name in other_names:
            if (source := open_shard(other_name)) is None:
                raise Unavailable(f"{other_name} is absent; it is a shard of the same model as {first_source.name}")
            shards.append(read_shard(source))
        model = GgufModel(_sort_shards(shards) if len(shards) > 1 else shards)
        stack.pop_all()
    return model


def _raise_open_file_limit() -> None:
    """Raise RLIMIT_NOFILE. Every shard stays open, and the default on macOS is 256."""
    with suppress(ImportError, ValueError):
        import resource  # Not available on Windows.

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILE_LIMIT:
            soft = hard if 0 <= hard < _OPEN_FILE_LIMIT else _OPEN_FILE_LIMIT
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _get_other_shard_names(name: str, header: Header) -> list[str]:
    count = header.get_value(_SHARD_COUNT_KEY)
    # Merging leaves the split keys in the header: llama-gguf-split sets the count to 0, other tools keep it.
    if not isinstance(count, int) or count < 2:
        return []
    match = _SHARD_NAME.fullmatch(name)
    if match and int(match[3]) == count and 1 <= int(match[2]) <= count:
        numbers = (number for number in range(1, count + 1) if number != int(match[2]))
        return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in numbers]
    if not header.get_value(_SHARD_INDEX_KEY) and header.get_value(_TENSOR_COUNT_KEY) == len(header.tensors):
        return []
    raise SamebitsError(
        f"{name}: {_SHARD_COUNT_KEY} is {count}, but the other shards cannot be located: "
        f"the file name must end like -00001-of-{count:05}.gguf"
    )


def _sort_shards(shards: list[Shard]) -> list[Shard]:
    """Sort `shards` by their `split.no` key, not by file name, and validate the tensor count."""
    by_number = {str(shard.header.get_value(_SHARD_INDEX_KEY)): shard for shard in shards}
    name, count = shards[0].source.name, len(shards)
    if missing := [number for number in range(count) if str(number) not in by_number]:
        raise SamebitsError(f"{name}: none of its {count} shards has {_SHARD_INDEX_KEY} = {missing[0]}")
    tensor_count = sum(len(shard.header.tensors) for shard in shards)
    for shard in shards:
        if (recorded_count := shard.header.get_value(_TENSOR_COUNT_KEY)) not in (None, tensor_count):
            raise SamebitsError(
                f"{shard.source.name}: {_TENSOR_COUNT_KEY} is {recorded_count}, but the shards contain {tensor_count}"
            )
    return [by_number[str(number)] for number in range(count)]
