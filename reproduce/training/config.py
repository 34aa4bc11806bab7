"""Training configs. Recipe loading imports this module, so it must not import torch."""

from typing import Annotated, NamedTuple, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from samebits._pinned.common.validation import StrictModel, build_choice_validator
from samebits._verify.records.step_ledger import is_checkpoint_step

ENVIRONMENTS = ("converter", "exact")
"""The pinned Python environments that provide torch, transformers and the exact kernels."""
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "muse_glimmer": "MuseGlimmerForConditionalGeneration",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
SHARD_BYTES = 5_000_000_000
FrozenParts = list[Annotated[str, build_choice_validator(["embedding", "head"])]]


def _validate_beta(beta: float) -> float:
    if beta > 0.99:
        raise ValueError(f"beta = {beta} exceeds 0.99; a bfloat16 moment would round to its previous value, not decay")
    return beta


_Beta = Annotated[NonNegativeFloat, AfterValidator(_validate_beta)]


class OptimizerConfig(StrictModel):
    """AdamW, its learning rate schedule, and the memory options of training."""

    learning_rate: PositiveFloat = Field(serialization_alias="rate")
    """The peak learning rate."""
    warmup_steps: NonNegativeInt = Field(0, serialization_alias="warmup")
    """The number of steps of linear warmup from 0 to `learning_rate`."""
    min_lr_ratio: float = Field(0.1, ge=0, le=1, serialization_alias="final_share")
    """The learning rate at the end of the decay, as a fraction of `learning_rate`."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    """AdamW's decay rates for the first and second moments. The maximum is 0.99, because the moments are
    bfloat16."""
    epsilon: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's decoupled weight decay. It applies to matrices only."""
    max_grad_norm: PositiveFloat = Field(1, serialization_alias="clip")
    """The gradient clipping threshold. Each block is clipped separately; the final norm, embedding and head
    form one more group."""
    frozen: FrozenParts = Field(default_factory=list)
    """The modules that are not trained: `embedding`, `head`. If the two are tied, either freezes both."""
    activation_checkpointing: bool = Field(False, serialization_alias="recompute")
    """Keep only each block's input, and recompute its activations in the backward pass. The result is
    bit-identical."""
    cpu_offload: bool = Field(False, serialization_alias="on_host")
    """Keep weights and optimizer state in CPU memory. With `activation_checkpointing`, the GPU holds one
    block at a time. The result is bit-identical."""


class RunConfig(OptimizerConfig):
    """The optimizer and the schedule of a run. Steps are numbered from `first_step` through `max_steps`."""

    seed: int
    """The seed of the data order."""
    first_step: PositiveInt = 1
    """The number of the first step. Set it with `resume` to continue a run."""
    max_steps: PositiveInt = Field(serialization_alias="steps")
    """The number of the last step."""
    lr_decay_steps: PositiveInt | None = Field(None, serialization_alias="schedule_steps")
    """The step at which the cosine decay reaches `min_lr_ratio`. The default is `max_steps`."""
    checkpoint_steps: list[PositiveInt] = Field(default_factory=list, serialization_alias="checkpoints")
    """The steps after which a checkpoint is saved, in addition to the last."""
    checkpoint_interval: PositiveInt | None = Field(None, serialization_alias="checkpoint_every")
    """Save a checkpoint every this many steps."""
    eval_interval: PositiveInt | None = Field(None, serialization_alias="dev_every")
    """Evaluate loss and top-1 agreement on the dev split every this many steps, in addition to the start and
    the end."""

    @model_validator(mode="after")
    def _validate_step_numbers(self) -> Self:
        for step in (self.first_step, *self.checkpoint_steps):
            if not self.first_step <= step <= self.max_steps:
                raise ValueError(
                    f"step {step} is outside first_step = {self.first_step} to max_steps = {self.max_steps}"
                )
        return self

    def is_checkpoint(self, step: int) -> bool:
        """Return whether the checkpoint after `step` is an output."""
        return is_checkpoint_step(step, self.max_steps, self.checkpoint_steps, self.checkpoint_interval)


class CorpusDataConfig(NamedTuple):
    """The corpus sequences of a run, their order, and their targets."""

    sequence_count: int
    batch_size: int
    seed: int
    top_k: int | None = None
    """The number of teacher tokens per position, or None for next-token prediction."""
    has_stored_targets: bool = False


class ModelConfig(StrictModel):
    """The architecture, dimensions and seed of a new model."""

    architecture: Annotated[str, build_choice_validator(ARCHITECTURES)]
    """The `model_type`: `llama`, `mistral`, `muse_glimmer`, `qwen2` or `qwen3`."""
    seed: int
    """The seed of the weights."""
    num_hidden_layers: PositiveInt = Field(serialization_alias="layers")
    """The number of transformer blocks."""
    hidden_size: PositiveInt = Field(serialization_alias="hidden")
    """The width of the residual stream."""
    intermediate_size: PositiveInt = Field(serialization_alias="ffn")
    """The width of the FFN."""
    num_attention_heads: PositiveInt = Field(serialization_alias="heads")
    """The number of query heads."""
    num_key_value_heads: PositiveInt = Field(serialization_alias="kv_heads")
    """The number of KV heads. It must divide `num_attention_heads`."""
    head_dim: PositiveInt = Field(serialization_alias="head_width")
    """The width of each attention head."""
    max_position_embeddings: PositiveInt = Field(serialization_alias="context")
    """The model's context length."""
    initializer_range: PositiveFloat = Field(0.02, serialization_alias="deviation")
    """The standard deviation of the normally distributed matrix weights."""
    config: dict[str, bool | int | float | str] = {}  # noqa: RUF012 - pydantic copies it
    """Additional keys for the language model's config.json."""

    @model_validator(mode="after")
    def _validate_head_counts(self) -> Self:
        _require_divisible(self, "num_attention_heads", "num_key_value_heads")
        return self


class PruningConfig(StrictModel):
    """The widths of a pruned model, and the importance metric."""

    hidden_size: PositiveInt = Field(serialization_alias="hidden")
    """The pruned width of the residual stream. It must be divisible by `num_attention_heads`."""
    intermediate_size: PositiveInt = Field(serialization_alias="ffn")
    """The pruned width of the FFN."""
    num_attention_heads: PositiveInt = Field(serialization_alias="heads")
    """The pruned number of query heads. It must be divisible by the number of KV heads."""
    ranking: Annotated[str, build_choice_validator(["activation", "weighted"])] = "activation"
    """`activation` ranks by mean activation. `weighted` multiplies that of a neuron or head by the norm of
    its output weights."""

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        _require_divisible(self, "hidden_size", "num_attention_heads")
        return self


def _require_divisible(config: object, key: str, divisor_key: str) -> None:
    """Raise ValueError unless the attribute `key` of `config` is a multiple of `divisor_key`."""
    if (value := getattr(config, key)) % (divisor := getattr(config, divisor_key)):
        raise ValueError(f"{key} = {value} is not divisible by {divisor_key} = {divisor}")
