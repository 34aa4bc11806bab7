"""The interface of each kind of gate evidence, and the contexts in which evidence is checked and remeasured."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from samebits._pinned.common.errors import Unavailable
from samebits._verify.core.checks import Check, CheckCode, Depth, Status, check_equal, create_check
from samebits._verify.formats.split import GgufModel, open_model_in_directory
from samebits._verify.gates.platform_tolerance import check_other_platform, is_other_platform
from samebits._verify.records.manifest import Manifest, StepRecord, Tolerance
from samebits._verify.storage.base import ByteSource
from samebits._verify.storage.locations import get_local_path

if TYPE_CHECKING:
    from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
    from samebits._verify.files.input_resolver import InputResolver

EVIDENCE_NAME = "evidence.json"
"""The name of the step output that a gate reads."""
InputFinder = Callable[[str, str], bytes | None]
"""Returns the contents of the step input with this name and sha256, or None if it is unavailable."""


class Measurement(NamedTuple):
    """The values that evidence gives one gate."""

    metrics: dict[str, float]
    samples: dict[str, int]
    """The sample size of each rate that is not computed over `positions`."""


class GateContext:
    """The gate `name` of `manifest`, and a factory for its checks at `depth`."""

    def __init__(self, name: str, manifest: Manifest, depth: Depth = "verify") -> None:
        self.name, self.manifest, self.depth = name, manifest, depth
        self.record, self.subject = manifest.gates[name], f"gate {name}"

    @property
    def step(self) -> StepRecord:
        """The step that produced the evidence. An imported manifest has none."""
        return self.manifest.steps[self.record.step]

    def get_input(self, role: str) -> str:
        """Return the reference that the gate's step reads as `role`, or an empty string."""
        return self.step.inputs.get(role, "")

    def get_input_step(self, role: str) -> StepRecord | None:
        """Return the step whose outputs the gate's step reads as `role`, if there is one."""
        return self.manifest.steps.get(self.get_input(role))

    def get_upstream_model(self, role: str) -> str:
        """Return the `model` reference of the step that the gate's step reads as `role`, or an empty string."""
        return _get_upstream_model(self.get_input(role), self.manifest.steps)

    def get_input_files(self, role: str) -> Mapping[str, str]:
        """Return the sha256, by name, of each file that the gate's step reads as `role`."""
        return self.manifest.get_referenced_files(self.get_input(role))

    def build_check(
        self, code: CheckCode, claim: str, status: Status, expected: object, actual: object, target: str | None = None
    ) -> Check:
        """Return a check of this gate."""
        return create_check(status, code, self.subject, claim, expected, actual, self.depth, target=target)

    def check_equal(
        self, code: CheckCode, claim: str, expected: object, actual: object, target: str | None = None
    ) -> Check:
        """Return a check of this gate that is `ok` if `expected` equals `actual`."""
        return check_equal(code, self.subject, claim, expected, actual, self.depth, target=target)

    def check_drift(
        self, max_tolerance: Mapping[str, Tolerance], drift: Mapping[str, tuple[float, float]]
    ) -> Iterator[Check]:
        """Check each (published, measured) pair in `drift` against `max_tolerance`, as narrowed by the step."""
        for metric, values in drift.items():
            tolerance = max_tolerance[metric].narrow_to(self.step.tolerance.get(metric))
            yield tolerance.check_metric(self.subject, metric, *values, self.depth)


@dataclass
class GateMeasurer:
    """The files, tools and intermediate results with which `--deep` measures the gates of one manifest."""

    resolver: InputResolver
    toolchain: Toolchain
    threads: int
    scratch_directory: Path
    cache: dict[object, Any] = field(default_factory=dict)
    """Intermediate results that gates share."""
    inexact_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """By gate, the measured metrics that were compared within a tolerance."""

    def get_published_path(self, name: str) -> Path:
        """Return the path of the published GGUF `name`, or of its first shard."""
        return _get_first_shard_path(open_model_in_directory(self.resolver.directory, name))

    def get_model_path(self, reference: str) -> Path:
        """Return the path of the GGUF of the step or input `reference`, or of its first shard."""
        try:
            return _get_first_shard_path(self.resolver.open_model(reference))
        except Unavailable:
            raise Unavailable(f"the GGUF of {reference} is not available") from None

    def select_checks(
        self,
        gate: GateContext,
        requirements: ToolRequirements,
        metrics: dict[str, float],
        exact_checks: list[Check],
        tolerance_checks: Iterable[Check],
        has_identical_output: Callable[[], bool] = lambda: False,
    ) -> Iterator[Check]:
        """Yield `exact_checks`, or `tolerance_checks` if those fail and the gate's step ran on another platform."""
        platform = self.toolchain.describe_platform(requirements)
        if all(check.status == "ok" for check in exact_checks) or not is_other_platform(gate.step.platform, platform):
            yield from exact_checks
            return
        self.inexact_metrics[gate.name] = metrics
        yield check_other_platform(
            gate.subject, gate.step, gate.manifest, platform, self.toolchain, has_identical_output, "deep"
        )
        yield from tolerance_checks


def _get_first_shard_path(model: GgufModel) -> Path:
    with model:
        paths = [get_local_path(shard.source.name) for shard in model.shards]
    return paths[0].absolute()


class GateEvidence(ABC):
    """A parsed evidence file. `kinds` has a subclass for each kind of step that produces one."""

    metrics: ClassVar[tuple[str, ...]]
    """The metric names that a rule may use."""
    rates: ClassVar[tuple[str, ...]] = ()
    """The subset of `metrics` whose values are between 0 and 1."""
    measures: ClassVar[tuple[str, ...]] = ()
    """The choices for a gate's `measure`, if the evidence serves several gates."""
    is_preregistered: ClassVar[bool] = False
    """Whether the rules of its gates are registered in the ledgers of the upstream training steps."""
    model_roles: ClassVar[tuple[str, str]] = ("model", "reference")
    """The step's input roles for the measured file and for its reference."""
    indirect_roles: ClassVar[tuple[str, ...]] = ()
    """The `model_roles` that refer to a step that ran the model, instead of to the model itself."""
    model_sha256: str | None = None
    """The sha256 of the measured file, if the model is one file."""
    reference_sha256: str | None = None
    """The sha256 of the file that it was compared with, if any."""

    @abstractmethod
    def __init__(self, source: ByteSource) -> None:
        """Parse `source`. Raises SamebitsError if it is not evidence of this kind."""

    @abstractmethod
    def compute_measurement(self, measure: str | None) -> Measurement:
        """Return the metrics for a gate with `measure`, which is one of `measures` or None."""

    def get_model_references(self, step: StepRecord, steps: Mapping[str, StepRecord]) -> Iterator[str]:
        """Yield the references to the steps or inputs that produced the measured file and its reference."""
        for role in self.model_roles:
            reference = step.inputs.get(role, "")
            yield _get_upstream_model(reference, steps) if role in self.indirect_roles else reference

    @abstractmethod
    def check_step(self, gate: GateContext, find_input: InputFinder | None) -> Iterator[Check]:
        """Check the evidence against the gate's step, and against its inputs if `find_input` is given."""

    @abstractmethod
    def remeasure(self, gate: GateContext, measurer: GateMeasurer) -> Iterator[Check]:
        """Measure `gate` again, for `--deep`. Raises SamebitsError if that is not possible here.

        Implementations import their runners lazily, which saves a plain `verify` 30 to 80 ms.
        """


def _get_upstream_model(step_name: str, steps: Mapping[str, StepRecord]) -> str:
    return steps[step_name].inputs.get("model", "") if step_name in steps else ""
