"""The entry point of `diff`: resolve two locations, compare them, and build the report."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Report, Table, create_unchecked
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.diff.causes import explain_difference
from samebits._verify.diff.difference import SIDES, Difference
from samebits._verify.diff.directories import compare_directories
from samebits._verify.diff.files import compare_files
from samebits._verify.diff.manifests import compare_manifests, try_read_manifest
from samebits._verify.diff.models import compare_models
from samebits._verify.formats.split import open_model
from samebits._verify.storage.base import ByteSource, Directory
from samebits._verify.storage.locations import open_location


def diff_locations(first: str | Path, second: str | Path, *, headers_only: bool = False) -> Report:
    """Compare two models, other files, directories or manifests. Each may be local or on the Hub."""
    with ExitStack() as stack:
        first_source, second_source = (
            stack.enter_context(located) if isinstance(located, ByteSource) else located
            for located in map(open_location, (first, second))
        )
        if isinstance(first_source, Directory) and isinstance(second_source, Directory):
            differences = list(compare_directories(first_source, second_source, headers_only=headers_only))
        elif isinstance(first_source, ByteSource) and isinstance(second_source, ByteSource):
            differences = list(_compare_two_files(first_source, second_source, headers_only))
        else:
            raise SamebitsError(
                f"cannot compare a directory with a file ({first}, {second}); "
                "to check a directory against a manifest, use `samebits verify`"
            )
    checks = [check for difference in differences for check in (*difference.checks, *explain_difference(difference))]
    is_fully_read = all(check.depth != "audit" for check in checks)
    return Report(
        _format_title(str(first), str(second)),
        checks,
        tables=[build_changes_table(differences)],
        success_label="identical" if is_fully_read else "the same as recorded; not every file was read",
        failure_label="DIFFERENT",
        value_labels=SIDES,
    )


def _format_title(first: str, second: str) -> str:
    """Return the report title, without the common parent directory."""
    common_prefix = os.path.commonprefix([first.rstrip("/"), second.rstrip("/")])  # noqa: RUF071
    slash_index = common_prefix.rfind("/")
    start = 0 if "://" in first or slash_index < 1 else slash_index + 1
    return f"{first[start:]} (A) and {second[start:]} (B)"


def _compare_two_files(first: ByteSource, second: ByteSource, headers_only: bool) -> Iterator[Difference]:
    first_manifest, second_manifest = try_read_manifest(first), try_read_manifest(second)
    if first_manifest and second_manifest:
        if not any(side.files or side.steps for side in (first_manifest, second_manifest)):
            raise SamebitsError(f"nothing to compare: neither {first.name} nor {second.name} has a file or a step")
        yield from compare_manifests(first_manifest, second_manifest)
        return
    if first_manifest or second_manifest:
        manifest, other = (first, second) if first_manifest else (second, first)
        raise SamebitsError(f"{manifest.name} is a manifest but {other.name} is not; use `samebits verify` instead")
    name = Path(first.name).name
    subject = name if name == Path(second.name).name else "A and B"
    if any(side.name.lower().endswith(".gguf") and "-of-0" in side.name for side in (first, second)):
        yield from _compare_split_models(subject, first, second, headers_only)
    else:
        yield compare_files(subject, first, second, headers_only=headers_only)


def _compare_split_models(
    subject: str, first: ByteSource, second: ByteSource, headers_only: bool
) -> Iterator[Difference]:
    """Compare the models that the shards belong to. If a shard is missing, compare only the two files."""
    with ExitStack() as stack:
        try:
            models = [stack.enter_context(open_model(side.name)) for side in (first, second)]
        except SamebitsError as error:
            yield compare_files(subject, first, second, headers_only=headers_only)
            unchecked = create_unchecked(DiffCode.SHARDS, subject, "the other shards", None, str(error))
            yield Difference(subject, [unchecked])
            return
        first_shards, second_shards = (model.shards for model in models)
        if len(first_shards) != len(second_shards):
            yield compare_models(subject, *models, headers_only=headers_only)
            return
        for number, (first_shard, second_shard) in enumerate(zip(first_shards, second_shards, strict=True), 1):
            yield compare_files(f"shard {number}", first_shard.source, second_shard.source, headers_only=headers_only)


def build_changes_table(differences: list[Difference]) -> Table:
    """Return the table of changed tensors, grouped by file and tensor type."""
    rows = []
    changed_files = [difference for difference in differences if difference.changes]
    start = 0 if len(changed_files) > 1 else 1  # One file needs no `file` column.
    for difference in changed_files:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, types in difference.tensor_types.items():
            groups.setdefault(types, []).append(name)
        for types, names in groups.items():
            if not (changes := [difference.changes[name] for name in names if name in difference.changes]):
                continue
            block_count = sum(change.block_count for change in changes)
            changed_count = sum(change.changed_count for change in changes)
            errors = [change.error.relative for change in changes if change.error]
            fractions = [changed_count / block_count if block_count else None]
            fractions += (median(errors), max(errors)) if errors else (None, None)
            cells = [" to ".join(dict.fromkeys(types)), f"{len(changes):,} of {len(names):,}"]
            rows.append([difference.subject, *cells, *map(_format_percent, fractions)][start:])
    columns = ["file", "type", "tensors", "their blocks changed", "median error", "worst error"]
    return Table("Tensors that differ", columns[start:], rows)


def _format_percent(fraction: float | None) -> str:
    if fraction is None:
        return ""
    return f"{100 * fraction:.3g}%" if fraction < float("inf") else "not finite"
