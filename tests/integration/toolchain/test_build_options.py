"""CMake options of the GPU backends, which CI cannot compile."""

import re

from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.pins import load_pins
from samebits._pinned.toolchain.provider import ToolRequirements


def test_cuda_build_includes_upstreams_architecture_specific_targets(toolchain):
    """Code for a target with the suffix `a` runs on that compute capability only, so none may be omitted."""
    cmake_lists = toolchain.provide(ToolRequirements(source=True)).source / "ggml/src/ggml-cuda/CMakeLists.txt"
    expected = set(re.findall(r"APPEND CMAKE_CUDA_ARCHITECTURES (\d+)a-real", cmake_lists.read_text()))
    assert expected
    assert expected <= set(load_pins().backends["cuda"].cmake["CMAKE_CUDA_ARCHITECTURES"].split(";"))


def test_static_rocm_build_is_position_independent(toolchain):
    """ROCm's clang emits non-PIC objects by default, and the host's linker produces PIE executables."""
    pin = load_pins().get_llama_pin("b10355")
    options = LlamaBuild(toolchain.cache, "b10355", pin, "x86_64-linux", "rocm", host_compiler=True).options
    assert (options["BUILD_SHARED_LIBS"], options["CMAKE_POSITION_INDEPENDENT_CODE"]) == ("OFF", "ON")
