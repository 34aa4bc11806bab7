"""Decides whether a step's recorded platform justifies a tolerance on this machine."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from samebits._pinned import __version__
from samebits._verify.core.checks import Check, Depth, Status, create_check, create_note, create_unchecked
from samebits._verify.core.codes.verification import PlatformCode
from samebits._verify.records.manifest import Manifest, StepRecord, ToolchainRecord

if TYPE_CHECKING:
    from samebits._pinned.toolchain.provider import Toolchain

WITHIN_TOLERANCE = "verified within a tolerance, as built on another platform"
"""The conclusion of a report in which a result differs from the published one within its tolerance."""
_LLAMA_PLATFORM = re.compile(
    r"(?P<system>\w+-\w+) (?P<libc>\S+) (?P<backend>\w+)(?: \(.*\))? (?P<pin>\S+) build-[0-9a-f]{12}"
)


def describe_toolchain(toolchain: Toolchain, locks: dict[str, str]) -> ToolchainRecord:
    """Return the manifest record of `toolchain`, with the digests of its `locks`."""
    # Importing the toolchain would add 11 ms to every `verify`.
    from samebits._pinned.toolchain.provider import ToolRequirements

    build = toolchain.get_build(ToolRequirements())
    return ToolchainRecord(
        llama_cpp=toolchain.llama_cpp,
        llama_cpp_tree=toolchain.pin.tree,
        compiler=build.compiler,
        flags=build.flags,
        backend=toolchain.backend,
        driver=toolchain.driver.description if toolchain.driver else None,
        locks=locks,
    )


def is_other_platform(recorded_platform: str | None, local_platform: str | None) -> bool:
    """Return False if the comparison must be exact, as it is for a missing or malformed platform."""
    if recorded_platform is None or local_platform is None or recorded_platform == local_platform:
        return False
    return bool(_LLAMA_PLATFORM.fullmatch(recorded_platform) or not _LLAMA_PLATFORM.fullmatch(local_platform))


def check_other_platform(
    subject: str,
    step: StepRecord,
    manifest: Manifest,
    local_platform: str,
    toolchain: Toolchain,
    has_identical_output: Callable[[], bool],
    depth: Depth,
) -> Check:
    """Return a note for a result that differs here, or `unchecked` if the manifest contradicts its platform.

    `has_identical_output` returns whether another output of the recorded platform was reproduced bit for bit.
    A contradiction is not a mismatch: `reproduce --from` also writes manifests that mix two platforms.
    """

    def iter_contradictions() -> Iterator[str]:
        for name, other_step in manifest.steps.items():
            # The platform of a cluster step is that of its workers.
            if step.kind != "cluster" and other_step.platform == local_platform:
                yield f"step {name} ran on this platform"
        recorded, local = (_LLAMA_PLATFORM.fullmatch(text or "") for text in (step.platform, local_platform))
        if not recorded or not local:
            return
        if manifest.toolchain is None:
            yield "the manifest has no `toolchain`"
        elif (recorded["pin"], recorded["backend"]) != (manifest.toolchain.llama_cpp, manifest.toolchain.backend):
            yield "its pin or backend differs from the manifest's `toolchain`"
        elif manifest.toolchain == describe_toolchain(toolchain, manifest.toolchain.locks):
            if manifest.samebits == __version__ and recorded["libc"] == local["libc"]:
                yield "the manifest's `toolchain`, samebits version and C library are this machine's"
            elif has_identical_output():
                yield "this machine has the manifest's `toolchain`, and reproduces its other outputs exactly"

    if reason := next(iter_contradictions(), None):
        message = f"the result differs on {local_platform}, and no tolerance applies because {reason}"
        return create_unchecked(PlatformCode.TOLERANCE, subject, "platform", step.platform, message, depth)
    message = f"the result differs on {local_platform}; the manifest records {step.platform}, so a tolerance applies"
    return create_note(PlatformCode.TOLERANCE, subject, "platform", message, depth)


def check_flipped_verdict(name: str, recorded: str, measured: str, depth: Depth) -> Check:
    """Report a gate whose verdict differs on this platform. A tolerance cannot confirm a PASS that now fails."""
    status: Status = "unchecked" if recorded == "PASS" else "note"
    claim = "verdict on this platform"
    return create_check(status, PlatformCode.VERDICT, f"gate {name}", claim, recorded, measured, depth)
