"""The file types of llama-quantize, and the tensor types and label that a `quantize` step implies."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, NamedTuple

from pydantic import Field

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import StrictModel, build_choice_validator, suggest_choice
from samebits._verify.formats.block_order import get_block_index
from samebits._verify.formats.ggml_types import BY_NAME
from samebits._verify.formats.header import Tensor
from samebits._verify.records.file_record import TensorRecord, compute_type_shares


class FileType(NamedTuple):
    """A file type of llama-quantize, such as Q4_K_M."""

    number: int
    """The value of `general.file_type`."""
    main_tensor_type: str


FILE_TYPES = {
    **{
        name: FileType(number, name)
        for name, number in {
            "F32": 0, "F16": 1, "BF16": 32, "Q1_0": 40, "Q2_0": 41, "Q4_0": 2, "Q4_1": 3, "Q5_0": 8,
            "Q5_1": 9, "Q8_0": 7, "Q2_K": 10, "Q3_K": 12, "Q4_K": 15, "Q5_K": 17, "Q6_K": 18, "TQ1_0": 36,
            "TQ2_0": 37, "IQ1_S": 24, "IQ1_M": 31, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XXS": 23, "IQ3_S": 26,
            "IQ4_NL": 25, "IQ4_XS": 30,
        }.items()
    },
    **{
        name: FileType(number, name[:4])
        for name, number in {
            "Q2_K_S": 21, "Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13, "Q4_K_S": 14, "Q4_K_M": 15,
            "Q5_K_S": 16, "Q5_K_M": 17,
        }.items()
    },
    "IQ2_S": FileType(28, "IQ2_XS"),
    "IQ2_M": FileType(29, "IQ2_S"),
    "IQ3_XS": FileType(22, "IQ3_S"),
    "IQ3_M": FileType(27, "IQ3_S"),
    "MXFP4_MOE": FileType(38, "MXFP4"),
}  # fmt: skip


class TensorTypeRule(StrictModel):
    """A recipe rule that assigns `type` to the matrices that match `names`."""

    names: Annotated[list[str], Field(min_length=1)]
    """Roles such as `ffn_down`, or patterns for the whole name such as `blk.0.*`."""
    type: Annotated[str, build_choice_validator(BY_NAME)]
    """The ggml type, such as `Q8_0`. It applies only if its block size divides the row length."""
    optional: bool = False
    """Whether a name may match no matrix, which is otherwise an error."""


def get_type_label(
    file_type: str, rules: Sequence[TensorTypeRule], named_for: str | None, tensors: Sequence[Tensor | TensorRecord]
) -> str:
    """Return `file_type`, or MAJORITY-mix if most bytes have another type or there are `rules`."""
    block_tensors = [tensor for tensor in tensors if get_block_index(tensor.name) is not None]
    shares = compute_type_shares(block_tensors if named_for == "blocks" and block_tensors else tensors)
    majority_type = shares[0].type if shares else "empty"
    is_pure = majority_type == FILE_TYPES[file_type].main_tensor_type and not rules
    return file_type if is_pure else f"{majority_type}-mix"


def resolve_tensor_types(rules: Sequence[TensorTypeRule], tensors: Sequence[Tensor]) -> dict[str, str]:
    """Give each matrix the type of the first rule that names it and whose block size divides its rows."""
    matrices = select_matrices(tensors)
    types: dict[str, str] = {}
    for rule in rules:
        for pattern in rule.names:
            matches = [
                matrix for matrix in matrices if _get_role(matrix) == pattern or fnmatchcase(matrix.name, pattern)
            ]
            if not matches and not rule.optional:
                hint = suggest_choice(pattern, dict.fromkeys(map(_get_role, matrices)))
                raise SamebitsError(f"tensor_types: no matrix matches {pattern!r}; {hint}")
            for matrix in matches:
                if matrix.shape[0] % BY_NAME[rule.type].block_weights == 0:
                    types.setdefault(matrix.name, rule.type)
    return types


def format_tensor_type_file(types: dict[str, str]) -> str:
    """Return the text for llama-quantize's `--tensor-type-file`."""
    return "".join(f"^{re.escape(name)}$={tensor_type}\n" for name, tensor_type in types.items())


def select_matrices(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the weight tensors that have more than one row."""
    return [tensor for tensor in tensors if tensor.name.endswith("weight") and math.prod(tensor.shape[1:]) > 1]


def _get_role(tensor: Tensor) -> str:
    return re.sub(r"^blk\.\d+\.|\.weight$", "", tensor.name)
