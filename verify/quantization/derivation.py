"""`derives`: checks that a quant is the quantization of its source."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePath

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime.process import count_usable_cores
from samebits._pinned.toolchain.provider import Toolchain
from samebits._verify.core.checks import Check, Report, Status, check_equal, create_note, create_unchecked
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.files.comparison import compare_fields
from samebits._verify.formats.imatrix import read_imatrix
from samebits._verify.formats.split import GgufModel, open_model
from samebits._verify.quantization.builds import QuantizerBuilds
from samebits._verify.quantization.causes import describe_version_change
from samebits._verify.quantization.row_comparison import RowComparator
from samebits._verify.quantization.sampling import CONFIDENCE, RowSample
from samebits._verify.quantization.stats import ComparisonStats, MismatchCause
from samebits._verify.quantization.tensor_comparison import StatsByPair, TensorComparator
from samebits._verify.quantization.tensor_pairs import Imatrix, TensorPair, build_tensor_check, pair_tensors
from samebits._verify.records.file_record import FieldRecord
from samebits._verify.storage.base import ByteSource
from samebits._verify.storage.locations import open_file

_IMATRIX_KEY = "quantize.imatrix.file"
_QUANTIZATION_KEYS = {
    "general.file_type",
    "general.quantization_version",
    _IMATRIX_KEY,
    "quantize.imatrix.dataset",
    "quantize.imatrix.entries_count",
    "quantize.imatrix.chunks_count",
}


def verify_derivation(
    quant: str | Path,
    source: str | Path,
    toolchain: Toolchain,
    *,
    imatrix: str | Path | None = None,
    sample: int | None = None,
    seed: int | None = None,
    jobs: int | None = None,
) -> Report:
    """Return the report of `samebits derives`. `quant`, `source` and `imatrix` are paths or hf:// addresses."""
    with open_model(quant) as quant_model, open_model(source) as source_model:
        loaded_imatrix = load_imatrix(open_file(imatrix)) if imatrix else None
        subject, row_sample = PurePath(quant_model.name).name, RowSample.create(sample, seed) if sample else None
        checks = check_derivation(subject, quant_model, source_model, loaded_imatrix, toolchain, row_sample, jobs)
    label = "spot-checked" if any(check.code is QuantizationCode.SAMPLE for check in checks) else "derives"
    return Report(f"{subject} from {PurePath(source_model.name).name}", checks, success_label=label)


def load_imatrix(file: ByteSource) -> Imatrix:
    """Read `file` as an imatrix, and close it."""
    with file:
        return Imatrix(file.name, read_imatrix(file))


def check_derivation(
    subject: str,
    quant: GgufModel,
    source: GgufModel,
    imatrix: Imatrix | None,
    toolchain: Toolchain,
    sample: RowSample | None,
    jobs: int | None,
) -> list[Check]:
    """Compare the header and tensors of `quant` with those that quantizing `source` produces."""
    for model in (quant, source):
        if any(shard.header.byte_order == "big" for shard in model.shards):
            raise Unavailable(f"{model.name}: big-endian files are not supported by the quantizer")
    comparator = RowComparator(QuantizerBuilds(toolchain))
    pairs, unpaired_checks = pair_tensors(subject, quant, source, imatrix, comparator.builds.pinned)
    checks = [*_check_fields(subject, quant, source), *unpaired_checks]
    if stray_byte_count := sum(shard.header.count_stray_bytes(shard.source) for shard in quant.shards):
        message = f"{stray_byte_count:,} bytes belong to no tensor, and do not derive from the source"
        checks.append(create_note(QuantizationCode.STRAY_BYTES, subject, "other bytes", message, "deep"))
    if not pairs:
        return [*checks, build_underived_check(subject, "no tensor can be compared", "weights")]

    imatrix_name = quant.header.get_value(_IMATRIX_KEY)
    is_imatrix_missing = imatrix is None and imatrix_name is not None
    row_count = sum(pair.row_count for pair in pairs)
    sample = sample if sample and sample.size < row_count else None
    stats_by_pair = TensorComparator(
        f"derive {subject}", comparator, is_imatrix_missing, jobs or count_usable_cores()
    ).compare(pairs, sample)
    if sample:
        checks += _build_sample_checks(subject, sample, row_count, stats_by_pair)
    for pair in pairs:
        stats = stats_by_pair.get(pair)
        # A tensor passes only if all its rows were compared.
        if stats and (stats.cause or not sample or pair.is_small):
            status, description = _describe_result(pair, stats, imatrix_name)
            types = {"type": pair.quant_type.name, "from": pair.source_type.name}
            checks.append(build_tensor_check(subject, pair.name, status, types, description))
    return [*checks, *_build_notes(subject, toolchain.llama_cpp, comparator, stats_by_pair)]


