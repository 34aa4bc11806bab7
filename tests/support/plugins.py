"""Builds and installs step plug-ins for tests."""

import subprocess
import sys
import zipfile


def build_metadata(name, version, entry_points):
    """Return the .dist-info files of a distribution with these `samebits.steps` entry points."""
    directory = f"{name}-{version}.dist-info"
    lines = "".join(f"{kind} = {target}\n" for kind, target in entry_points.items())
    return {
        f"{directory}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{directory}/entry_points.txt": f"[samebits.steps]\n{lines}",
    }


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def install_with_pip(prefix, name, version, files, entry_points):
    """Build a wheel of `files`, install it under `prefix` without a network, and return its site-packages."""
    prefix.mkdir(exist_ok=True)
    files = files | build_metadata(name, version, entry_points)
    files[f"{name}-{version}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{file_name},,\n" for file_name in files)
    wheel_path = prefix / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w") as wheel:
        for file_name, text in files.items():
            wheel.writestr(file_name, text)
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--prefix", prefix, wheel_path]
    subprocess.run(command, check=True, capture_output=True)
    return next(prefix.glob("lib*/python*/site-packages"))
