"""A step bound to its inputs and toolchain, its two keys, and what has changed since it last ran."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_json_sha256
from samebits._reproduce.engine.live import LiveStep
from samebits._reproduce.engine.step import Step


@dataclass(frozen=True)
class Job:
    """Everything but code that determines the result of `step`."""

    name: str
    step: Step
    inputs: dict[str, dict[str, str]]
    """For each role, the digests of its files by name."""
    toolchain: dict[str, str]
    platform: str | None
    ledger_sha256: str | None
    """The ledger that a live step replays."""

    @property
    def is_live(self) -> bool:
        """Whether the result depends on wall-clock time."""
        return isinstance(self.step, LiveStep) and not self.ledger_sha256

    @cached_property
    def published_key(self) -> str:
        """The manifest's `key`. It covers no source code, so editing samebits changes no manifest."""
        definition = {"kind": self.step.kind, "version": self.step.version, "parameters": self.step.get_parameters()}
        environment = {"inputs": self.inputs, "toolchain": self.toolchain, "platform": self.platform}
        return compute_json_sha256(definition | environment)

    @cached_property
    def cache_key(self) -> str:
        """The key of the store entry, which is valid only while its recorded dependencies are unchanged."""
        return compute_json_sha256([self.published_key, self.description])

    @cached_property
    def description(self) -> dict[str, Any]:
        """The components of `cache_key`, under the labels that explain a rerun."""
        step_class = type(self.step)
        return {
            "the step's code": [step_class.__module__, step_class.__name__, step_class.version],
            "the plug-in": step_class.plugin and step_class.plugin.model_dump(),
            "the Python version": list(sys.version_info[:3]),
            "the platform": self.platform,
            **{f"the toolchain's {name}": digest for name, digest in self.toolchain.items()},
            **{f"parameter {name}": value for name, value in self.step.get_parameters().items()},
            **{f"input {role}": files for role, files in self.inputs.items()},
            "the ledger that it follows": self.ledger_sha256,
        }


@dataclass(frozen=True)
class JobHistory:
    """The last description of each step of one recipe. It explains cache misses, and never causes one."""

    directory: Path

    def save(self, job: Job) -> None:
        """Record the description of `job`, unless the cache is read-only."""
        if self._load(job) != job.description:
            with suppress(OSError):
                write_atomically(self.directory / f"{job.name}.json", json.dumps(job.description).encode())

    def explain_miss(self, job: Job) -> str:
        """Return why the store has no entry for `job`."""
        if (previous := self._load(job)) is None:
            return "it has not been built yet"
        changes = [
            f"{label} changed" + f" from {json.dumps(old)} to {json.dumps(new)}" * label.startswith("parameter")
            for label in previous | job.description
            if (old := previous.get(label)) != (new := job.description.get(label))
        ]
        return "; ".join(changes) or "its stored result is gone"

    def _load(self, job: Job) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.directory / f"{job.name}.json").read_bytes()))
        return None
