"""The corpus config and file names. Recipe loading imports this module, so it must not import numpy."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from samebits._pinned.common.validation import StrictModel, build_choice_validator
from samebits._reproduce.data.documents import FORMATS

METADATA_NAME, HELD_OUT_TEXT = "corpus.json", "held-out.txt"


class CorpusConfig(StrictModel):
    """How documents are read, filtered and packed into splits."""

    format: Annotated[str, build_choice_validator(FORMATS)] | None = None
    """`plain` (one document per line), `jsonl`, `parquet` or `mediawiki`. The default follows from each
    file's suffix."""
    column: str | None = None
    """The JSON key or Parquet column to read. The default is `messages` (with `tools`), and then `text`."""
    render: Annotated[str, build_choice_validator(["plain", "chat"])] = "chat"
    """How messages become text: `chat` applies the chat template, and `plain` writes `role: content`
    lines."""
    seed: int
    """The seed of the order of documents and sequences."""
    sequence_length: int = Field(ge=2, serialization_alias="window")
    """The number of tokens per sequence."""
    held_out_sequences: PositiveInt = Field(serialization_alias="held_out_windows")
    """The size of the held-out split, which gates use."""
    dev_sequences: NonNegativeInt = Field(0, serialization_alias="dev_windows")
    """The size of the dev (validation) split, which is evaluated during training."""
    train_sequences: NonNegativeInt | None = Field(None, serialization_alias="train_windows")
    """The size of the train split. The default is all remaining text."""
    max_document_tokens: PositiveInt | None = Field(None, serialization_alias="document_tokens")
    """Truncate each training document to this many tokens."""
    contamination_ngram_size: int = Field(64, ge=2, serialization_alias="contamination_window")
    """Drop a training document that shares this many consecutive tokens with held-out, dev or excluded text.
    It must be less than `sequence_length`."""
    boilerplate_fraction: float = Field(0.02, ge=0, le=1, serialization_alias="boilerplate_share")
    """Exempt an n-gram that occurs in more than this fraction of the sampled documents, and in at least
    three."""
    boilerplate_sample_size: PositiveInt = Field(2000, serialization_alias="boilerplate_sample")
    """The number of training documents sampled to detect boilerplate."""

    @model_validator(mode="after")
    def _validate_ngram_size(self) -> Self:
        if self.sequence_length <= self.contamination_ngram_size:
            raise ValueError(
                f"contamination_ngram_size = {self.contamination_ngram_size} must be less than "
                f"sequence_length = {self.sequence_length}"
            )
        return self
