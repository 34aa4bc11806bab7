"""A large model of 2,000 tensors and a 260k vocabulary, in 200 shards."""

import shutil
from collections.abc import Iterator

from benchmarks.commands import time_all_digests, time_cli, time_sha256_pass
from benchmarks.inputs import BenchmarkInputs, warm_page_cache
from benchmarks.jobs.derives import time_requantization
from benchmarks.synthetic_models import SyntheticLlama
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, PEER_RATIO, Baseline, Row
from benchmarks.timing import time_command

_TARGETS = LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    llama = SyntheticLlama.with_many_tensors(inputs.gigabytes, hidden_size=512)
    model = inputs.get_or_create_directory(
        f"{inputs.gigabytes:g}GB-shards", lambda directory: llama.write(directory / "model.gguf", 10)
    )
    shards = [warm_page_cache(path) for path in sorted(model.iterdir())]
    label, lower_bound = f"of {len(shards)} shards", time_sha256_pass(*shards)
    with inputs.create_scratch_directory() as directory:
        manifest, copy, quant = (directory / name for name in ("manifest.json", "copy", "quant.gguf"))
        digests = time_all_digests(*shards)
        yield Row(f"`manifest` {label}", time_cli("manifest", model, "-o", manifest), digests, *_TARGETS)
        timing = time_cli("verify", manifest, "--files", model)
        yield from (Row(f"`verify` {label}", timing, baseline, *_TARGETS) for baseline in (digests, lower_bound))

        shutil.copytree(model, copy)
        peer = Baseline("`diff -r`", time_command(["diff", "-r", model, copy]))
        yield Row(f"`diff` {label}, equal", time_cli("diff", model, copy), peer, *_TARGETS)
        shutil.rmtree(copy)

        peer = time_requantization(shards[0], quant, "Q8_0", inputs)
        timing = time_cli("derives", quant, "--from", shards[0])
        yield Row(f"`derives` of a Q8_0 from {len(shards)} shards", timing, peer, PEER_RATIO, MAX_STREAMING_MEGABYTES)
