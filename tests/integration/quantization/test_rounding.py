"""Quants from builds with FMA contraction, which most publishers use."""

import os
import subprocess

import gguf
import pytest

from samebits._pinned.toolchain.environments import provide_environment
from samebits._pinned.toolchain.pins import get_host_system
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.quantization.stats import MismatchCause
from tests.support.prerequisites import require_program
from tests.support.quants import (
    WIDTH,
    generate_weights,
    map_tensor_rows,
    quantize_model,
    requantize_model,
    run_derives,
    write_imatrix,
    write_source,
)

NO_GCC = {"PATH": ""}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("rounding") / "source.gguf", generate_weights(rows=96))


@pytest.fixture
def quant(source, tmp_path):
    return quantize_model(source, tmp_path / "quant.gguf", "Q5_K_M")


def provide_library(toolchain, contraction):
    name = f"quantiser-{contraction}"
    return toolchain.provide(ToolRequirements(programs=(name,))).programs[name]


@pytest.fixture(scope="module")
def gcc_library(toolchain, tmp_path_factory):
    """The quantizer, compiled with the gcc flags of llama.cpp's release build."""
    ggml, library_path = (
        toolchain.provide(ToolRequirements(source=True)).source / "ggml",
        tmp_path_factory.mktemp("gcc") / "q.so",
    )
    flags = ["-O3", "-DNDEBUG", "-std=gnu11", "-fPIC", "-shared", "-Wl,-Bsymbolic", "-w"]
    flags += ["-march=haswell"] * get_host_system().startswith("x86")
    flags += [f"-I{ggml}/include", f"-I{ggml}/src"]
    files = [ggml / "src/ggml-quants.c", provide_library(toolchain, "off"), "-lm", "-o", library_path]
    subprocess.run([require_program("gcc"), *flags, *files], check=True)
    return library_path


def list_reported_builds(outcome):
    note = outcome.get_actual(QuantizationCode.QUANTIZER)
    return [name for name in ("without FMA", "-ffp-contract=on", "-ffp-contract=fast", "gcc", "Arm") if name in note]


def test_identifies_build_without_contraction(source, quant):
    assert list_reported_builds(run_derives(quant, source)) == ["without FMA"]


@pytest.mark.parametrize("contraction", ["on", "fast"])
def test_identifies_contraction_mode(source, quant, toolchain, contraction):
    outcome = run_derives(requantize_model(quant, source, provide_library(toolchain, contraction)), source, env=NO_GCC)
    assert outcome.exit_code == 0
    assert list_reported_builds(outcome) == [f"-ffp-contract={contraction}"]


def test_detects_bit_flip_among_rounding_differences(source, quant, toolchain):
    requantize_model(quant, source, provide_library(toolchain, "fast"))
    map_tensor_rows(quant, "blk.0.attn_k.weight")[40, 100] ^= 1
    outcome = run_derives(quant, source)
    assert outcome.get_target_set() == {"blk.0.attn_k.weight"}
    assert outcome.get_mismatch("blk.0.attn_k.weight") == (MismatchCause.CHANGED, 1, 192, 40)


@pytest.mark.parametrize("options", [(), ("--sample", 1100, "--seed", 1)])
def test_gcc_rounding_is_proven_with_gcc_and_unchecked_without(source, quant, gcc_library, options):
    requantize_model(quant, source, gcc_library)
    proven = run_derives(quant, source, *options)
    assert proven.exit_code == 0
    assert "gcc" in list_reported_builds(proven)

    unproven = run_derives(quant, source, *options, env=NO_GCC)
    assert unproven.exit_code == 3
    assert {unproven.stats[name].cause for name in unproven.get_target_set("unchecked")} == {MismatchCause.ROUNDING}
    assert "--llama-cpp" in unproven.get_actual(QuantizationCode.QUANTIZER)
    assert QuantizationCode.SAMPLED_ROWS not in unproven.get_target_set("ok")


def test_corruption_is_not_classified_as_rounding(source, quant, gcc_library):
    requantize_model(quant, source, gcc_library)
    map_tensor_rows(quant, "output.weight")[50, :128] ^= 0xFF
    assert run_derives(quant, source, env=NO_GCC).get_target_set() == {"output.weight"}


ARM_PROGRAM = f"""
#include <stdio.h>
#include "ggml-quants.h"
size_t ggml_row_size(enum ggml_type type, int64_t width) {{ return 0; }}
void ggml_abort(const char *file, int line, const char *format, ...) {{ __builtin_trap(); }}
int main(void) {{
    static float row[{WIDTH}], importance[{WIDTH}];
    static block_q4_K out[{WIDTH} / QK_K];
    fread(importance, sizeof importance, 1, stdin);
    while (fread(row, sizeof row, 1, stdin)) {{
        quantize_q4_K(row, out, 1, {WIDTH}, importance);
        fwrite(out, sizeof out, 1, stdout);
    }}
}}
"""


@pytest.mark.slow
def test_proves_clang_arm_rounding(source, toolchain, tmp_path):
    ggml, qemu = (toolchain.provide(ToolRequirements(source=True)).source / "ggml", require_program("qemu-aarch64"))
    (tmp_path / "main.c").write_text(ARM_PROGRAM)
    command = [provide_environment(toolchain.cache, "compiler") / "ziglang/zig", "cc", "-O3", "-DNDEBUG", "-w"]
    command += ["-target", "aarch64-linux-musl", "-mcpu=apple_m1", f"-I{ggml}/include", f"-I{ggml}/src"]
    command += ["-ffunction-sections", "-Wl,--gc-sections", ggml / "src/ggml-quants.c", "main.c", "-o", "on-arm"]
    subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(toolchain.cache.root / "llama.cpp/zig-cache")},
        check=True,
    )

    imatrix = write_imatrix(tmp_path / "imatrix.gguf", generate_weights())
    quant = quantize_model(source, tmp_path / "quant.gguf", "Q4_K_S", "--imatrix", imatrix)
    name = "blk.0.attn_q.weight"
    importance = map_tensor_rows(imatrix, f"{name}.in_sum2").view("f4") / map_tensor_rows(
        imatrix, f"{name}.counts"
    ).view("f4")
    input_bytes = (
        importance.tobytes() + gguf.dequantize(map_tensor_rows(source, name), gguf.GGMLQuantizationType.BF16).tobytes()
    )
    output_bytes = subprocess.run(
        [qemu, tmp_path / "on-arm"], input=input_bytes, capture_output=True, check=True
    ).stdout
    map_tensor_rows(quant, name).flat = list(output_bytes)
    outcome = run_derives(quant, source, "--imatrix", imatrix, env=NO_GCC)
    assert outcome.exit_code == 0
    assert "clang" in outcome.get_actual(QuantizationCode.QUANTIZER)


def test_ties_of_grid_aligned_weights_are_no_mismatch(gcc_library, tmp_path):
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    tensors = {
        name: gguf.dequantize(gguf.quantize(values, q4_0), q4_0) for name, values in generate_weights(rows=32).items()
    }
    source = write_source(tmp_path / "source.gguf", tensors, "F32")
    quant = requantize_model(quantize_model(source, tmp_path / "quant.gguf", "Q2_K"), source, gcc_library)
    assert not run_derives(quant, source, env=NO_GCC).get_target_set()
    assert run_derives(quant, source).exit_code == 0
