"""Patch a new quant to match a third party's llama-quantize output: its metadata paths and its rounding."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.formats.reader import load_gguf_header
from samebits._verify.formats.split import open_model
from samebits._verify.quantization.derivation import load_imatrix
from samebits._verify.quantization.quantizer import FLOAT_TYPES, Quantizer
from samebits._verify.quantization.tensor_pairs import TensorPair, pair_tensors
from samebits._verify.storage.local import LocalFile

_TYPE_BYTES = 4
_MAX_PATH_BYTES = 127


def rewrite_metadata_paths(quant: Path, paths: Mapping[str, str]) -> None:
    """Overwrite the string values in `quant` that `paths` names by metadata key.

    The paths need not exist on this machine, so they cannot be passed to llama-quantize.
    """
    header, temporary_path = load_gguf_header(quant), quant.with_suffix(".rewritten")
    if missing_keys := paths.keys() - header.value_spans.keys():
        raise SamebitsError(f"cannot set the path in {min(missing_keys)}: llama-quantize did not write that key")
    with quant.open("rb") as input_stream, temporary_path.open("wb") as output_stream:
        header_bytes = bytearray(input_stream.read(header.size))
        for key in sorted(paths, key=lambda key: -header.value_spans[key].start):
            span, encoded_path = header.value_spans[key], paths[key].encode()[:_MAX_PATH_BYTES]
            header_bytes[span.start + _TYPE_BYTES : span.stop] = (
                len(encoded_path).to_bytes(8, header.byte_order) + encoded_path
            )
        output_stream.write(header_bytes + bytes(-len(header_bytes) % header.alignment))
        input_stream.seek(header.data_offset)
        shutil.copyfileobj(input_stream, output_stream)
    temporary_path.replace(quant)


def requantize_tensors(quant: Path, source: Path, imatrix: Path | None, library: Path, threads: int) -> None:
    """Overwrite the tensor data of `quant` with the output of the quantizer build in `library`.

    The tensor types that llama-quantize chose are unchanged.
    """
    quantizer = Quantizer(library.name, library)
    importance = load_imatrix(LocalFile(imatrix)) if imatrix else None

    def rewrite_rows(task: tuple[TensorPair, range]) -> None:
        pair, rows = task
        with quant.open("r+b") as stream:
            stream.seek(pair.quant.start + rows.start * (pair.quant.tensor.size // pair.row_count))
            for chunk in pair.read(rows):
                weights = quantizer.dequantize(pair.source_type, chunk.source)
                stream.write(quantizer.quantize(pair.quant_type, weights, pair.get_importance(chunk.first_row)).data)

    with open_model(quant) as quant_model, open_model(source) as source_model:
        pairs, _ = pair_tensors(quant.name, quant_model, source_model, importance, quantizer)
        quantized_pairs = [pair for pair in pairs if not pair.is_copied and pair.quant_type.name not in FLOAT_TYPES]
        map_in_threads(rewrite_rows, [(pair, rows) for pair in quantized_pairs for rows in pair.iter_spans(0)], threads)
