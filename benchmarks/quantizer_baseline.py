"""Times ggml's quantizer alone, which is the lower bound for a full check of a quant.

A tenth of each matrix is read and dequantized beforehand. Only the quantizer calls are timed, on all cores.
"""

import time
from pathlib import Path

import numpy as np

from benchmarks.timing import Timing
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.formats.ggml_types import BY_NAME, GgmlType
from samebits._verify.formats.split import open_model
from samebits._verify.quantization.quantizer import Floats, Quantizer

_SAMPLE_DIVISOR, _ROWS_PER_CALL = 10, 64


def time_quantizer(library: Path, source: Path, quant: Path) -> Timing:
    quantizer, calls = Quantizer("", library), list[tuple[GgmlType, Floats]]()
    with open_model(source) as source_model, open_model(quant) as quant_model:
        for name, stored in source_model.tensors.items():
            if (target_type := quant_model.tensors[name].tensor.type) != stored.tensor.type:
                row_count = stored.tensor.shape[1]
                content = stored.shard.source.read(
                    stored.start, stored.tensor.size // row_count * (row_count // _SAMPLE_DIVISOR)
                )
                packed = np.frombuffer(content, np.uint8).reshape(row_count // _SAMPLE_DIVISOR, -1)
                weights = quantizer.dequantize(BY_NAME[stored.tensor.type], packed)
                calls += [
                    (BY_NAME[target_type], weights[offset : offset + _ROWS_PER_CALL])
                    for offset in range(0, len(weights), _ROWS_PER_CALL)
                ]
    start_time = time.perf_counter()
    map_in_threads(lambda call: quantizer.quantize(*call, None).size, calls)
    return Timing(time.perf_counter() - start_time) * _SAMPLE_DIVISOR
