"""Infer the likely causes of a difference, from the checks that failed and from how much the tensors changed."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from samebits._verify.core.checks import Check, CheckCode, create_note
from samebits._verify.core.codes.diff import CauseCode, DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.text import format_count
from samebits._verify.diff.difference import INTACT, SIDES, Difference, compare_records
from samebits._verify.diff.tensors import estimate_rounding_error, is_quantized
from samebits._verify.records.file_record import Contents, FileRecord

_CAUSES_BY_KEY_PREFIX = {
    ("tokenizer.chat_template",): "the chat template was changed, so prompts are formatted differently",
    ("general.name", "general.basename", "general.finetune", "general.size_label", "general.version"): (
        "the converter derives these keys from the model directory's name, unless a name is specified"
    ),
    ("general.license", "general.tags", "general.languages", "general.base_model", "general.dataset"): (
        "the converter reads these keys from README.md in the model directory, if it exists"
    ),
    ("split.",): "split keys remain from merging shards",
    ("general.alignment",): "the tensor alignment differs, which changes offsets and padding",
    ("tokenizer.ggml.",): "a different tokenizer, or a different converter version",
}
_PATH_KEYS = ("quantize.imatrix.file", "quantize.imatrix.dataset", "imatrix.datasets")
_LAYOUT_CAUSES: dict[CheckCode, str] = {
    FileCode.VERSION: "a different version of the GGUF container",
    FileCode.BYTE_ORDER: "one is big-endian and the other little-endian",
    DiffCode.SHARDS: "the model is split into a different number of files",
    FileCode.KEY_ORDER: "the metadata keys are in a different order",
    FileCode.BLOCK_ORDER: "only one is in block order; llama-quantize sorts tensors; `samebits reorder` reverts that",
    FileCode.TENSOR_ORDER: "the tensors are in a different order",
    FileCode.PADDING: "there are nonzero bytes outside every tensor, which no loader reads",
}
# On real weights, FMA contraction changes up to 30% of a type's blocks, and under 2% with an imatrix. An imatrix
# perturbed by 2% changes at least 18%, and an unrelated imatrix nearly all.
_MAX_FMA_FRACTION, _MAX_FMA_FRACTION_WITH_IMATRIX = 0.35, 0.05
_MIN_FMA_BLOCKS = 4
_MIN_UNRELATED_ERROR = 0.9
_MAX_LOCAL_TENSORS, _MAX_LOCAL_BLOCK_FRACTION = 2, 0.25
_FMA_CAUSE = "one quantizer was built with fused multiply-add contraction, the default on Arm and native x86"


class _Cause(NamedTuple):
    code: CauseCode
    message: str
    target: str | None = None


def explain_difference(difference: Difference, sides: tuple[str, str] = SIDES) -> list[Check]:
    """Return notes on which contents are identical, and on the likely causes of `difference`."""
    if not difference.mismatches:
        return []
    subject, depth = difference.subject, next(iter(difference.mismatches.values())).depth
    notes = []
    statuses = [check.status for check in difference.checks if check.code is FileCode.TENSOR]
    if set(statuses) == {"ok"}:
        code = DiffCode.IDENTICAL_WEIGHTS
        message = f"the weights are identical ({format_count(len(statuses), 'tensor')})"
        if FileCode.KEY not in difference.mismatches:
            code = DiffCode.IDENTICAL_CONTENT
            message = f"a different file with the same content: every key is equal, and {message}"
        notes.append(create_note(code, subject, "content", message, depth))
    return notes + [
        create_note(cause.code, subject, "likely cause", cause.message, depth, target=cause.target)
        for cause in _infer_causes(difference, sides)
    ]


def explain_mismatch(name: str, expected: FileRecord, actual: FileRecord) -> list[Check]:
    """Explain how a valid file's `actual` record differs from `expected`, whose bytes are not available."""
    return [replace(note, depth="verify") for note in explain_difference(compare_records(name, expected, actual))]


def _infer_causes(difference: Difference, sides: tuple[str, str]) -> Iterator[_Cause]:
    if check := difference.mismatches.get(FileCode.STRUCTURE):
        side, error = (sides[1], check.actual) if check.expected == INTACT else (sides[0], check.expected)
        yield _Cause(CauseCode.CORRUPT_FILE, f"{side} is corrupt: {error}", side)
    elif check := difference.mismatches.get(DiffCode.TEXT):
        yield from _infer_text_causes(str(check.expected), str(check.actual))
    elif difference.contents:
        yield from _infer_tensor_causes(difference, sides)
        yield from _infer_metadata_causes(difference)
        for code, message in _infer_layout_causes(difference, *difference.contents):
            yield _Cause(CauseCode.LAYOUT, message, code.value)


