"""The API for step plug-ins.

An installed package adds a step kind by subclassing `Step` and naming the class in the entry-point group
`samebits.steps`:

    [project.entry-points."samebits.steps"]
    uppercase = "acme_steps:UppercaseStep"
"""

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import (
    OUTPUT_DIRECTORY,
    Drift,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
)
from samebits._verify.records.manifest import Tolerance

__all__ = [
    "OUTPUT_DIRECTORY",
    "Drift",
    "Facts",
    "OptionalReference",
    "Reference",
    "Step",
    "StepContext",
    "Tolerance",
    "ToolRequirements",
]
