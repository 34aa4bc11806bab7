"""The `quantize` step."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import build_choice_validator
from samebits._pinned.runtime.process import CommandError
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import Facts, OptionalReference, Reference, Step, StepContext
from samebits._reproduce.steps._gguf_output import UNORDERED_PATH, finalize_gguf
from samebits._verify.formats.block_order import get_block_index
from samebits._verify.formats.header import Header
from samebits._verify.formats.imatrix import read_imatrix
from samebits._verify.formats.reader import load_gguf_header
from samebits._verify.quantization.file_types import (
    FILE_TYPES,
    TensorTypeRule,
    format_tensor_type_file,
    get_type_label,
    resolve_tensor_types,
    select_matrices,
)
from samebits._verify.storage.local import read_local_file


class QuantizeStep(Step):
    """Quantize a GGUF with llama-quantize, optionally with explicit tensor types, and write it in block
    order.
    """

    model: Reference
    """The source GGUF."""
    type: Annotated[str, build_choice_validator(FILE_TYPES)]
    """The llama-quantize file type, such as `Q4_K_M`."""
    imatrix: OptionalReference = None
    """The importance matrix."""
    tensor_types: list[TensorTypeRule] = Field(default_factory=list)
    """Per-tensor overrides. A matrix gets the first rule that matches its name and whose block size divides
    its row length."""
    type_label_scope: Annotated[str, build_choice_validator(["file", "blocks"])] | None = Field(
        None, serialization_alias="named_for"
    )
    """The tensors whose majority type determines `{type}` in `publish`: the whole `file` (default), or
    `blocks`, since a small model's embeddings can outweigh its blocks."""
    fp_contract: Annotated[str, build_choice_validator(["off", "on", "fast"])] | None = None
    """Quantize as a build with clang's `-ffp-contract` set to this value would, to match a third party's
    file. The pinned build uses `off`."""
    imatrix_path: str | None = None
    """The value to record as `quantize.imatrix.file`, to match a third party's file."""
    imatrix_text_path: str | None = None
    """The value to record as `quantize.imatrix.dataset`, to match a third party's file."""

    @model_validator(mode="after")
    def _validate_imatrix_paths(self) -> Self:
        if self._header_paths and not self.imatrix:
            raise ValueError("`imatrix` is required when `imatrix_path` or `imatrix_text_path` is set")
        return self

    @property
    def _header_paths(self) -> dict[str, str]:
        keys = {"quantize.imatrix.file": self.imatrix_path, "quantize.imatrix.dataset": self.imatrix_text_path}
        return {key: path for key, path in keys.items() if path is not None}

    @property
    def _alternate_quantizer(self) -> str | None:
        return None if self.fp_contract in (None, "off") else f"quantiser-{self.fp_contract}"

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(programs=("llama-quantize", *filter(None, [self._alternate_quantizer])))

    def run(self, context: StepContext) -> Facts:
        source = context.get_input_path("model")
        header = load_gguf_header(source)
        options: list[str | Path] = []
        if self.imatrix:
            _require_full_imatrix(imatrix_source := context.get_input_path("imatrix"), header)
            # llama-quantize records this path in its output, so it must not depend on the imatrix's origin.
            (imatrix := Path("imatrix.gguf")).symlink_to(imatrix_source)
            options += ["--imatrix", imatrix]
        if explicit_types := resolve_tensor_types(self.tensor_types, header.tensors):
            type_file = Path("tensor-types.txt")
            type_file.write_text(format_tensor_type_file(explicit_types), encoding="utf-8")
            options += ["--tensor-type-file", type_file]
        try:
            context.run_program("llama-quantize", *options, source, UNORDERED_PATH, self.type, context.threads)
        except CommandError as failure:
            match = re.search(r"Missing importance matrix for tensor (\S+)", failure.output)
            if not match or get_block_index(match[1]) not in (nextn_blocks := _get_nextn_blocks(header)):
                raise
            patterns = json.dumps([f"blk.{block}.*" for block in nextn_blocks])
            raise SamebitsError(
                f"{self.type} requires imatrix data for {match[1]}, but llama-imatrix does not evaluate "
                f'NextN layers; put {{ names = {patterns}, type = "Q4_K" }} first in `tensor_types`'
            ) from None

        output_tensors = load_gguf_header(UNORDERED_PATH).tensors
        source_types = {tensor.name: tensor.type for tensor in header.tensors}
        for tensor in output_tensors:
            # llama.cpp leaves some small matrices unquantized, even if a type is requested.
            expected_type = explicit_types.get(tensor.name, tensor.type)
            if tensor.type not in (expected_type, source_types[tensor.name]):
                raise SamebitsError(f"llama-quantize wrote {tensor.name} as {tensor.type}, not {expected_type}")
        if self._alternate_quantizer or self._header_paths:
            self._apply_build_overrides(context)
        label = get_type_label(self.type, self.tensor_types, self.type_label_scope, output_tensors)
        return finalize_gguf(label, order_from=source)

    def _apply_build_overrides(self, context: StepContext) -> None:
        from samebits._reproduce.gguf.patching import requantize_tensors, rewrite_metadata_paths

        if self._alternate_quantizer:
            imatrix = context.get_input_path("imatrix") if self.imatrix else None
            library = context.tools.programs[self._alternate_quantizer]
            requantize_tensors(UNORDERED_PATH, context.get_input_path("model"), imatrix, library, context.threads)
        if self._header_paths:
            rewrite_metadata_paths(UNORDERED_PATH, self._header_paths)


def _get_nextn_blocks(model: Header) -> range:
    """Return the indices of the NextN (multi-token prediction) layers, which are the last blocks."""
    architecture = model.get_value("general.architecture")
    match (model.get_value(f"{architecture}.block_count"), model.get_value(f"{architecture}.nextn_predict_layers")):
        case int(block_count), int(nextn_count):
            return range(max(0, block_count - nextn_count), block_count)
    return range(0)


def _require_full_imatrix(path: Path, model: Header) -> None:
    """Raise SamebitsError if the imatrix lacks a matrix, which llama-quantize would only log.

    NextN layers are exempt: llama-imatrix never evaluates them, so they are quantized without an imatrix.
    """
    nextn_blocks = _get_nextn_blocks(model)
    importance = read_local_file(read_imatrix, path)
    matrices = [tensor for tensor in select_matrices(model.tensors) if get_block_index(tensor.name) is not None]
    # In a 16-bit GGUF, the F32 matrices are those that are never quantized.
    for tensor in [matrix for matrix in matrices if matrix.type != "F32"] or matrices:
        if tensor.name not in importance:
            if get_block_index(tensor.name) in nextn_blocks:
                continue
            raise SamebitsError(f"the imatrix has no values for {tensor.name}")
        value_count, column_count = (importance[tensor.name].size, tensor.shape[0] * math.prod(tensor.shape[2:]))
        if value_count != column_count:
            raise SamebitsError(f"the imatrix has {value_count} values for {tensor.name}, not {column_count}")