def _infer_text_causes(*texts: str) -> Iterator[_Cause]:
    first_lines, second_lines = (text.removeprefix("\ufeff").splitlines() for text in texts)
    if first_lines == second_lines:
        message = "only line endings or a byte order mark differ, as after a checkout or an edit on Windows"
        yield _Cause(CauseCode.LINE_ENDINGS, message)
        return
    with suppress(ValueError, RecursionError):
        if len({json.dumps(json.loads(text), sort_keys=True) for text in texts}) == 1:
            yield _Cause(CauseCode.JSON_FORMATTING, "the same JSON, with different whitespace or key order")


def _infer_metadata_causes(difference: Difference) -> Iterator[_Cause]:
    changed_keys = difference.list_mismatch_targets(FileCode.KEY)
    keys_by_message = {
        message: [key for key in changed_keys if key.startswith(prefixes)]
        for prefixes, message in _CAUSES_BY_KEY_PREFIX.items()
    }
    keys_by_message["llama.cpp stores the paths of the imatrix and its calibration text in the file"] = [
        key for key in _PATH_KEYS if key in changed_keys and all(difference.get_metadata_values(key))
    ]
    for message, keys in keys_by_message.items():
        if keys:
            yield _Cause(CauseCode.METADATA, f"{message} ({', '.join(keys)})", keys[0])


def _infer_layout_causes(difference: Difference, first: Contents, second: Contents) -> Iterator[tuple[CheckCode, str]]:
    codes = difference.mismatches.keys() - {FileCode.SHA256, FileCode.BLAKE3}
    is_safetensors = first.format == "safetensors"
    for code, message in _LAYOUT_CAUSES.items():
        if code is FileCode.KEY_ORDER and is_safetensors:
            message += "; the safetensors library writes them in no fixed order"
        if code in codes and not (code is FileCode.TENSOR_ORDER and FileCode.BLOCK_ORDER in codes):
            yield code, message
    if is_safetensors and (first.data_offset % 8 == 0) != (second.data_offset % 8 == 0):
        yield FileCode.DATA_OFFSET, "only one header is aligned to 8 bytes; early safetensors writers did not align it"
    elif codes == {FileCode.SIZE}:
        yield FileCode.SIZE, "one has more trailing padding"
    elif codes and codes <= {FileCode.HEADER_BYTES, FileCode.DATA_OFFSET, FileCode.SIZE}:
        yield FileCode.HEADER_BYTES, "the same header is serialized differently, or the tensor offsets differ"


def _infer_tensor_causes(difference: Difference, sides: tuple[str, str]) -> Iterator[_Cause]:
    types, names = difference.tensor_types, difference.list_mismatch_targets(FileCode.TENSOR)
    if unpaired_count := sum(name not in types for name in names):
        message = f"a different architecture: {format_count(unpaired_count, 'tensor')} absent from one, or reshaped"
        yield _Cause(CauseCode.ARCHITECTURE, message)
    if retyped_names := [name for name in names if name in types and types[name][0] != types[name][1]]:
        yield _ChangedTensors(difference, retyped_names).explain_type_change()
    edited_names = [name for name in names if name in types and types[name][0] == types[name][1]]
    if edited_names and FileCode.BYTE_ORDER not in difference.mismatches:
        tensors = _ChangedTensors(difference, edited_names)
        yield tensors.detect_corruption(sides) or tensors.explain_data_change()


