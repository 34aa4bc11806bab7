"""The post-training steps: `finetune`, `policy`, `rollouts` and `segment`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.preregistered import PreregisteredStep
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
    require_kind,
)
from samebits._reproduce.steps._model_base import ComputeStep, ExactInferenceStep, require_train_sequences
from samebits._reproduce.steps._training_base import TrainingStep, require_checkpoint
from samebits._reproduce.steps.distillation import DistilStep
from samebits._reproduce.training.config import CorpusDataConfig
from samebits._reproduce.training.post_training.config import SamplingConfig, Weight
from samebits._reproduce.training.post_training.rollout_processing import RolloutConfig, RolloutProcessingConfig
from samebits._verify.inference.chat_formats import FormatName, get_chat_format

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic
    from samebits._reproduce.training.network import Network
    from samebits._reproduce.training.run import BatchSource


class FinetuneStep(TrainingStep, SamplingConfig):
    """Run supervised fine-tuning (SFT) on conversations, with loss on the assistant's tokens."""

    examples: Reference
    """The conversations to train on, usually an `examples` step."""
    corpus: OptionalReference = None
    """A `corpus` step whose sequences are added to each batch, with loss on every token."""
    corpus_batch_size: NonNegativeInt = Field(0, serialization_alias="windows_per_step")
    """The number of sequences of `corpus` per batch."""

    @model_validator(mode="after")
    def _validate_corpus_keys(self) -> Self:
        if bool(self.corpus) != bool(self.corpus_batch_size):
            raise ValueError("set both `corpus` and `corpus_batch_size`, or neither")
        return self

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        super().validate_in_graph(steps, inputs)
        if self.corpus:
            require_train_sequences(self.max_steps * self.corpus_batch_size, self.corpus, steps)

    def create_batch_source(self, context: StepContext, network: Network) -> BatchSource:
        from samebits._reproduce.training.distillation_targets import create_corpus_batch_source
        from samebits._reproduce.training.post_training.batch_sources import SftBatchSource

        data_config = CorpusDataConfig(self.max_steps * self.corpus_batch_size, self.corpus_batch_size, self.seed)
        general = create_corpus_batch_source(data_config, INPUT_DIRECTORY, network) if self.corpus else None
        return SftBatchSource(self, self.seed, context.get_input_path("examples"), INPUT_DIRECTORY / "model", general)


class PolicyStep(ExactInferenceStep):
    """Compute distillation targets for each reply in a set of examples.

    The targets are the teacher's top-k tokens, mixed with the policy teacher's probabilities where a turn
    selects a recipient, a tool or an argument key.
    """

    examples: Reference
    """The conversations, usually an `examples` step."""
    teacher: Reference
    """The parent model, which has the student's tokenizer."""
    policy_teacher: Reference
    """The model that gives the probability of each recipient, tool and argument key. Its tokenizer may
    differ."""
    format: FormatName = "muse"
    """The chat format."""
    top_k: PositiveInt = Field(64, serialization_alias="top")
    """The number of target tokens per position."""
    max_tokens: PositiveInt = Field(1536, serialization_alias="most_tokens")
    """Skip, and count, each reply that ends after this many tokens of its conversation."""

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.post_training import policy_targets

        parent, teacher = (
            policy_targets.Teacher(INPUT_DIRECTORY / role, get_chat_format(self.format), arithmetic)
            for role in ("teacher", "policy_teacher")
        )
        path = context.get_input_path("examples")
        return policy_targets.write_policy_examples(
            path, parent, teacher, self.top_k, self.max_tokens, OUTPUT_DIRECTORY
        )


# The last two bases are inherited anyway. Listing them sets the stored order of the manifest's parameters.
class RolloutsStep(RolloutConfig, ExactInferenceStep, ComputeStep, RolloutProcessingConfig):
    """Generate on-policy examples: sample replies from a checkpoint, truncate them at errors, and add the
    teacher's top-k targets.
    """

    model: Reference
    """The student model."""
    checkpoint: OptionalReference = None
    """A checkpoint whose weights replace those of `model`."""
    teacher: Reference
    """The model that provides the targets. It must have the student's tokenizer."""

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        require_checkpoint(self.checkpoint, steps)

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.post_training.rollouts import write_rollout_examples

        checkpoint = context.get_input_path("checkpoint") if self.checkpoint else None
        return write_rollout_examples(self, INPUT_DIRECTORY, checkpoint, arithmetic, OUTPUT_DIRECTORY)


class SegmentStep(DistilStep, SamplingConfig, PreregisteredStep):
    """Run one segment of post-training, which interleaves steps on policy examples with steps of general
    distillation.
    """

    policy: Reference
    """The `policy` step that provides the examples."""
    rollouts: OptionalReference = None
    """A `rollouts` step. In total, its examples are sampled as often as those of `policy`."""
    general_steps_per_policy_step: NonNegativeInt = Field(1, serialization_alias="general_per_policy")
    """The number of distillation steps on `corpus` after each policy step. A segment starts with a policy
    step."""
    terminator_weight: Weight = 1
    """The loss weight at positions where the next token is a turn terminator."""
    early_stopping: bool = Field(False, serialization_alias="early_stop")
    """Stop when the dev loss has increased at three consecutive evaluations. It requires `eval_interval`."""
    note: str | None = None
    """Free text that is recorded in the manifest and has no effect on training."""

    @model_validator(mode="after")
    def _validate_early_stopping(self) -> Self:
        if self.early_stopping and not self.eval_interval:
            raise ValueError("`eval_interval` is required when `early_stopping` is set")
        return self

    def is_policy_step(self, step: int) -> bool:
        return (step - self.first_step) % (self.general_steps_per_policy_step + 1) == 0

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        super().validate_in_graph(steps, inputs)
        for kind, name in (("policy", self.policy), ("rollouts", self.rollouts)):
            if name:
                require_kind(kind, kind, name, steps)

    def create_batch_source(self, context: StepContext, network: Network) -> BatchSource:
        from samebits._reproduce.training.post_training.batch_sources import SegmentBatchSource, SegmentConfig

        general = super().create_batch_source(context, network)
        if self.early_stopping and general.get_dev_batch() is None:
            raise SamebitsError(f"`early_stopping` requires a dev split, but {self.corpus} has dev_sequences = 0")
        config = SegmentConfig(
            self, self.seed, self.is_policy_step, self.terminator_weight, self.early_stopping, self.rules
        )
        directories = [INPUT_DIRECTORY / role for role in ("policy", "rollouts") if role in context.inputs]
        return SegmentBatchSource(config, directories, INPUT_DIRECTORY / "model", general)