def build_underived_check(subject: str, reason: str, claim: str = "derivation") -> Check:
    """Return the `unchecked` result for a quant that cannot be compared with a source."""
    return create_unchecked(QuantizationCode.DERIVATION, subject, claim, "derived", reason, "deep")


def _check_fields(subject: str, quant: GgufModel, source: GgufModel) -> Iterator[Check]:
    """Compare the metadata keys that quantization does not set."""
    expected, actual = (
        [FieldRecord(**field._asdict()) for field in model.fields if field.key not in _QUANTIZATION_KEYS]
        for model in (source, quant)
    )
    return (replace(check, depth="deep") for check in compare_fields(subject, expected, actual))


def _describe_result(pair: TensorPair, stats: ComparisonStats, imatrix_name: object) -> tuple[Status, str]:
    type_name = pair.quant_type.name
    unit = "values" if pair.quant_type.block_weights == 1 else "blocks"
    scope = f" in {stats.row_count:,} of its {pair.row_count:,} rows" * (stats.row_count < pair.row_count)
    counts = f"{stats.mismatch_count:,} of {stats.block_count:,} {unit}{scope} differ"
    counts += f", first in row {stats.first_mismatch_row:,}"
    match stats.cause:
        case None if pair.is_copied:
            return "ok", f"{type_name}, copied"
        case None:
            suffix = " with the imatrix" * (pair.has_importance and not stats.is_unweighted)
            return "ok", f"{pair.source_type.name} to {type_name}{suffix}"
        case MismatchCause.NEEDS_IMATRIX:
            imatrix = f"the imatrix that the header names ({imatrix_name})" if imatrix_name else "an imatrix"
            return "unchecked", f"needs {imatrix}, with values for this tensor; pass it with --imatrix"
        case MismatchCause.ROUNDING:
            return "unchecked", f"not proven: {counts} at rounding ties, as with another compiler or llama.cpp version"
        case MismatchCause.LLAMA_CPP_VERSION:
            return "unchecked", f"not proven: {counts}; the {type_name} quantizer differs between llama.cpp versions"
        case MismatchCause.OTHER_WEIGHTS:
            return "mismatch", f"other weights: {counts}"
    if stats.is_mostly_mismatched and not stats.is_mostly_far:
        alternative = "imatrix or quantizer" if pair.uses_imatrix else "quantizer"
        return "mismatch", f"{counts}, but near the source: slightly different weights, or another {alternative}"
    return "mismatch", f"changed: {counts}"


def _build_sample_checks(
    subject: str, sample: RowSample, row_count: int, stats_by_pair: StatsByPair
) -> Iterator[Check]:
    rows = f"{sample.size:,} of {row_count:,} rows"
    message = (
        f"{rows} were sampled (--seed {sample.seed} repeats the draw), so this is not a full check; small tensors "
        f"(norms, biases, routers) were compared in full ({sum(pair.is_small for pair in stats_by_pair):,})"
    )
    if not any(stats.cause for stats in stats_by_pair.values()):
        yield check_equal(QuantizationCode.SAMPLED_ROWS, subject, "sampled rows", rows, rows, "deep")
        message += f"; at most {sample.bound_percent:.3g}% of rows differ, with {CONFIDENCE:.0%} confidence"
        message += "" if sample.is_fresh else ", if the publisher did not know the seed"
    yield create_note(QuantizationCode.SAMPLE, subject, "sample", message, "deep")


def _build_notes(subject: str, pin: str, comparator: RowComparator, stats_by_pair: StatsByPair) -> Iterator[Check]:
    causes = {stats.cause for pair, stats in stats_by_pair.items() if not pair.is_copied}
    if not causes:
        message = "every compared tensor has the source's type, so nothing was quantized"
    elif None not in causes or causes & {MismatchCause.ROUNDING, MismatchCause.LLAMA_CPP_VERSION}:
        builds = "; ".join(build.description for build in comparator.builds.get_loaded())
        message = f"no build of llama.cpp {pin} matched every row. Tried: {builds}. --llama-cpp selects another version"
    else:
        builds = " and ".join(build.description for build in comparator.find_matching_builds())
        message = f"llama.cpp {pin} matched {builds}"
    yield create_note(QuantizationCode.QUANTIZER, subject, "quantiser", message, "deep")
    changed_pairs = [pair for pair, stats in stats_by_pair.items() if stats.cause is MismatchCause.LLAMA_CPP_VERSION]
    for type_name in sorted({pair.quant_type.name for pair in changed_pairs}):
        message = describe_version_change(type_name, pin)
        yield create_note(
            QuantizationCode.VERSION_CHANGE, subject, "llama.cpp version", message, "deep", target=type_name
        )
    if names := [pair.name for pair, stats in stats_by_pair.items() if stats.is_unweighted]:
        message = f"{len(names):,} tensors were quantized without the imatrix; the first is {names[0]}"
        yield create_note(QuantizationCode.IMATRIX_EXCLUSION, subject, "imatrix", message, "deep", target=names[0])
