"""`manifest` and `verify` of one large file, through each interface."""

from collections.abc import Iterator

from benchmarks.commands import (
    build_api_command,
    build_cli_command,
    build_nox_command,
    time_cli,
    time_gguf_hash,
    time_sha256_pass,
)
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, Row
from benchmarks.timing import time_command


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    model = inputs.provide_large_model()
    lower_bound = time_sha256_pass(model)
    with inputs.create_scratch_directory() as directory:
        manifest, files = directory / "manifest.json", model.parent
        manifest_timing = time_cli("manifest", files, "-o", manifest)
        yield Row("`manifest`", manifest_timing, lower_bound, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)

        timing = time_command(command := build_cli_command("verify", manifest, "--files", files))
        yield Row("`verify`", timing, lower_bound, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)
        yield Row("`verify`", timing, time_gguf_hash("--sha256", model), 1 / 5)
        for job, job_command, max_ratio in (
            ("`nox -s verify`", build_nox_command("verify", manifest, "--files", files), LOWER_BOUND_RATIO),
            ("`samebits.verify()`", build_api_command("verify", manifest, files=files), LOWER_BOUND_RATIO),
            ("`verify --digest blake3`", [*command, "--digest", "blake3"], 1 / 2),
        ):
            yield Row(job, time_command(job_command), lower_bound, max_ratio, MAX_STREAMING_MEGABYTES)
