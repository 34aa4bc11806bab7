"""The `export` step."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, PositiveInt

from samebits._pinned.common.validation import build_choice_validator
from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    Facts,
    OptionalReference,
    Step,
    StepContext,
)
from samebits._reproduce.steps._model_base import ModelStep
from samebits._reproduce.steps._text_only_base import TextOnlyStep
from samebits._reproduce.steps._training_base import TrainingStep, require_checkpoint
from samebits._reproduce.training.config import SHARD_BYTES
from samebits._verify.records.manifest import get_reference_origin


class ExportStep(ModelStep, TextOnlyStep):
    """Write a model with a checkpoint's weights, as sharded safetensors that transformers can load."""

    checkpoint: OptionalReference = None
    """A checkpoint whose weights replace those of `model`."""
    type: Annotated[str, build_choice_validator(["BF16", "F16", "F32"])] = "BF16"
    """The dtype of the weights: `BF16`, `F16` or `F32`."""
    max_shard_bytes: PositiveInt = Field(SHARD_BYTES, serialization_alias="shard_bytes")
    """The maximum size of a shard. A larger tensor gets a shard of its own."""

    uses_all_cores = False

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        require_checkpoint(self.checkpoint, steps)
        producer = steps.get(get_reference_origin(self.checkpoint or ""))
        if isinstance(producer, TrainingStep) and producer.model != self.model:
            raise ValueError(f"{self.checkpoint} was trained from {producer.model!r}, so `model` must name that model")

    def run(self, context: StepContext) -> Facts:
        from samebits._reproduce.training.export import export_model

        checkpoint = context.get_input_path("checkpoint") if self.checkpoint else None
        export_model(INPUT_DIRECTORY / "model", checkpoint, self.type, self.max_shard_bytes, OUTPUT_DIRECTORY)
        return self.get_tower_facts(context)
