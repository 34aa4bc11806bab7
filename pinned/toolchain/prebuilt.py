"""A toolchain built by Nix. If SAMEBITS_TOOLCHAIN names one, samebits builds and installs nothing.

The Nix code writes each field's name or alias. A shell can outlive its checkout, so these keys must not change.
"""

import os
from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import Unavailable
from samebits._pinned.common.validation import StrictModel, convert_validation_errors


class PrebuiltBuild(StrictModel):
    """A llama.cpp build from Nix, with the interface of `LlamaBuild`."""

    system: str
    backend: str
    compiler: str
    flags: list[str]
    directory: Path = Field(alias="folder")

    @property
    def digest(self) -> str:
        """The digest of the Nix store path, which is derived from all of the build's inputs."""
        return compute_json_sha256(str(self.directory))

    def provide_programs(self, names: Collection[str]) -> dict[str, Path]:
        """Return the path of each program, or raise Unavailable if the build lacks one."""
        paths = {name: self.directory / "bin" / name for name in names}
        if missing := [name for name, path in paths.items() if not path.exists()]:
            raise Unavailable(f"this Nix toolchain has no {', '.join(missing)}; use `nix run .#deep` or `nix develop`")
        return paths


class PrebuiltToolchain(StrictModel):
    """The JSON file that pinned/nix/samebits.nix writes."""

    llama_cpp: str
    tree: str
    source: Path | None = None
    backend: str = "cpu"
    builds: dict[str, PrebuiltBuild]
    """By backend. Always includes `cpu`."""
    environments: dict[str, Path] = Field(default_factory=dict)
    base_variables: dict[str, str] = Field({}, alias="variables")
    driver_libraries: tuple[Path, ...] = ()
    """Candidate host paths of the library that matches the kernel driver. Nix's loader searches none of them."""

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the backend's programs need to find its driver.

        The host's driver library is preloaded, since its whole directory would include the host's libc.
        """
        library = next(filter(Path.exists, self.driver_libraries), None)
        return self.base_variables | ({"LD_PRELOAD": str(library)} if library else {})


def load_prebuilt() -> PrebuiltToolchain | None:
    """Return the toolchain that SAMEBITS_TOOLCHAIN names, or None if it is unset."""
    if not (name := os.environ.get("SAMEBITS_TOOLCHAIN")):
        return None
    with convert_validation_errors(name):
        return PrebuiltToolchain.model_validate_json(Path(name).read_bytes())
