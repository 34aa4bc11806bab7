"""A huge model of 2,000 tensors and a 260k vocabulary, as a sparse file.

It is in /dev/shm, where holes are read as fast as a warm page cache and use no memory.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf import GGMLQuantizationType as Kind

from benchmarks.commands import build_cli_command, time_cli, time_sha256_pass
from benchmarks.inputs import BenchmarkInputs
from benchmarks.jobs.reorder import benchmark_reorder
from benchmarks.synthetic_models import SyntheticLlama
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, Baseline, Row
from benchmarks.timing import time_command


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    llama = SyntheticLlama.with_many_tensors(inputs.sparse_gigabytes, hidden_size=2048)
    with TemporaryDirectory(dir="/dev/shm") as directory_name:
        directory = Path(directory_name)
        (files := directory / "release").mkdir()
        model, copy, quant = files / "model.gguf", directory / "copy.gguf", directory / "quant.gguf"
        for path, tensor_type in ((model, Kind.BF16), (copy, Kind.BF16), (quant, Kind.Q8_0)):
            llama.write_sparse(path, tensor_type)
        label, lower_bound = f"of a sparse {model.stat().st_size / 1e9:.0f} GB", time_sha256_pass(model)
        for job, command in {
            "`manifest`": build_cli_command("manifest", files, "-o", manifest := directory / "manifest.json"),
            "`verify`": build_cli_command("verify", manifest, "--files", files),
        }.items():
            yield Row(f"{job} {label}", time_command(command), lower_bound, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)
        derives_timing = time_cli("derives", quant, "--from", model)
        yield Row(f"`derives` {label}, to Q8_0", derives_timing, lower_bound, max_megabytes=MAX_STREAMING_MEGABYTES)
        peer = Baseline("`cmp`", time_command(["cmp", model, copy]))
        yield Row(
            f"`diff` {label}, equal", time_cli("diff", model, copy), peer, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES
        )
        yield benchmark_reorder(f"`reorder` {label}", model, inputs)
