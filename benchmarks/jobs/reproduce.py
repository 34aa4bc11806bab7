"""Rebuilding the shipped release `smollm2` with a cached toolchain, and verifying it at each depth."""

import compileall
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import build_api_command, build_cli_command, build_nox_command, time_cli, time_sha256_pass
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import PEER_RATIO, Baseline, Row
from benchmarks.timing import Timing, time_command
from samebits._pinned.runtime.process import count_usable_cores
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._verify.formats.reader import load_gguf_header

_STOCK_TOOL_REQUIREMENTS = ToolRequirements(
    ("llama-quantize", "llama-imatrix", "llama-perplexity"), ("converter",), source=True
)


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    output_directory = inputs.smollm2_directory
    stock_baseline = Baseline("the same stock tools, run by hand", _time_stock_tools(inputs))
    nox_command = build_nox_command("reproduce", "--out", output_directory)
    yield Row(
        "`nox -s reproduce -- --fresh`", time_command([*nox_command, "--fresh"]), stock_baseline, 1, max_seconds=90
    )

    lower_bound = time_sha256_pass(*sorted(output_directory.glob("*.gguf")))
    for job, command in {
        "`reproduce`, unchanged": build_cli_command("reproduce", "--out", output_directory),
        "`nox -s reproduce`, unchanged": nox_command,
        "`samebits.reproduce()`, unchanged": build_api_command("reproduce", out=output_directory),
    }.items():
        yield Row(job, time_command(command), lower_bound, max_seconds=2)
    yield Row("`verify` of `smollm2`", time_cli("verify", output_directory), lower_bound)
    yield Row(
        "`verify --sample 1000` of it",
        time_cli("verify", output_directory, "--sample", 1000),
        stock_baseline,
        PEER_RATIO,
    )
    yield Row("`verify --deep` of it", time_cli("verify", output_directory, "--deep"), stock_baseline, PEER_RATIO)


def _time_stock_tools(inputs: BenchmarkInputs) -> Timing:
    tools = inputs.toolchain.provide(_STOCK_TOOL_REQUIREMENTS)
    path = os.pathsep.join([*(str(program.parent) for program in tools.programs.values()), os.environ["PATH"]])
    with inputs.create_scratch_directory() as directory:
        converter = (
            f"{sys.executable} -S {_copy_and_compile_converter(Path(tools.source or ''), directory / 'llama.cpp')}"
        )
        model = inputs.copy_smollm2_weights(directory / "SmolLM2-135M-Instruct")
        # llama-perplexity needs a text twice as long as the held-out one.
        texts = [inputs.get_smollm2_text("calibration.txt")] * 2
        variables = [f"PATH={path}", f"PYTHONPATH={tools.environments['converter']}", "PYTHONDONTWRITEBYTECODE=1"]
        script = Path(__file__).parents[1] / "stock_pipeline.sh"
        timing = time_command(
            ["env", *variables, "sh", script, directory, converter, model, *texts, count_usable_cores()]
        )
        if _read_tensor_types(directory) != _read_tensor_types(inputs.smollm2_directory):
            raise ValueError("the stock tools produced different tensor types than the recipe")
    return timing


def _copy_and_compile_converter(tree: Path, copy: Path) -> Path:
    """Copy the converter and compile its bytecode, as its first use would. The pinned tree is never modified."""
    for package in ("conversion", "gguf-py"):
        compileall.compile_dir(shutil.copytree(tree / package, copy / package), quiet=2)
    return Path(shutil.copy(tree / "convert_hf_to_gguf.py", copy))


def _read_tensor_types(directory: Path) -> set[frozenset[tuple[str, str]]]:
    models = (path for path in directory.glob("*.gguf") if path.stem != "imatrix")
    return {frozenset((tensor.name, tensor.type) for tensor in load_gguf_header(path).tensors) for path in models}
