"""Codes of the checks that `doctor` makes."""

from samebits._verify.core.checks import CheckCode


class MachineCode(CheckCode):
    SYSTEM = "machine.system"
    """The CPU has the instruction sets of the pinned llama.cpp build."""
    LLAMA_CPP = "machine.llama_cpp"
    """The llama.cpp pin is built, or can be."""
    BACKEND = "machine.backend"
    """The backend's compiler and SDK are available."""
    DRIVER = "machine.driver"
    """The GPU driver is loaded and its version is supported."""
    SANDBOX = "machine.sandbox"
    """bubblewrap or Landlock works."""
    CACHE = "machine.cache"
    """The cache is writable and has enough free space."""
