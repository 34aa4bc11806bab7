"""Base classes of the steps that read or run a safetensors model. Recipe loading imports this module, so
torch imports are deferred.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, PositiveInt

from samebits._pinned.common.validation import build_choice_validator
from samebits._pinned.fetch.inputs import Input
from samebits._pinned.runtime.process import get_processor_name
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._reproduce.engine.step import Facts, Reference, Step, StepContext, require_kind
from samebits._reproduce.gguf.model_files import validate_model_files
from samebits._reproduce.training.config import ENVIRONMENTS
from samebits._verify.records.manifest import Tolerance

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic

_MODEL_ROLES = ("model", "teacher", "policy_teacher", "reference")


class ModelStep(Step):
    """A step that reads or writes a safetensors model directory."""

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(environments=ENVIRONMENTS)

    def validate_input_names(self, role: str, names: Collection[str]) -> None:
        if role in _MODEL_ROLES:
            validate_model_files(names)


class ComputeStep(ModelStep):
    """A step that runs a model. With native arithmetic it is a platform step."""

    arithmetic: Annotated[str, build_choice_validator(["exact", "native"])] = "exact"
    """`exact` gives the same bytes on every machine. `native` uses torch's own kernels, and makes this a
    platform step."""

    native_tolerance: ClassVar[Mapping[str, Tolerance]] = {}

    @property
    def tolerance(self) -> Mapping[str, Tolerance] | None:
        return None if self.arithmetic == "exact" else self.native_tolerance

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(environments=ENVIRONMENTS, backend=True)

    def get_platform(self, toolchain: Toolchain, threads: int) -> str:
        device = toolchain.driver.description if toolchain.driver else f"{threads} threads"
        return f"torch on {get_processor_name()}, {toolchain.backend} ({device})"

    def run(self, context: StepContext) -> Facts:
        from samebits._reproduce.training.arithmetic import use_arithmetic

        with use_arithmetic(exact=self.exact, backend=context.tools.backend, threads=context.threads) as arithmetic:
            return {"arithmetic": arithmetic.name, **self.compute_outputs(context, arithmetic)}

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        """Write the outputs under `arithmetic`, and return the step's facts."""
        raise NotImplementedError


class ExactInferenceStep(ComputeStep):
    """A step that must use exact arithmetic: one bit can change a sampled token or a selection, and no
    tolerance covers that.
    """

    arithmetic: Annotated[str, build_choice_validator(["exact"])] = "exact"
    """Only `exact` is supported."""


class CorpusInferenceStep(ComputeStep):
    """A step that runs a model over the first training sequences of a corpus."""

    model: Reference
    """The safetensors model to run."""
    corpus: Reference
    """The `corpus` step to read."""
    num_sequences: PositiveInt = Field(serialization_alias="windows")
    """The number of sequences to read from the start of the train split."""

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        require_train_sequences(self.num_sequences, self.corpus, steps)


def require_train_sequences(count: int, corpus: str, steps: Mapping[str, Step]) -> None:
    """Raise ValueError if the step `corpus` declares fewer than `count` training sequences."""
    if corpus in steps:
        limit = require_kind("corpus", "corpus", corpus, steps).train_sequences
        if limit is not None and limit < count:
            raise ValueError(f"{count:,} training sequences are needed, but {corpus} has train_sequences = {limit}")
