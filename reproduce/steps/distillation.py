"""The `targets` and `distil` steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, PositiveInt

from samebits._pinned.common.errors import Mismatch
from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    Drift,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
    require_kind,
)
from samebits._reproduce.steps._model_base import CorpusInferenceStep
from samebits._reproduce.steps._training_base import CorpusTrainingStep
from samebits._reproduce.training.config import CorpusDataConfig, FrozenParts
from samebits._verify.records.manifest import Tolerance

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic


class TargetsStep(CorpusInferenceStep):
    """Precompute a teacher's top-k tokens and tail probability for the first training sequences and the whole
    dev split.
    """

    model: Reference
    """The safetensors teacher model."""
    top_k: PositiveInt = Field(64, serialization_alias="top")
    """The number of tokens stored per position, at 8 bytes each."""

    native_tolerance: ClassVar[Mapping[str, Tolerance]] = {"misplaced probability": Tolerance(absolute=0.05)}

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.distillation_targets import store_targets

        position_count = store_targets(INPUT_DIRECTORY, arithmetic, self.num_sequences, self.top_k, OUTPUT_DIRECTORY)
        return {"positions": self.num_sequences * position_count}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        """Return the largest mean total variation distance of any sequence, over the top-k tokens and the
        tail.
        """
        import numpy as np

        max_distance = 0.0
        for name, path in rebuilt.items():
            with convert_validation_errors(name):
                published_targets, rebuilt_targets = (np.load(file, mmap_mode="r") for file in (published[name], path))
            if (published_targets.shape, published_targets.dtype) != (rebuilt_targets.shape, rebuilt_targets.dtype):
                raise Mismatch(f"the shape or dtype of the published {name} differs from the recipe's")
            for published_row, rebuilt_row in zip(published_targets, rebuilt_targets, strict=True):
                matches = published_row["ids"][:, :, None] == rebuilt_row["ids"][:, None, :]
                aligned = (published_row["probabilities"][:, :, None] * matches).sum(1)
                unmatched = abs(published_row["probabilities"] * ~matches.any(2)).sum(1)
                unmatched += abs(published_row["tail"] - rebuilt_row["tail"])
                distance = (abs(aligned - rebuilt_row["probabilities"]).sum(1) + unmatched).mean() / 2
                max_distance = max(max_distance, float(np.nan_to_num(distance, nan=1.0)))
        return {"misplaced probability": (0.0, max_distance)}


class DistilStep(CorpusTrainingStep):
    """Distill a frozen teacher into a student, with a KL loss over the teacher's top-k tokens and one tail
    bucket.
    """

    teacher: Reference
    """The safetensors teacher model."""
    targets: OptionalReference = None
    """A `targets` step with the teacher's precomputed targets. Without it the teacher runs during training,
    with a bit-identical result."""
    top_k: PositiveInt = Field(64, serialization_alias="top")
    """The number of teacher tokens per position."""
    frozen: FrozenParts = Field(default_factory=lambda: ["embedding", "head"])
    """The modules that are not trained: `embedding`, `head`. If the two are tied, either freezes both."""

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        super().validate_in_graph(steps, inputs)
        if self.targets is None:
            return
        targets_step = require_kind("targets", "targets", self.targets, steps)
        if (targets_step.model, targets_step.corpus, targets_step.top_k) != (self.teacher, self.corpus, self.top_k):
            raise ValueError(f"{self.targets} has a different `teacher`, `corpus` or `top_k` than this step")
        if (stored := targets_step.num_sequences) < (required := self.sequence_count):
            raise ValueError(f"{required:,} sequences are needed, but {self.targets} has num_sequences = {stored}")

    @property
    def data_config(self) -> CorpusDataConfig:
        return super().data_config._replace(top_k=self.top_k, has_stored_targets=bool(self.targets))

    def prepare_for_replay(self, steps: Mapping[str, Step]) -> Self:
        exact = self.exact and self.targets and steps[self.targets].exact
        return self.model_copy(update={"targets": None}) if exact else self
