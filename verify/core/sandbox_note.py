"""The report note that names the sandbox in which untrusted files were opened."""

from samebits._pinned.runtime.sandbox import Sandbox, select_sandbox
from samebits._verify.core.checks import Check, Depth, create_note
from samebits._verify.core.codes.verification import VerifyCode


def build_sandbox_note(depth: Depth, sandbox: Sandbox | None = None) -> Check:
    """Return a note naming the mechanism of `sandbox`. The default is the sandbox for llama.cpp outside steps."""
    return create_note(VerifyCode.SANDBOX, "sandbox", "mechanism", (sandbox or select_sandbox()).description, depth)
