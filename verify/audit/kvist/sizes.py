"""Audit parameter counts, file sizes and tensor types against the dimensions of the parent and student models."""

import re
from collections import Counter

from samebits._verify.audit.kvist.prose import extract_number, extract_numbers
from samebits._verify.core.checks import Table
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, divide_optional, join_paths, sum_optional
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.importers.kvist.geometry import PARENT, STUDENT, WIDTHS, Geometry, infer_geometries
from samebits._verify.importers.kvist.quants import ALIGNMENT, QuantSpec, SizePrediction
from samebits._verify.importers.kvist.schema import Gguf, Imatrix, KvistManifest, Pruning

_PARTS = ("embedding", "blocks", "lm_head")
_PARAMETERS_PATH = "pruning.parameters"
_GGUF_PATH = "artifact_files.gguf"
# An imatrix adds four keys of 176 bytes in all, and two paths of at most 127 each.
_IMATRIX_METADATA_SIZES = range(128, 448 + 1, ALIGNMENT)
_WIDTH_PATHS = [[f"pruning.widths.{name}.{side}" for name in WIDTHS] for side in (PARENT, STUDENT)]
_QUOTED_DIGEST = re.compile(r"\b[0-9a-f]{64}\b")


def audit_parameters(record: KvistManifest, findings: Findings) -> None:
    """Audit the parameter counts in the `pruning` and `parent` sections."""
    pruning, parent = record.pruning, record.parent
    for side, model in enumerate(infer_geometries(pruning)):
        _audit_part_counts(pruning, side, model, findings)
    if not (totals := pruning.parameters.get("total")):
        return
    total_paths = join_paths(f"{_PARAMETERS_PATH}.total", "0", "1")
    for side, path in enumerate(total_paths):
        total = sum_optional(*(pruning.parameters.get(part, (None, None))[side] for part in _PARTS))
        part_paths = [f"{_PARAMETERS_PATH}.{part}.{side}" for part in _PARTS]
        findings.check_equal(path, totals[side], total, "is the sum of its parts", part_paths)
    path, recorded = "pruning.fraction_of_language_model_kept", pruning.fraction_of_language_model_kept
    fraction, tolerance = divide_optional(totals[STUDENT], totals[PARENT]), get_rounding_error(recorded or 0, 2)
    findings.check_equal(path, recorded, fraction, "is the student over the parent", (), total_paths, tolerance)

    language_count, vision_count = parent.parameters_language_model, parent.parameters_vision
    language_path, vision_path = part_paths = ["parent.parameters_language_model", "parent.parameters_vision"]
    findings.check_equal(language_path, language_count, totals[PARENT], "is the total before pruning", total_paths[:1])
    total, rule = sum_optional(language_count, vision_count), "is language plus vision"
    findings.check_equal("parent.parameters_total", parent.parameters_total, total, rule, part_paths)
    quoted_count, rule = extract_number("of # parameters", pruning.vision_encoder), "quotes the parent's count"
    findings.check_equal("pruning.vision_encoder", quoted_count, vision_count, rule, [vision_path])
    if sizes := extract_numbers("# x # = # tokens", pruning.calibration):
        findings.check_equal("pruning.calibration", sizes[2], sizes[0] * sizes[1], "is windows times their length")


def _audit_part_counts(pruning: Pruning, side: int, model: Geometry, findings: Findings) -> None:
    """Check one model's parameter counts.

    The vocabulary and head sizes were solved from the counts of both models, so each rule depends on both.
    """
    for part, count in model.count_parameters().items():
        if not (recorded := pruning.parameters.get(part)):
            continue
        if part == "blocks":
            rule, width_count = f"is L h (3qd + 2kd + 3f + 4) + h, with d = {model.head_size}", len(WIDTHS)
        else:
            rule, width_count = f"is the hidden width times a vocabulary of {model.vocabulary:,}", 1
        path, operands = f"{_PARAMETERS_PATH}.{part}", _WIDTH_PATHS[side][:width_count]
        dependencies = [f"{path}.{1 - side}", *_WIDTH_PATHS[1 - side][:width_count]]
        findings.check_equal(f"{path}.{side}", recorded[side], count, rule, operands, dependencies)