class _ChangedTensors:
    """Statistics of the differing tensors `names`, which have equal shapes on both sides."""

    def __init__(self, difference: Difference, names: list[str]) -> None:
        self.difference, self.names = difference, names
        types = difference.tensor_types
        changes = {name: difference.changes[name] for name in names if name in difference.changes}
        self.changes = list(changes.values())
        """Empty if the bytes were not read."""
        self.errors = {name: change.error.relative for name, change in changes.items() if change.error}
        ratios = [error / sum(map(estimate_rounding_error, types[name])) for name, error in self.errors.items()]
        self.is_within_rounding = median(ratios) <= 1.5 if ratios else None
        """Whether rounding to the tensors' types explains the median error. None if no error was measured."""
        counts, totals = (Counter(types[name][0] for name in group) for group in (names, types))
        self.is_type_majority = any(2 * count >= totals[type_name] for type_name, count in counts.items())
        """Whether these are at least half of the tensors of some type."""
        self.is_fma_sensitive = all(is_quantized(type_name) and type_name != "Q8_0" for type_name in counts)
        """Whether FMA contraction or an imatrix can affect all of them. Neither affects Q8_0 or floats."""

    def explain_type_change(self) -> _Cause:
        """Return the cause for tensors whose types differ."""
        message = f"{format_count(len(self.names), 'tensor')} stored in a different quantization type"
        if self.is_within_rounding is None:
            return _Cause(CauseCode.TENSOR_TYPES, message)
        if self.is_within_rounding:
            return _Cause(CauseCode.REQUANTIZED, f"{message}, with the same weights up to rounding error")
        return _Cause(CauseCode.TYPES_AND_WEIGHTS, f"{message}, with different weights")

    def detect_corruption(self, sides: tuple[str, str]) -> _Cause | None:
        """Return the cause if the changes are local or look like a storage fault, else None."""
        names, changes = self.names, self.changes
        description = " and ".join(names) if len(names) <= _MAX_LOCAL_TENSORS else format_count(len(names), "tensor")
        is_local = len(names) <= _MAX_LOCAL_TENSORS or not self.is_type_majority
        changed_count = sum(change.changed_count for change in changes)
        if not changes:
            is_local = is_local and len(names) < len(self.difference.tensor_types)
        elif all(change.is_single_bit for change in changes):
            message = f"one bit of {'each of ' * (len(names) > 1)}{description} is flipped, as by a RAM or disk fault"
            return _Cause(CauseCode.BIT_FLIP, message)
        else:
            for index, side in enumerate(sides):
                if changed_count > 1 and all(change.is_zeroed[index] for change in changes):
                    message = f"{side} has zeros at every differing byte, as after an incomplete download"
                    return _Cause(CauseCode.ZERO_FILL, message, side)
            if any(change.changed_count > _MAX_LOCAL_BLOCK_FRACTION * change.block_count for change in changes):
                return None
            if self.is_fma_sensitive:
                # FMA contraction changes most tensors of a type. That may be one: the Q6_K output of a Q4_0 file.
                is_local = not (self.is_type_majority and changed_count >= _MIN_FMA_BLOCKS and self.is_within_rounding)
            description = f"part of {description}"
        return _Cause(CauseCode.LOCAL_EDIT, f"corruption or an edit: only {description} changed") if is_local else None

    def explain_data_change(self) -> _Cause:
        """Return the cause for widespread changes: the source weights, the imatrix or the quantizer."""
        if "imatrix" in self.difference.get_metadata_values("general.type"):
            message = "an imatrix depends on the text, the batch size (-ub), flash attention (-fa) and the platform"
            return _Cause(CauseCode.IMATRIX_COMPUTATION, message)
        error = median(self.errors.values()) if self.errors else None
        if error is not None and error >= _MIN_UNRELATED_ERROR:
            return _Cause(CauseCode.UNRELATED_WEIGHTS, "the weights are unrelated")
        if self.is_within_rounding is False or not self.is_fma_sensitive:
            detail = "" if error is None else f", with a median error of {100 * error:.2g}% where they differ"
            origin = "rounding or a light fine-tune" if self.is_within_rounding else "a fine-tune, merge or checkpoint"
            return _Cause(CauseCode.SOURCE_WEIGHTS, f"different source weights{detail}: {origin}")

        absent_count = self.difference.get_metadata_values("quantize.imatrix.file").count(None)
        has_imatrix = not absent_count
        if absent_count == 1:
            return _Cause(CauseCode.IMATRIX_PRESENCE, "only one was quantized with an imatrix")
        if not self.changes:
            candidates = "the imatrix differs, or " * has_imatrix + _FMA_CAUSE
            message = f"only quantized tensors differ, and their bytes were not read; most likely {candidates}"
            return _Cause(CauseCode.QUANTIZER, message)
        fraction = median(change.changed_count / change.block_count for change in self.changes if change.block_count)
        detail = f"(a median of {100 * fraction:.3g}% of a tensor's blocks are rounded differently)"
        if fraction <= (_MAX_FMA_FRACTION_WITH_IMATRIX if has_imatrix else _MAX_FMA_FRACTION):
            return _Cause(CauseCode.FMA_CONTRACTION, f"{_FMA_CAUSE} {detail}; `samebits derives` can confirm it")
        if has_imatrix:
            return _Cause(CauseCode.IMATRIX_CONTENT, f"a different imatrix {detail}")
        return _Cause(CauseCode.QUANTIZER, f"a different quantizer version or source precision {detail}")
