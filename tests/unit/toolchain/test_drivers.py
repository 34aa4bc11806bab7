"""Driver detection, against a fake root with the files that the kernel drivers expose."""

import pytest

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.toolchain.drivers import find_driver, list_device_nodes, list_driver_directories
from samebits._pinned.toolchain.provider import Tools

PROPRIETARY_VERSION_TEMPLATE = (
    "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Jul 15 09:00:00 UTC 2025\nGCC version: 12.2.0 \n"
)
OPEN_VERSION_TEMPLATE = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build  (builder)\n"


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("template", [PROPRIETARY_VERSION_TEMPLATE, OPEN_VERSION_TEMPLATE])
def test_nvidia_description_has_gpu_names_but_no_uuids(tmp_path, template, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpu_info = "Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-1234\n"
    files = {"version": template.format("580.65.06"), "gpus/0/information": gpu_info, "gpus/1/information": gpu_info}
    write_files(tmp_path / "proc/driver/nvidia", files)
    driver = find_driver("cuda", {}, tmp_path)
    assert (driver.description, driver.variables) == ("NVIDIA 580.65.06, NVIDIA H100", {"CUDA_VISIBLE_DEVICES": "1"})


@pytest.mark.parametrize("version", ["535.183.01", "700.1", "1000.0"])
def test_rejects_driver_outside_range(tmp_path, version):
    with pytest.raises(Unavailable, match=f"580.*700.*NVIDIA {version}"):
        find_driver(
            "cuda",
            {},
            write_files(tmp_path, {"proc/driver/nvidia/version": PROPRIETARY_VERSION_TEMPLATE.format(version)}),
        )


def create_wsl_root(root, nvidia_smi_script):
    """Create WSL 2's GPU files: /dev/dxg and the Windows driver's directories, but no /proc/driver/nvidia."""
    files = {"dev/dxg": "", "usr/lib/wsl/drivers/nv.inf/libcuda.so.1.1": "", "usr/lib/wsl/lib/libcuda.so.1": ""}
    write_files(root, files)
    if nvidia_smi_script:
        (program := root / "usr/lib/wsl/lib/nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi_script}\n")
        program.chmod(0o755)
    return root


def test_wsl_driver_is_read_from_nvidia_smi(tmp_path):
    script = """[ "$*" = "--query-gpu=driver_version,name --format=csv,noheader" ] &&
        printf '581.57, NVIDIA GeForce RTX 4090\\n%.0s' 1 2"""
    driver = find_driver("cuda", {}, create_wsl_root(tmp_path, script))
    assert (driver.version, driver.description) == ("581.57", "NVIDIA 581.57 on WSL, NVIDIA GeForce RTX 4090")
    assert driver.variables == {"LD_LIBRARY_PATH": str(tmp_path / "usr/lib/wsl/lib")}


@pytest.mark.parametrize("script", [None, "exit 9", "echo No devices were found", "echo 560.94, NVIDIA T4"])
def test_wsl_without_a_supported_nvidia_driver_is_refused(tmp_path, script):
    with pytest.raises(Unavailable):
        find_driver("cuda", {}, create_wsl_root(tmp_path, script))


def test_wsl_device_and_libraries_are_exposed_to_cuda_but_not_to_cpu(tmp_path):
    root = create_wsl_root(tmp_path, None)
    assert list_device_nodes("cuda", root) == [root / "dev/dxg"]
    assert list_driver_directories("cuda", root) == [root / "usr/lib/wsl"]
    assert list_device_nodes("cpu", root) == list_driver_directories("cpu", root) == []


def test_amdgpu_version_is_kernel_version(tmp_path):
    with pytest.raises(Unavailable, match="amdgpu"):
        find_driver("rocm", {}, tmp_path)
    write_files(tmp_path, {"sys/module/amdgpu/x": "", "proc/sys/kernel/osrelease": "5.4.0-1-generic\n"})
    with pytest.raises(Unavailable, match=r"amdgpu of Linux 5\.4\.0"):
        find_driver("rocm", {}, tmp_path)
    write_files(tmp_path, {"proc/sys/kernel/osrelease": "6.12.3\n"})
    assert find_driver("rocm", {}, tmp_path).version == "6.12.3"


@pytest.mark.parametrize("log", ["", "load_tensors: offloaded 0/31 layers to GPU"])
def test_rejects_silent_cpu_fallback(log):
    Tools(llama_cpp="b10355").require_offload(log)
    with pytest.raises(Unavailable, match="cuda"):
        Tools(llama_cpp="b10355", backend="cuda").require_offload(log)
