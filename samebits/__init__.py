"""Reproducible model releases: rebuild a release bit for bit, and verify its files. See docs/reference/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from samebits._pinned import __version__
from samebits._pinned.common.errors import Mismatch, SamebitsError, Unavailable

# These are imported on first use, which saves 7 ms in `--help` and in each step process.
_MODULES_BY_NAME = {
    "render": "_verify.reports.rendering",
    "reproduce": "_api.reproduction",
    **dict.fromkeys(("audit", "derives", "diff", "verify"), "_api.verification"),
    **dict.fromkeys(("Check", "GateResult", "Report"), "_verify.core.checks"),
}

if TYPE_CHECKING:
    from samebits._api.reproduction import reproduce
    from samebits._api.verification import audit, derives, diff, verify
    from samebits._verify.core.checks import Check, GateResult, Report
    from samebits._verify.reports.rendering import render
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'samebits' has no attribute {name!r}")
        return getattr(import_module(f"samebits.{_MODULES_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Check",
    "GateResult",
    "Mismatch",
    "Report",
    "SamebitsError",
    "Unavailable",
    "__version__",
    "audit",
    "derives",
    "diff",
    "render",
    "reproduce",
    "verify",
]
