"""The sampling config of post-training. Recipe loading imports this module, so it must not import torch."""

from typing import Annotated

from pydantic import Field, PositiveInt

from samebits._pinned.common.validation import StrictModel
from samebits._verify.inference.chat_formats import FormatName

Weight = Annotated[float, Field(gt=0, le=1e6)]


class SamplingConfig(StrictModel):
    """How the conversations of a batch are sampled and encoded."""

    format: FormatName = "muse"
    """The chat format."""
    example_batch_size: PositiveInt = Field(8, serialization_alias="examples_per_step")
    """The number of examples per batch, sampled with replacement by weight."""
    kind_weights: dict[str, Weight] = Field(default_factory=dict)
    """Multipliers of the sampling weight, by example kind. In `segment`, `turn:answer` and `turn:call` are
    kinds too."""
