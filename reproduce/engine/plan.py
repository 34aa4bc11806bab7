"""The input and the output of a build: which steps to run or reuse, and what each one produced."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from samebits._reproduce.engine.live import LiveStep
from samebits._reproduce.engine.step import Step, find_required_steps
from samebits._reproduce.engine.store import StepResult
from samebits._verify.gates.platform_tolerance import is_other_platform
from samebits._verify.records.manifest import StepRecord


@dataclass(frozen=True)
class BuildPlan:
    """The steps of a build, and how it uses the results of an earlier one: a release, or a first build."""

    steps: Mapping[str, Step]
    references: Mapping[str, StepResult] = field(default_factory=dict)
    """The earlier results of steps whose definition is unchanged. A step that runs follows its ledger."""
    reused: Collection[str] = ()
    """Steps that do not run: later steps read the outputs of the reference."""
    skipped: Collection[str] = ()
    """Steps that do not run, and that no running step reads."""
    fallbacks: Collection[str] = ()
    """Steps whose reference replaces a result that differs because of the platform."""
    fresh_reason: str | None = None
    """If set, cached results are ignored."""
    fetch_outputs: Callable[[str, Collection[str] | None], object] = lambda name, outputs: None
    """Copies the named outputs of a reference (None: all) into the store, if they are not there."""

    @classmethod
    def select(cls, steps: Mapping[str, Step], targets: Iterable[str], reusable: Collection[str]) -> BuildPlan:
        """Plan the steps that `targets` need, reusing those in `reusable`. The other steps are skipped."""
        required = find_required_steps(targets, steps, reusable.__contains__)
        reused = [name for name in required if name in reusable]
        return cls(steps, reused=reused, skipped=[name for name in steps if name not in required])

    @property
    def running(self) -> list[str]:
        """The steps that are neither reused nor skipped."""
        return [name for name in self.steps if name not in self.reused and name not in self.skipped]

    def build_graph(self) -> dict[str, list[str]]:
        """Return the steps that each step reads."""
        return {name: sorted(step.get_dependencies() & self.steps.keys()) for name, step in self.steps.items()}

    def is_divergent(self, name: str, result: StepResult) -> bool:
        """Return whether `result` differs from the reference of step `name`, which ran on another platform."""
        reference = self.references.get(name)
        if not reference or reference.outputs == result.outputs:
            return False
        return ran_on_other_platform(self.steps[name], reference, result)


@dataclass(frozen=True)
class BuildResult:
    """The outcome of executing a `BuildPlan`."""

    steps: dict[str, StepResult]
    """The result of each step as later steps read it, in the plan's order."""
    divergent: dict[str, StepResult]
    """The local result of each step for which `BuildPlan.is_divergent` is true."""
    cached: list[str]
    """The steps that did not run because the store had their result."""


def ran_on_other_platform(step: Step, recorded: StepResult | StepRecord, local: StepResult | StepRecord) -> bool:
    """Return whether `recorded` states another platform than `local`, and its key does not refute that."""
    # The key covers the platform, except that of a live step's workers.
    has_same_key = recorded.key == local.key and not isinstance(step, LiveStep)
    return is_other_platform(recorded.platform, local.platform) and not has_same_key
