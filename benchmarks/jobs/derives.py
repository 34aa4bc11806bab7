"""`derives`, against the only alternative: quantizing again and hashing the output."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import build_api_command, build_cli_command, time_sha256_pass
from benchmarks.inputs import BenchmarkInputs
from benchmarks.quantizer_baseline import time_quantizer
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, Baseline, Row
from benchmarks.timing import time_command
from samebits._pinned.runtime.process import Command, count_usable_cores


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    source, library = inputs.provide_large_model(), inputs.provide_program("quantiser-off")
    with inputs.create_scratch_directory() as directory:
        command = build_cli_command("derives", quant := directory / "quant.gguf", "--from", source)
        peer = time_requantization(source, quant, "Q8_0", inputs)
        yield Row("`derives` of a Q8_0", time_command(command), peer, 1 / 3, MAX_STREAMING_MEGABYTES)
        yield Row(
            "`samebits.derives()` of it",
            time_command(build_api_command("derives", quant, source)),
            peer,
            1 / 3,
            MAX_STREAMING_MEGABYTES,
        )

        peer, timing = time_requantization(source, quant, "Q4_K_M", inputs), time_command(command)
        yield Row("`derives` of a Q4_K_M", timing, peer)
        lower_bound = Baseline(
            "ggml's quantizer alone, from a tenth of the rows", time_quantizer(library, source, quant)
        )
        yield Row("`derives` of a Q4_K_M", timing, lower_bound, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)
        sample_timing = time_command([*command, "--sample", 1000])
        yield Row("`derives --sample 1000` of it", sample_timing, peer, 1 / 20, MAX_STREAMING_MEGABYTES)


def time_requantization(source: Path, quant: Path, quant_type: str, inputs: BenchmarkInputs) -> Baseline:
    """Time llama-quantize and a sha256 of its output, which is left at `quant`."""
    command: Command = [inputs.provide_program("llama-quantize"), source, quant, quant_type, count_usable_cores()]
    quantize_timing, hash_timing = (
        time_command(command, setup=lambda: quant.unlink(missing_ok=True)),
        time_sha256_pass(quant).timing,
    )
    return Baseline("llama-quantize, then sha256", hash_timing and quantize_timing + hash_timing)
