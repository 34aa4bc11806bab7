"""Read the splits that a `corpus` step wrote."""

from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import Digest, StrictModel, convert_validation_errors
from samebits._reproduce.data.config import METADATA_NAME
from samebits._reproduce.data.contamination import hash_ngrams, is_in_sorted
from samebits._reproduce.data.tokenizer import Tokens, compute_tokenizer_digest

_TOKENS_PER_CHUNK = 1 << 20


class CorpusMetadata(StrictModel):
    """The schema of corpus.json. In its stored keys, a window is a sequence or, for contamination, an n-gram."""

    tokenizer: Digest
    end_token: NonNegativeInt
    window: PositiveInt
    windows: dict[str, NonNegativeInt]
    contamination_window: PositiveInt
    boilerplate: list[NonNegativeInt]
    """Hashes of the n-grams that the train split may share with held-out text."""


def get_split_path(directory: Path, split: str) -> Path:
    """Return the path of `split`, which holds consecutive sequences as little-endian uint32."""
    return directory / f"{split}.u32"


class Splits:
    """The held-out, dev and train splits in `directory`."""

    def __init__(self, directory: Path, *models: Path) -> None:
        """Raise SamebitsError if one of `models` has a different tokenizer than the corpus."""
        self._directory = directory
        if not (directory / METADATA_NAME).exists():
            raise SamebitsError(f"`{directory.name}` must name a whole `corpus` step: {METADATA_NAME} is missing")
        with convert_validation_errors(METADATA_NAME):
            self.metadata = CorpusMetadata.model_validate_json((directory / METADATA_NAME).read_bytes())
        for model in models:
            if compute_tokenizer_digest(model) != self.metadata.tokenizer:
                raise SamebitsError(f"`{model.name}` and `{directory.name}` have different tokenizers")

    def read_sequences(self, split: str, count: int | None = None) -> Tokens:
        """Return the first `count` sequences of `split` (default: all), memory-mapped."""
        path, available_count = get_split_path(self._directory, split), self.metadata.windows.get(split, 0)
        if (count := available_count if count is None else count) > available_count:
            raise SamebitsError(
                f"the corpus is too small: the {split} split has {available_count:,} sequences, "
                f"but {count:,} are needed"
            )
        shape = (count, self.metadata.window)
        with convert_validation_errors(path.name):
            return np.memmap(path, "<u4", "r", shape=shape) if count else np.empty(shape, np.uint32)

    def read_train_sequences(self, count: int | None = None) -> Tokens:
        """Return the first `count` training sequences.

        Raises SamebitsError if one contains held-out text, as an external corpus might.
        """
        sequences, ngram_size = self.read_sequences("train", count), self.metadata.contamination_window
        if ngram_size <= self.metadata.window and len(held_out := self.read_sequences("held-out")):
            eos_masks = np.lib.stride_tricks.sliding_window_view(held_out == self.metadata.end_token, ngram_size, 1)
            within_documents = hash_ngrams(held_out, ngram_size)[~eos_masks.any(-1)]
            forbidden = np.setdiff1d(within_documents, np.array(self.metadata.boilerplate, np.uint64))
            chunk_size = max(1, _TOKENS_PER_CHUNK // sequences.shape[1])
            for start in range(0, len(sequences), chunk_size):
                chunk = sequences[start : start + chunk_size]
                if (is_leaked := is_in_sorted(hash_ngrams(chunk, ngram_size), forbidden).any(1)).any():
                    index = start + is_leaked.argmax()
                    raise SamebitsError(f"training sequence {index:,} shares {ngram_size} tokens with held-out text")
        return sequences
