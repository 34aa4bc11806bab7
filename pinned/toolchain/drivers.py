"""Detects the GPU driver, which cannot be pinned, and checks its version against the backend's range."""

import os
import platform
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.pins import load_pins

# The user's GPU selection, which the scrubbed environment of a step would drop.
_DEVICE_SELECTION_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")
# Drivers read these to find the hardware and their own libraries.
_DRIVER_DIRECTORIES = ("sys", "etc/vulkan", "opt/rocm", "run/opengl-driver", "usr/lib/wsl")


@dataclass(frozen=True)
class Driver:
    """A detected GPU driver. `variables` are added to the environment of the backend's programs."""

    version: str
    description: str
    variables: dict[str, str] = field(default_factory=dict)


def find_driver(backend: str, variables: Mapping[str, str], root: Path = Path("/")) -> Driver:
    """Detect the driver of `backend`, or raise Unavailable. `variables` is the environment of its programs."""
    device_selection = {name: os.environ[name] for name in _DEVICE_SELECTION_VARIABLES if name in os.environ}
    match backend:
        case "cuda":
            driver = _query_wsl_driver(root) if (root / "dev/dxg").exists() else _query_nvidia_driver(root)
        case "rocm":
            driver = _query_amdgpu_driver(root)
        case "vulkan":
            driver = _query_vulkan_driver({**variables, **device_selection})
        case _:
            driver = Driver(platform.mac_ver()[0], f"macOS {platform.mac_ver()[0]}")
    minimum, limit = load_pins().backends[backend].driver
    if not _parse_integers(minimum) <= _parse_integers(driver.version) < _parse_integers(limit):
        raise Unavailable(f"the {backend} backend needs driver >={minimum}, <{limit}; found {driver.description}")
    return Driver(driver.version, driver.description, driver.variables | device_selection)


def list_device_nodes(backend: str, root: Path = Path("/")) -> list[Path]:
    """Return the device files that `backend` needs."""
    return [path for pattern in load_pins().backends[backend].devices for path in root.glob(pattern[1:])]


def list_driver_directories(backend: str, root: Path = Path("/")) -> list[Path]:
    """Return the host directories that the driver of `backend` reads."""
    return [root / name for name in _DRIVER_DIRECTORIES if backend != "cpu" and (root / name).exists()]


def _parse_integers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _read_files(root: Path, pattern: str) -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(root.glob(pattern)))


def _describe_driver(name: str, gpu_names: Iterable[str]) -> str:
    return ", ".join([name, *dict.fromkeys(gpu_names)])


def _query_nvidia_driver(root: Path) -> Driver:
    banner = _read_files(root, "proc/driver/nvidia/version")
    if not (match := re.search(r"Kernel Module.*? (\d+\.\d+(?:\.\d+)?) ", banner)):
        raise Unavailable("the cuda backend needs NVIDIA's kernel driver, and none is loaded")
    gpu_names = re.findall(r"Model:\s*(.+)", _read_files(root, "proc/driver/nvidia/gpus/*/information"))
    return Driver(match[1], _describe_driver(f"NVIDIA {match[1]}", gpu_names))


def _query_wsl_driver(root: Path) -> Driver:
    """Query the Windows host's NVIDIA driver. WSL 2 has no kernel module, so no /proc/driver/nvidia."""
    library_directory = root / "usr/lib/wsl/lib"
    # libcuda and libnvidia-ml load libdxcore.so by name, and Nix's loader ignores /etc/ld.so.cache.
    variables = {"LD_LIBRARY_PATH": str(library_directory)}
    command = [f"{library_directory}/nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    requirement = "on WSL, the cuda backend needs NVIDIA's Windows driver"
    try:
        output = process.run_command(command, environment=process.SCRUBBED_ENVIRONMENT | variables)
    except (OSError, process.CommandError) as error:
        raise Unavailable(f"{requirement}: {error}") from None
    if not (gpus := re.findall(r"(?m)^(\d+(?:\.\d+)+), (.+)$", output)):
        raise Unavailable(f"{requirement}, and {command[0]} lists no GPU")
    versions, gpu_names = zip(*gpus, strict=True)
    return Driver(versions[0], _describe_driver(f"NVIDIA {versions[0]} on WSL", gpu_names), variables)


def _query_amdgpu_driver(root: Path) -> Driver:
    if not (root / "sys/module/amdgpu").exists():
        raise Unavailable("the rocm backend needs the amdgpu kernel driver, and it is not loaded")
    kernel = _read_files(root, "proc/sys/kernel/osrelease").strip().partition("-")[0]
    properties = _read_files(root, "sys/class/kfd/kfd/topology/nodes/*/properties")
    gpu_names = re.findall(r"gfx_target_version [1-9]\d*", properties)
    return Driver(kernel, _describe_driver(f"amdgpu of Linux {kernel}", gpu_names))


def _query_vulkan_driver(variables: Mapping[str, str]) -> Driver:
    if not (program := shutil.which("vulkaninfo")):
        raise Unavailable("the vulkan backend needs vulkaninfo, from vulkan-tools, to detect its driver")
    try:
        summary = process.run_command([program, "--summary"], environment=variables)
    except process.CommandError:
        summary = ""
    devices = [dict(re.findall(r"(\w+) += (.+)", section)) for section in re.split(r"(?m)^GPU\d+:", summary)[1:]]
    if not devices:
        raise Unavailable("the vulkan backend needs a Vulkan driver, and vulkaninfo finds none")
    hardware_indices = [index for index, device in enumerate(devices) if not device["deviceType"].endswith("CPU")]
    device_indices = _parse_integers(variables.get("GGML_VK_VISIBLE_DEVICES", "")) or hardware_indices or [0]
    device = devices[device_indices[0] if device_indices[0] < len(devices) else 0]
    version = re.findall(r"\d+\.\d+\.\d+", device["apiVersion"])[0]
    description = f"Vulkan {version}, {device.get('driverInfo', device['driverVersion'])}, {device['deviceName']}"
    # ggml skips a software device unless it is selected, and silently runs on the CPU.
    return Driver(version, description, {} if hardware_indices else {"GGML_VK_VISIBLE_DEVICES": "0"})
