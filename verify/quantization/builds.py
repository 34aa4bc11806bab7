"""The quantizer builds that may have produced a file. Each is compiled on first use."""

import threading
from pathlib import Path

from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._verify.quantization.extra_builds import build_extra_quantizers
from samebits._verify.quantization.quantizer import Quantizer

_FMA_BUILDS = {
    "quantiser-fast": "with FMA contraction (clang -ffp-contract=fast)",
    "quantiser-on": "with FMA contraction (clang's default, -ffp-contract=on)",
}


class QuantizerBuilds:
    """The pinned build, clang's two FMA builds, and extra builds that emulate other compilers."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self.pinned = Quantizer("without FMA contraction", self._provide_library("quantiser-off"))
        self._clang: list[Quantizer] = []
        self._extra: list[Quantizer] | None = None
        self._lock = threading.Lock()

    def load_clang_builds(self) -> list[Quantizer]:
        """Return the pinned build and clang's FMA builds, compiling them if necessary."""
        with self._lock:
            self._clang = self._clang or [
                Quantizer(description, self._provide_library(name)) for name, description in _FMA_BUILDS.items()
            ]
        return [self.pinned, *self._clang]

    def load_candidates(self) -> list[Quantizer]:
        """Return the clang builds, and the extra builds if they were added."""
        return [*self.load_clang_builds(), *(self._extra or [])]

    def get_loaded(self) -> list[Quantizer]:
        """Return the builds that are already loaded."""
        return [self.pinned, *self._clang, *(self._extra or [])]

    def add_extra_builds(self) -> bool:
        """Compile the extra builds, and return whether any was added."""
        if self._extra is not None:
            return False
        self._extra = build_extra_quantizers(self._toolchain, self._provide_library("quantiser-off"))
        return bool(self._extra)

    def _provide_library(self, name: str) -> Path:
        return self._toolchain.provide(ToolRequirements(programs=(name,))).programs[name]
