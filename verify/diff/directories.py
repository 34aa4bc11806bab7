"""Compare two directories file by file. A model that is renamed or sharded differently is compared as a unit."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import PurePosixPath

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.core.checks import create_mismatch, create_note, create_unchecked
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.text import format_name_list
from samebits._verify.diff.difference import SIDES, Difference, check_presence
from samebits._verify.diff.files import BothFilesCorruptError, check_bytes, compare_files, read_shard
from samebits._verify.diff.manifests import compare_provenance, try_read_manifest
from samebits._verify.diff.models import compare_models
from samebits._verify.formats.header import Format
from samebits._verify.formats.reader import get_file_format
from samebits._verify.formats.split import GgufModel, group_model_shards, open_model_in_directory
from samebits._verify.storage.base import ByteSource, Directory


def compare_directories(first: Directory, second: Directory, *, headers_only: bool) -> Iterator[Difference]:
    """Yield the difference of each file name, then of the models that have no file name in common."""
    first_names, second_names = first.list_visible_names(), second.list_visible_names()
    if not first_names and not second_names:
        raise SamebitsError(f"nothing to compare: neither {first} nor {second} contains a file")
    common_names = set(first_names) & set(second_names)

    def compare_entry(name: str) -> Difference:
        with _open_file(first, name) as first_source, _open_file(second, name) as second_source:
            return _compare_same_name_files(name, first_source, second_source, headers_only)

    # One comparison uses all cores, except during its headers and last tensor. A second one uses that idle time.
    yield from map_in_threads(compare_entry, sorted(common_names), 2)
    unpaired_names = [[name for name in names if name not in common_names] for names in (first_names, second_names)]
    for index, names in enumerate(unpaired_names):
        yield from (check_presence(name, "present", is_in_first=index == 0) for name in names)
    for side, directory in zip(SIDES, (first, second), strict=True):
        if hidden_names := directory.list_hidden_names():
            message = f"{format_name_list(hidden_names)}: hidden, so not compared"
            yield Difference(side, [create_note(DiffCode.HIDDEN_FILES, side, "other files", message)])

    for file_format in ("gguf", "safetensors"):
        with ExitStack() as stack:
            first_model = _open_single_model(stack, first, unpaired_names[0], file_format)
            second_model = _open_single_model(stack, second, unpaired_names[1], file_format)
            if first_model and second_model:
                subject = f"{PurePosixPath(first_model.name).name} and {PurePosixPath(second_model.name).name}"
                yield compare_models(subject, first_model, second_model, headers_only=headers_only)


def _compare_same_name_files(name: str, first: ByteSource, second: ByteSource, headers_only: bool) -> Difference:
    try:
        difference = compare_files(name, first, second, headers_only=headers_only)
    except BothFilesCorruptError as error:
        unchecked = create_unchecked(FileCode.STRUCTURE, name, "structure", None, str(error))
        return Difference(name, [*check_bytes(name, first, second), unchecked])
    with suppress(SamebitsError):
        if (
            difference.mismatches
            and (first_manifest := try_read_manifest(first))
            and (second_manifest := try_read_manifest(second))
        ):
            # The files are compared directly, so omit the manifest entries that repeat their digests.
            checks = [check for check in compare_provenance(first_manifest, second_manifest) if check.status != "ok"]
            return Difference(name, [create_mismatch(DiffCode.BYTES, name, "bytes", None, "the files differ"), *checks])
    return difference


def _open_single_model(
    stack: ExitStack, directory: Directory, names: list[str], file_format: Format
) -> GgufModel | None:
    """Open the model that consists of the files `names`, or return None unless there is exactly one."""
    names = [name for name in names if get_file_format(name) == file_format]
    with suppress(SamebitsError):
        if file_format == "safetensors" and names:
            return GgufModel(
                [read_shard(stack.enter_context(_open_file(directory, name)), file_format) for name in names]
            )
        if len(group_model_shards(names)) == 1:
            return stack.enter_context(open_model_in_directory(directory, names[0]))
    return None


def _open_file(directory: Directory, name: str) -> ByteSource:
    if (source := directory.open(name)) is None:
        raise Unavailable(f"{name}: the file was removed from {directory} during the comparison")
    return source
