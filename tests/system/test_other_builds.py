"""Each test needs another llama.cpp build, which takes minutes the first time."""

import json
import re
import subprocess
from array import array

import pytest

from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.pins import get_host_system
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._verify.inference import llama_cpp
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256
from tests.support.prerequisites import require_program

pytestmark = pytest.mark.slow
QUANT_TYPES = ["Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ3_S"]


@pytest.fixture(scope="module")
def aarch64_command(toolchain):
    """A function that returns the QEMU command for an aarch64 program."""
    if get_host_system() != "x86_64-linux":
        pytest.skip("this compares with an x86-64 build")
    build = LlamaBuild(toolchain.cache, toolchain.llama_cpp, toolchain.pin, "aarch64-linux")
    programs = build.provide_programs(["llama-quantize", "llama-imatrix", llama_cpp.PROGRAM])
    return lambda name: [
        require_program("qemu-aarch64"),
        "-cpu",
        "neoverse-n1",
        "-L",
        "/usr/aarch64-linux-gnu",
        programs[name],
    ]


@pytest.mark.parametrize("with_imatrix", [False, True])
@pytest.mark.parametrize("quant_type", QUANT_TYPES)
def test_aarch64_build_quantizes_identically(
    aarch64_command, toolchain, released_once, tmp_path, quant_type, with_imatrix
):
    native = toolchain.provide(ToolRequirements(programs=("llama-quantize",))).programs["llama-quantize"]
    options = ["--imatrix", "evidence/imatrix.gguf"] * with_imatrix
    for name, command in (("x86", [native]), ("arm", aarch64_command("llama-quantize"))):
        arguments = [*options, "tiny-BF16.gguf", tmp_path / name, quant_type]
        subprocess.run([*command, *arguments], cwd=released_once.output_directory, check=True, capture_output=True)
    assert compute_sha256(tmp_path / "arm") == compute_sha256(tmp_path / "x86")


def test_host_compiler_quantizes_identically(released):
    outcome = run_samebits("vary", released.recipe, "--only", "compiler", "--json")
    assert (outcome.exit_code, {subject for subject, _ in outcome.get_codes("ok")}) == (
        0,
        {"step bf16", "step q8_0", "step mix"},
    )


def test_vulkan_offloads_and_passes_gates_within_tolerance(released, toolchain, tmp_path):
    require_program("glslc")
    outcome = run_samebits("reproduce", released.recipe, "--backend", "vulkan", "--out", tmp_path / "new", "--json")
    assert (outcome.exit_code, outcome.get_checks("mismatch")) == (0, []), outcome.stderr
    assert ("platform.metric", "mean_kld") in {(code, target) for _, code, target in outcome.get_targets("ok")}
    rebuilt = json.loads((tmp_path / "new/manifest.json").read_text())
    assert rebuilt["toolchain"]["driver"].startswith("Vulkan 1.")
    assert "vulkan" in rebuilt["steps"]["score-mix"]["platform"]
    assert rebuilt["steps"]["score-mix"]["hermetic"]
    assert compute_sha256(tmp_path / "new/tiny-IQ4_NL-mix.gguf") == compute_sha256(
        released.output_directory / "tiny-IQ4_NL-mix.gguf"
    )

    tools = Toolchain(toolchain.cache, backend="vulkan").provide(llama_cpp.TOOL_REQUIREMENTS)
    command = [
        tools.programs[llama_cpp.PROGRAM],
        "logits",
        released.output_directory / "tiny-Q8_0.gguf",
        "8",
        "8",
        "1",
        "99",
    ]
    log = subprocess.run(command, input=array("i", [1]).tobytes(), env=tools.variables, capture_output=True).stderr
    assert re.search(rb"offloaded 3/3 layers", log)
    assert re.search(rb"Vulkan0 model buffer size", log)