def audit_files(record: KvistManifest, findings: Findings) -> None:
    """Audit the `artifact_files` section of `record`."""
    files, layout = record.artifact_files.gguf, record.artifact_files.layout
    models, predictions = infer_geometries(record.pruning), {}
    for name, gguf in files.items():
        if gguf.imatrix:
            _audit_imatrix(gguf.imatrix, f"{_GGUF_PATH}.{name}.imatrix", files, findings)
        if not models or not record.pruning.parameters.keys() >= {"embedding", "blocks"}:
            continue
        quant = QuantSpec.from_listing(name, gguf)
        if prediction := quant.predict_sizes(models[STUDENT]):
            predictions[name] = prediction
            _audit_tensor_types(gguf, quant.label, prediction, f"{_GGUF_PATH}.{name}", findings)
        else:
            message = "not predicted, because the file's name and note do not determine every tensor's type"
            findings.add_note(AuditCode.UNPREDICTED_SIZE, f"size of {name}", message, name)
    _audit_file_sizes(files, predictions, findings)
    if layers := record.pruning.widths.layers:
        last_block, rule = extract_number(r"blk\.0\.\.#", layout), "ends with the last block"
        operands = [f"pruning.widths.layers.{STUDENT}"]
        findings.check_equal("artifact_files.layout", last_block, layers[STUDENT] - 1, rule, operands)
    file_count = extract_number("# files", layout)
    if file_count not in (None, len(files)) and _GGUF_PATH not in findings.truncated_paths:
        message = f"it describes {file_count} files, but {len(files)} are listed"
        findings.add_note(AuditCode.FILE_COUNT, "layout", message)


def _audit_tensor_types(gguf: Gguf, label: str, prediction: SizePrediction, path: str, findings: Findings) -> None:
    fractions, width_paths = prediction.compute_fractions(), _WIDTH_PATHS[STUDENT]
    for name in (gguf.types | prediction.counts) if gguf.types else ():
        recorded, rule = gguf.types.get(name, 0), "counts the tensors of that type"
        findings.check_equal(f"{path}.types.{name}", recorded, prediction.counts[name], rule, (), width_paths)
    for name, fraction in gguf.share_by_type.items():
        fraction_path, rule = f"{path}.share_by_type.{name}", "is that type's share of the tensor bytes"
        tolerance = get_rounding_error(fraction, 2)
        findings.check_equal(fraction_path, fraction, fractions.get(name, 0), rule, (), width_paths, tolerance)
    if label.endswith("-mix"):
        findings.check_convention(path, label, f"{next(iter(fractions))}-mix", "is named for its majority type")


def _audit_file_sizes(files: dict[str, Gguf], predictions: dict[str, SizePrediction], findings: Findings) -> None:
    """Check each file's size. The header size is not recorded: it is the remainder, and is equal in all files."""
    header_sizes = {
        name: size - prediction.padded_bytes
        for name, prediction in predictions.items()
        if (size := files[name].bytes) is not None
    }
    sizes_without_imatrix = {name: size for name, size in header_sizes.items() if not files[name].imatrix}
    size_counts = Counter(filter(_is_valid_header_size, sizes_without_imatrix.values()))
    common_size = max(size_counts, key=size_counts.__getitem__, default=None)
    rows = []
    for name, header_size in header_sizes.items():
        path, gguf, width_paths = f"{_GGUF_PATH}.{name}.bytes", files[name], _WIDTH_PATHS[STUDENT]
        counts, sizes, tensor_bytes = predictions[name]
        type_counts = ", ".join(f"{count} {type_name}" for type_name, count in counts.most_common())
        rows.append([name, type_counts, f"{sizes.total():,}", f"{header_size:,}"])
        other_paths = [f"{_GGUF_PATH}.{other}.bytes" for other in sizes_without_imatrix if other != name]
        if common_size is None or not other_paths:
            expected, rule = f"{tensor_bytes} and a header", "is its tensors and an aligned header"
            findings.check_condition(path, gguf.bytes, _is_valid_header_size(header_size), expected, rule, width_paths)
            continue
        rule, imatrix_bytes = f"is {tensor_bytes:,} for its tensors and {common_size:,} for the header", 0
        if gguf.imatrix:
            imatrix_bytes = min(_IMATRIX_METADATA_SIZES, key=lambda extra: abs(common_size + extra - header_size))
            rule += f", and {imatrix_bytes} for the keys of an imatrix"
        expected_size = tensor_bytes + common_size + imatrix_bytes
        findings.check_equal(path, gguf.bytes, expected_size, rule, dependencies=width_paths + other_paths)
    if rows:
        columns = ["file", "tensors", "tensor bytes", "left for the header"]
        findings.tables.append(Table("GGUFs, from the widths", columns, rows))


def _is_valid_header_size(size: int) -> bool:
    return size > 0 and not size % ALIGNMENT


def _audit_imatrix(imatrix: Imatrix, path: str, files: dict[str, Gguf], findings: Findings) -> None:
    digest_match = _QUOTED_DIGEST.search(imatrix.model.lower())
    model_name = next(filter(imatrix.model.startswith, files), None)
    if digest_match and model_name:
        rule, operands = "quotes that file's digest", [f"{_GGUF_PATH}.{model_name}.sha256"]
        findings.check_equal(f"{path}.model", digest_match[0], files[model_name].sha256, rule, operands)
    for key, flag in (("chunks", "--chunks"), ("ctx", "-c")):
        flag_value = extract_number(rf"(?<!\S){flag} #", imatrix.flags)
        findings.check_equal(f"{path}.{key}", getattr(imatrix, key), flag_value, f"is {flag} among the flags")
