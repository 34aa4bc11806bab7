"""The schema of pins.toml."""

import platform
import re
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

from samebits._pinned.common import validation
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import Commit, StrictModel
from samebits._pinned.fetch.inputs import PypiArchive

PINS_FILE = Path(__file__).parents[1] / "pins.toml"
_TREE_HASH_PATTERN = r"sha256-[A-Za-z0-9+/]{43}="


class LlamaPin(StrictModel):
    tree: Annotated[str, Field(pattern=f"^{_TREE_HASH_PATTERN}$")]
    commit: Commit | None = None
    pypi: PypiArchive | None = None


class BuildSettings(StrictModel):
    flags: tuple[str, ...] = ()
    cmake: dict[str, str] = Field(default_factory=dict)


class SystemSettings(BuildSettings):
    zig: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()


class BackendSettings(BuildSettings):
    systems: tuple[str, ...]
    driver: tuple[str, str] = ("", "")
    sdk: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()


class Pins(StrictModel):
    default_llama_cpp: str
    upstream: str
    llama_cpp: dict[str, LlamaPin]
    build: BuildSettings
    systems: dict[str, SystemSettings]
    backends: dict[str, BackendSettings]

    def get_llama_pin(self, name: str) -> LlamaPin:
        """Return the shipped pin `name`, or parse COMMIT:TREE for any commit of the upstream repository."""
        if match := re.fullmatch(f"([0-9a-f]{{40}}):({_TREE_HASH_PATTERN})", name):
            return LlamaPin(commit=match[1], tree=match[2])
        if name not in self.llama_cpp:
            hint = validation.suggest_choice(name, self.llama_cpp)
            raise SamebitsError(f"{name!r} is neither a llama.cpp pin nor COMMIT:TREE; {hint}")
        return self.llama_cpp[name]


@cache
def load_pins() -> Pins:
    """Return the validated contents of pins.toml."""
    with validation.convert_validation_errors(PINS_FILE):
        return Pins.model_validate(validation.parse_toml(PINS_FILE.read_bytes()))


def get_host_system() -> str:
    """Return this machine's Nix system name, such as x86_64-linux."""
    return f"{platform.machine().replace('arm64', 'aarch64')}-{platform.system().lower()}"
