"""Tokenized training examples with a target at each loss position: storage, batching and sampling."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import suggest_choice
from samebits._reproduce.data.tokenizer import compute_tokenizer_digest
from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.loss import TARGET_ARRAY_NAMES, Batch, Target
from samebits._reproduce.training.post_training.alternatives import SparseDistribution, truncate_to_top_k

Query = tuple[Sequence[int], Sequence[int]]
"""Tokens, and the indices of those that the model must predict."""
_EXAMPLES, _TOKENIZER = "examples.jsonl", "tokenizer.sha256"


@dataclass(frozen=True)
class TrainingExample:
    """A token sequence with one row of `target` per predicted token."""

    tokens: Sequence[int]
    label_indices: Sequence[int]
    """The indices of the predicted tokens."""
    target: Target
    kinds: Sequence[str] = ()
    weight: float = 1.0

    @classmethod
    def from_labels(cls, tokens: Sequence[int], label_indices: Sequence[int]) -> TrainingExample:
        """Return an example whose targets are its own tokens at `label_indices`."""
        return cls(tokens, label_indices, Target.from_labels(torch.tensor([tokens[index] for index in label_indices])))

    def get_target(self, index: int) -> SparseDistribution:
        ids, probabilities, tail = (tensor[self.label_indices.index(index)].tolist() for tensor in self.target)
        return SparseDistribution(dict(zip(ids, probabilities, strict=True)), tail)

    def with_targets(self, targets: Mapping[int, SparseDistribution]) -> TrainingExample:
        ids, probabilities, tail = changed = Target(*(tensor.clone() for tensor in self.target))
        for index, full_target in targets.items():
            row, target = self.label_indices.index(index), truncate_to_top_k(full_target, ids.shape[1])
            ids[row] = torch.tensor(list(target.probabilities))
            probabilities[row], tail[row] = torch.tensor(list(target.probabilities.values())), target.tail
        return replace(self, target=changed)


def write_training_examples(directory: Path, examples: Sequence[TrainingExample], model: Path) -> None:
    """Write `examples` and the digest of `model`'s tokenizer to `directory`."""
    (directory / _TOKENIZER).write_text(compute_tokenizer_digest(model))
    with (directory / _EXAMPLES).open("wb") as stream:
        for example in examples:
            line = {"kinds": example.kinds, "weight": example.weight, "tokens": example.tokens}
            stream.write(f"{json.dumps(line | {'written': list(example.label_indices)})}\n".encode())
    targets = Target.concatenate_rows([example.target for example in examples])
    for name, values in zip(TARGET_ARRAY_NAMES, targets, strict=True):
        np.save(directory / f"{name}.npy", values.numpy())


def read_training_examples(directory: Path, model: Path) -> list[TrainingExample]:
    """Read the examples in `directory`. Raise SamebitsError if `model` has a different tokenizer."""
    if (directory / _TOKENIZER).read_text() != compute_tokenizer_digest(model):
        raise SamebitsError(f"`{model.name}` and `{directory.name}` have different tokenizers")
    all_targets = Target(*(torch.from_numpy(np.load(directory / f"{name}.npy")) for name in TARGET_ARRAY_NAMES))
    examples, start = [], 0
    for line in map(json.loads, (directory / _EXAMPLES).read_bytes().splitlines()):
        target = all_targets.select_rows(slice(start, start := start + len(line["written"])))
        examples.append(TrainingExample(line["tokens"], line["written"], target, line["kinds"], line["weight"]))
    return examples


def pad_queries(queries: Sequence[Query]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded input tokens, and the flattened positions at which the model predicts."""
    max_length = max(len(tokens) for tokens, _ in queries) - 1
    rows = [[*tokens[:-1], *[0] * (max_length + 1 - len(tokens))] for tokens, _ in queries]
    positions = [row * max_length + index - 1 for row, (_, indices) in enumerate(queries) for index in indices]
    return torch.tensor(rows), torch.tensor(positions)


def collate_examples(
    examples: Sequence[TrainingExample], terminators: Collection[int] = (), terminator_weight: float = 1
) -> Batch:
    """Return a batch in which the loss on `terminators` has the weight `terminator_weight`."""
    tokens, positions = pad_queries([(example.tokens, example.label_indices) for example in examples])
    labels = (example.tokens[index] for example in examples for index in example.label_indices)
    weights = torch.tensor([float(terminator_weight) if label in terminators else 1.0 for label in labels])
    return Batch(tokens, positions, weights, Target.concatenate_rows([example.target for example in examples]))


class WeightedSampler:
    """Samples example indices with replacement. Each group has the same total weight, regardless of its size.

    An example is a pair of its kinds and its weight, which is multiplied by the weight of each kind.
    """

    def __init__(self, kind_weights: Mapping[str, float], *groups: Sequence[tuple[Sequence[str], float]]) -> None:
        known = {kind for group in groups for kinds, _ in group for kind in kinds}
        if unknown := min(kind_weights.keys() - known, default=None):
            hint = suggest_choice(unknown, sorted(known))
            raise SamebitsError(f"kind_weights: no example has the kind {unknown!r}; {hint}")
        probabilities = []
        for group in groups:
            weights = [
                math.prod((kind_weights.get(kind, 1) for kind in kinds), start=weight) for kinds, weight in group
            ]
            probabilities.append(np.array(weights) / math.fsum(weights))
        self._cumulative = np.cumsum(np.concatenate(probabilities))

    def sample_indices(self, rng: Blake3Rng, count: int) -> list[int]:
        return list(map(int, np.searchsorted(self._cumulative, rng.sample_uniform(count) * self._cumulative[-1])))
