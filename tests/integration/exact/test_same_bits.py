"""Exact mode gives one digest on every thread count, kernel set and processor, unlike stock torch."""

import json
import os
import subprocess
import sys

import pytest
import torch

from samebits._pinned.toolchain.environments import compute_lock_sha256, read_lock_entries
from samebits._pinned.toolchain.pins import get_host_system
from tests.support import train_once
from tests.support.cli import ROOT
from tests.support.pinned_torch import ENVIRONMENT_DIRECTORIES
from tests.support.prerequisites import require_program

SCALAR_KERNEL_VARIABLES = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "MKL_CBWR": "COMPATIBLE",
}
only_on_x86 = pytest.mark.skipif(get_host_system() != "x86_64-linux", reason="it compares with an x86-64 machine")


def train_in_subprocess(*arguments, python=(sys.executable,), directories=ENVIRONMENT_DIRECTORIES, **variables):
    path = os.pathsep.join(map(str, [ROOT, *directories]))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_WAIT_POLICY": "passive", **variables}
    command = [*python, "-P", train_once.__file__, *arguments]
    completed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def train_in_process(threads):
    original_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return train_once.compute_digests()
    finally:
        torch.set_num_threads(original_threads)


@pytest.fixture(scope="module")
def baseline_digests():
    return train_in_process(1)


@pytest.mark.parametrize("threads", [2, 7])
def test_result_is_independent_of_thread_count(baseline_digests, threads):
    assert train_in_process(threads)["exact"] == baseline_digests["exact"]


@only_on_x86
def test_scalar_eager_kernels_change_only_stock_torch(baseline_digests):
    scalar = train_in_subprocess("2", "unfused", **SCALAR_KERNEL_VARIABLES)
    assert scalar["exact"] == baseline_digests["exact"]
    assert scalar["stock"] != baseline_digests["stock"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_gpu_is_bit_identical(baseline_digests):
    assert train_once.compute_digests("cuda")["exact"] == baseline_digests["exact"]


@pytest.mark.slow
@only_on_x86
@pytest.mark.parametrize("processor", ["Nehalem", "Haswell"])
def test_emulated_x86_is_bit_identical(baseline_digests, processor):
    emulated = train_in_subprocess("1", python=(require_program("qemu-x86_64"), "-cpu", processor, sys.executable))
    assert emulated["exact"] == baseline_digests["exact"]
    assert emulated["stock"] != baseline_digests["stock"]


def install_arm_environment(directory):
    """Install Python from conda-forge, and the locked wheels. The torch wheels are several gigabytes."""
    python = ["--platform", "linux-aarch64", "--channel", "conda-forge", "python=3.14", "libstdcxx"]
    subprocess.run([require_program("micromamba"), "create", "--yes", "--prefix", directory, *python], check=True)
    requirements = [*read_lock_entries("converter"), *read_lock_entries("exact")]
    requirements += [entry for entry in read_lock_entries("samebits") if entry.startswith("blake3==")]
    (directory / "lock.txt").write_text("\n".join(requirements))
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    pip_options = ["--require-hashes", "--no-deps", "--only-binary=:all:", "--no-compile", "--python-version=3.14"]
    options = [*pip_options, *platforms, "--platform=manylinux2014_aarch64", "--target", directory / "wheels"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "-r", directory / "lock.txt"], check=True)


def create_arm_sysroot(directory):
    """Create the root that qemu searches first. Otherwise torch reads the host's CPU description and crashes."""
    cpu = "sys/devices/system/cpu"
    cpu_files = {
        "proc/cpuinfo": "processor\t: 0\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n",
        f"{cpu}/cpu0/regs/identification/midr_el1": "0x00000000414fd0c1",
        **{f"{cpu}/{name}": "0" for name in ("online", "possible", "present")},
    }
    for name, text in cpu_files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")
    (directory / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return directory


@pytest.mark.slow
@only_on_x86
def test_emulated_arm_is_bit_identical(baseline_digests, toolchain, tmp_path):
    directory = toolchain.cache.get_or_create_directory(
        f"environments/aarch64-{compute_lock_sha256('converter')[:8]}-{compute_lock_sha256('exact')[:8]}",
        install_arm_environment,
    )
    emulator = (require_program("qemu-aarch64"), "-cpu", "neoverse-n1", "-L", create_arm_sysroot(tmp_path))
    emulated = train_in_subprocess(
        "1", python=(*emulator, directory / "bin/python3.14"), directories=[directory / "wheels"]
    )
    assert emulated["exact"] == baseline_digests["exact"]
    assert emulated["stock"] != baseline_digests["stock"]
