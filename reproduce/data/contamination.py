"""Detect token n-grams that a document shares with held-out text."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from samebits._reproduce.data.config import CorpusConfig
from samebits._reproduce.data.tokenizer import Tokens

Hashes = NDArray[np.uint64]
# In a small sample, 2% is less than one document, so one leaked document would count as boilerplate.
_MIN_BOILERPLATE_DOCUMENTS = 3


def hash_ngrams(tokens: Tokens, ngram_size: int) -> Hashes:
    """Return a hash for each n-gram along the last axis. Each iteration combines two shorter n-grams."""
    hashes, hashed_length = tokens.astype(np.uint64) + np.uint64(1), 1
    while hashed_length < ngram_size:
        shift = min(hashed_length, ngram_size - hashed_length)
        hashes = hashes[..., :-shift] * np.uint64(0x9E3779B97F4A7C15) + hashes[..., shift:]
        hashes = (hashes ^ hashes >> np.uint64(31)) * np.uint64(0xD6E8FEB86659FD93)
        hashed_length += shift
    return hashes


def is_in_sorted(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    """Return whether each of `hashes` occurs in `sorted_hashes`."""
    if not len(sorted_hashes):
        return np.zeros(hashes.shape, bool)
    indices = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
    return np.equal(sorted_hashes[indices], hashes)


class ContaminationFilter:
    """Rejects documents that share an n-gram with held-out text, unless the n-gram is boilerplate.

    `sample` is called only after a document is found to share an n-gram.
    """

    def __init__(self, held_out: list[Tokens], config: CorpusConfig, sample: Callable[[], Iterable[Tokens]]) -> None:
        self._ngram_size, self._config, self._sample = config.contamination_ngram_size, config, sample
        self.forbidden = np.unique(np.concatenate([hash_ngrams(tokens, self._ngram_size) for tokens in held_out]))
        self.exempted: set[int] = set()

    def is_contaminated(self, document: Tokens) -> bool:
        """Return whether `document` shares a non-boilerplate n-gram. Shared boilerplate is added to `exempted`."""
        if not len(shared := self._find_shared_ngrams(document)):
            return False
        if not is_in_sorted(shared, self._boilerplate).all():
            return True
        self.exempted.update(shared.tolist())
        return False

    def _find_shared_ngrams(self, document: Tokens) -> Hashes:
        if len(document) < self._ngram_size:
            return self.forbidden[:0]
        hashes = hash_ngrams(document, self._ngram_size)
        return np.unique(hashes[is_in_sorted(hashes, self.forbidden)])

    @cached_property
    def _boilerplate(self) -> Hashes:
        sample = [self._find_shared_ngrams(document) for document in self._sample()]
        hashes, counts = np.unique(np.concatenate([self.forbidden[:0], *sample]), return_counts=True)
        is_frequent = counts > self._config.boilerplate_fraction * len(sample)
        return hashes[is_frequent & (counts >= _MIN_BOILERPLATE_DOCUMENTS)]
