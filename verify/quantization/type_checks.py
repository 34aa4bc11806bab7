"""Checks that a GGUF has the tensor types that its `convert` or `quantize` step specifies."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from samebits._pinned.common.validation import build_choice_validator
from samebits._verify.core.checks import Check, Depth, check_equal, create_unchecked
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.files.comparison import ABSENT, check_saved_value
from samebits._verify.formats.header import Tensor
from samebits._verify.formats.reader import get_file_format
from samebits._verify.quantization.file_types import FILE_TYPES, TensorTypeRule, get_type_label
from samebits._verify.records.file_record import TensorRecord, compute_type_shares
from samebits._verify.records.manifest import Manifest, StepRecord

# The converter keeps the tensors of an MXFP4 or NVFP4 checkpoint, and records that as the file type.
_FP4_FILE_TYPES = (38, 39)
_CONVERTED_TENSOR_TYPES = ("BF16", "F16", "F32", "MXFP4", "NVFP4")
_STEP_TYPE_CLAIM = "type of its step"


class QuantizeParameters(BaseModel, defer_build=True):
    """The recorded step parameters that determine a file's tensor types."""

    type: Annotated[str, build_choice_validator(FILE_TYPES)]
    tensor_types: list[TensorTypeRule] = Field(default_factory=list)
    named_for: str | None = None


def check_recorded_types(manifest: Manifest) -> Iterator[Check]:
    """Compare each step's `type` with the recorded header and tensors, which other checks verify."""
    for step in manifest.steps.values():
        for name in step.published.values() if step.kind in ("convert", "quantize") else ():
            if (record := manifest.files.get(name)) and (contents := record.contents):
                yield from check_type_label(
                    name, step, contents.get_value("general.file_type"), contents.tensors, "audit"
                )
            elif record and get_file_format(name) == "gguf":
                reason = "the manifest records no `contents`"
                yield create_unchecked(QuantizationCode.STEP_TYPE, name, _STEP_TYPE_CLAIM, "recorded", reason, "audit")


def check_type_label(
    name: str, step: StepRecord, file_type: object, tensors: Sequence[Tensor | TensorRecord], depth: Depth
) -> Iterator[Check]:
    """Compare the file type and the step's type label with those that its parameters imply."""
    try:
        parameters = QuantizeParameters.model_validate(step.parameters)
    except ValidationError:
        yield create_unchecked(
            QuantizationCode.STEP_TYPE, name, _STEP_TYPE_CLAIM, "a known type", step.parameters, depth
        )
        return
    if step.kind == "quantize" or file_type not in _FP4_FILE_TYPES:
        claim, number = "file type, as its step asks", FILE_TYPES[parameters.type].number
        yield check_saved_value(QuantizationCode.FILE_TYPE, name, claim, file_type, number, depth)
    label = parameters.type
    if step.kind == "quantize":
        label = get_type_label(parameters.type, parameters.tensor_types, parameters.named_for, tensors)
    elif (type_shares := compute_type_shares(tensors)) and type_shares[0].type not in _CONVERTED_TENSOR_TYPES:
        label = f"{type_shares[0].type}-mix"
    yield check_equal(
        QuantizationCode.TYPE_LABEL, name, "type label of its step", step.facts.get("type", ABSENT), label, depth
    )
