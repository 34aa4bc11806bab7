"""The steps of a tool-use evaluation: `transcripts` and `arms`."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from samebits._pinned.common.errors import Mismatch
from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.fetch.inputs import Input
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import (
    OUTPUT_DIRECTORY,
    Drift,
    Facts,
    Reference,
    Step,
    StepContext,
    find_upstream_steps,
    require_kind,
)
from samebits._verify.core.limits import LIMITS
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tool_use.generation import run_arm
from samebits._verify.evaluation.tool_use.metrics import MAX_TOLERANCE, compute_count_drift, grade_arm
from samebits._verify.evaluation.tool_use.transcripts import ARMS, Arm, ToolUseConfig, Transcripts
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.gates.evidence import EVIDENCE_NAME
from samebits._verify.gates.kinds.arms import MAX_TOLERANCE as MAX_ARMS_TOLERANCE
from samebits._verify.gates.kinds.arms import ArmsEvidence, compute_arm_drift
from samebits._verify.inference.chat_formats import FormatName
from samebits._verify.inference.llama_cpp import TOOL_REQUIREMENTS
from samebits._verify.records.manifest import Tolerance, get_reference_origin
from samebits._verify.storage.local import read_limited_bytes, read_local_file

_OUTPUT_NAME = "transcripts.json"


class TranscriptsStep(Step):
    """Record a GGUF's greedy replies to held-out prompts and tasks, as one arm of an `arms` step."""

    model: Reference
    """The GGUF to run."""
    environment: Environment
    """The tool environment that generates the tasks."""
    format: FormatName = "muse"
    """The chat format."""
    num_prompts: int = Field(200, ge=1, le=10_000, serialization_alias="prompts")
    """The number of held-out prompts that get one reply each."""
    num_tasks: int = Field(60, ge=1, le=10_000, serialization_alias="tasks")
    """The number of held-out tasks that are run to completion, with tool calls."""
    max_tokens: int = Field(512, ge=1, le=32_768, serialization_alias="cap")
    """The maximum number of tokens per reply."""
    max_tool_calls: int = Field(6, ge=1, le=100, serialization_alias="calls")
    """The maximum number of tool calls per task."""

    tolerance: ClassVar[Mapping[str, Tolerance]] = MAX_TOLERANCE

    @property
    def trial(self) -> ToolUseConfig:
        return ToolUseConfig.model_validate(self.get_parameters())

    def get_requirements(self) -> ToolRequirements:
        return TOOL_REQUIREMENTS

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        for name in sorted(find_upstream_steps(get_reference_origin(self.model), steps)):
            training_environment = getattr(steps[name], "environment", None)
            # The seed determines which questions are held out.
            if isinstance(training_environment, Environment) and training_environment.seed != self.environment.seed:
                raise ValueError(
                    f"the tasks are not held out: the upstream step {name} has the environment "
                    f"seed {training_environment.seed}, but this step has {self.environment.seed}"
                )
            examples_origin = get_reference_origin(steps[name].get_references().get("examples", ""))
            if examples_origin and (examples_origin not in steps or steps[examples_origin].kind != "examples"):
                raise ValueError(
                    f"the tasks may not be held out: step {name} reads {examples_origin}, which is not checked "
                    "for them; pass it as `own` to an `examples` step"
                )

    def run(self, context: StepContext) -> Facts:
        arm = run_arm(context.get_input_path("model"), self.trial, context.tools, context.threads)
        (OUTPUT_DIRECTORY / _OUTPUT_NAME).write_bytes(arm.to_bytes())
        return {}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        published_arm, rebuilt_arm = _read_arm(published[_OUTPUT_NAME]), _read_arm(rebuilt[_OUTPUT_NAME])
        _require_same_trial(published_arm, rebuilt_arm)
        with convert_validation_errors(_OUTPUT_NAME):
            return compute_count_drift(grade_arm(published_arm), grade_arm(rebuilt_arm))


def _read_arm(path: Path) -> Arm:
    with convert_validation_errors(_OUTPUT_NAME):
        return Arm.model_validate(parse_json(read_limited_bytes(path, LIMITS.evidence_bytes)))


def _require_same_trial(published: Arm, rebuilt: Arm) -> None:
    """Raise a mismatch if the two arms differ in their model or their trial parameters."""
    if (published.trial, published.model_sha256) != (rebuilt.trial, rebuilt.model_sha256):
        raise Mismatch("the published transcripts have a different model, prompts or limits than the recipe")


class ArmsStep(Step):
    """Combine the transcripts of the treated, control and reference arms into one evidence file."""

    treated: Reference
    """The `transcripts` step of the model under test."""
    control: Reference
    """The `transcripts` step of the model before post-training."""
    reference: Reference
    """The `transcripts` step of the parent model."""

    tolerance: ClassVar[Mapping[str, Tolerance]] = MAX_ARMS_TOLERANCE
    uses_all_cores = False

    def get_requirements(self) -> ToolRequirements:
        """Return the requirements of `transcripts`, so that both steps have the same platform."""
        return TOOL_REQUIREMENTS

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        arms = {arm: require_kind("transcripts", arm, name, steps) for arm, name in self.get_references().items()}
        for step in arms.values():
            arms["treated"].trial.require_comparable(step.trial)

    def run(self, context: StepContext) -> Facts:
        arms = Transcripts.model_validate({arm: _read_arm(context.get_input_path(arm)) for arm in ARMS})
        (OUTPUT_DIRECTORY / EVIDENCE_NAME).write_bytes(arms.to_bytes())
        return read_local_file(ArmsEvidence, OUTPUT_DIRECTORY / EVIDENCE_NAME).get_facts()

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        published_evidence, rebuilt_evidence = (
            read_local_file(ArmsEvidence, files[EVIDENCE_NAME]) for files in (published, rebuilt)
        )
        drift: Drift = {}
        for arm in ARMS:
            _require_same_trial(published_evidence.arms.get_arms()[arm], rebuilt_evidence.arms.get_arms()[arm])
            drift |= compute_arm_drift(arm, published_evidence.counts[arm], rebuilt_evidence.counts[arm])
        return drift
