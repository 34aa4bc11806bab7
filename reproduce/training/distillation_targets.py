"""Build batches from corpus sequences, with a teacher's top-k tokens or the next token as the target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import batched, chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.data.splits import Splits
from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.arithmetic import Arithmetic
from samebits._reproduce.training.config import CorpusDataConfig
from samebits._reproduce.training.loss import TARGET_ARRAY_NAMES, Batch, Target, compute_top_k_targets
from samebits._reproduce.training.network import Network, load_network
from samebits._reproduce.training.run import BatchSource

# Online targets are computed for about this many tokens per load of the teacher's blocks.
_PREFETCH_TOKENS = 8192


@dataclass
class TargetSource:
    """Provides the target at every position but the last, for sequences of a split."""

    splits: Splits

    def iter_targets(self, split: str, indices: Sequence[int]) -> Iterator[Target]:
        """Yield the targets of each sequence in `indices`."""
        raise NotImplementedError

    def build_batch(self, split: str, indices: Sequence[int], targets: list[Target] | None = None) -> Batch:
        tokens = self._read_tokens(split, indices)[:, :-1].contiguous()
        return Batch.with_full_loss(tokens, Target.concatenate_rows(targets or list(self.iter_targets(split, indices))))

    @cached_property
    def dev_batch(self) -> Batch | None:
        """The whole dev split, or None if it is empty."""
        count = len(self.splits.read_sequences("dev"))
        return self.build_batch("dev", range(count)) if count else None

    def _read_tokens(self, split: str, indices: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.splits.read_sequences(split)[list(indices)].astype(np.int64))


class NextTokenTargets(TargetSource):
    """One-hot targets for next-token prediction."""

    def iter_targets(self, split: str, indices: Sequence[int]) -> Iterator[Target]:
        return map(Target.from_labels, self._read_tokens(split, indices)[:, 1:])


@dataclass
class OnlineTargets(TargetSource):
    """Top-k targets that are computed by running the teacher."""

    network: Network
    top_k: int

    def iter_targets(self, split: str, indices: Sequence[int]) -> Iterator[Target]:
        sequences = self.splits.read_sequences(split)[list(indices), :-1]
        for states in self.network.iter_hidden_states(sequences):
            yield compute_top_k_targets(self.network, states, self.top_k)


@dataclass
class StoredTargets(TargetSource):
    """Top-k targets that `store_targets` wrote to `directory`."""

    directory: Path

    def iter_targets(self, split: str, indices: Sequence[int]) -> Iterator[Target]:
        stored = np.load(self.directory / f"{split}.npy", mmap_mode="r")
        for sequence in (stored[index] for index in indices):
            ids, probabilities, tail = (torch.from_numpy(np.array(sequence[name])) for name in TARGET_ARRAY_NAMES)
            yield Target(ids.long(), probabilities, tail)


def store_targets(input_directory: Path, arithmetic: Arithmetic, train_count: int, top_k: int, directory: Path) -> int:
    """Write the targets of `input_directory`/model for its `corpus` to `directory`, as dev.npy and train.npy.

    They cover the dev split and the first `train_count` training sequences. Return the positions per sequence.
    """
    splits = Splits(input_directory / "corpus", input_directory / "model")
    network = load_network(input_directory / "model", arithmetic)
    top_k, position_count = min(top_k, network.config.vocab_size), splits.metadata.window - 1
    dtype = np.dtype(list(zip(TARGET_ARRAY_NAMES, ("<i4", "<f4", "<f4"), ((top_k,), (top_k,), ()), strict=True)))
    counts = {"dev": len(splits.read_sequences("dev")), "train": len(splits.read_train_sequences(train_count))}
    for split, count in counts.items():
        with (directory / f"{split}.npy").open("wb") as stream:
            header = {"descr": dtype.descr, "fortran_order": False, "shape": (count, position_count)}
            np.lib.format.write_array_header_1_0(stream, header)
            for target in OnlineTargets(splits, network, top_k).iter_targets(split, range(count)):
                stream.write(np.rec.fromarrays([values.numpy() for values in target], dtype).tobytes())
    return position_count


class CorpusBatchSource(BatchSource):
    """Batches of the first `sequence_count` training sequences, in a new seeded order for each epoch."""

    def __init__(self, target_source: TargetSource, config: CorpusDataConfig) -> None:
        self._target_source, self._config = target_source, config
        self._get_permutation = lru_cache(2)(
            lambda epoch: Blake3Rng(config.seed, f"epoch {epoch}").sample_permutation(config.sequence_count)
        )
        target_source.splits.read_train_sequences(config.sequence_count)

    def get_sequence_indices(self, step: int) -> list[int]:
        positions = range((step - 1) * self._config.batch_size, step * self._config.batch_size)
        epoch_offsets = (divmod(position, self._config.sequence_count) for position in positions)
        return [int(self._get_permutation(epoch)[offset]) for epoch, offset in epoch_offsets]

    def iter_batches(self, steps: Sequence[int]) -> Iterator[Batch]:
        source = self._target_source
        prefetch_steps = max(1, _PREFETCH_TOKENS // (self._config.batch_size * source.splits.metadata.window))
        for batch_indices in batched(map(self.get_sequence_indices, steps), prefetch_steps, strict=False):
            targets = source.iter_targets("train", list(chain(*batch_indices)))
            for indices in batch_indices:
                yield source.build_batch("train", indices, [next(targets) for _ in indices])

    def get_dev_batch(self) -> Batch | None:
        return self._target_source.dev_batch


def create_corpus_batch_source(config: CorpusDataConfig, input_directory: Path, student: Network) -> CorpusBatchSource:
    """Return the batches of `input_directory`/corpus. Distillation also reads its `teacher` and `targets`."""
    corpus, model = input_directory / "corpus", student.directory.path
    if config.top_k is None:
        return CorpusBatchSource(NextTokenTargets(Splits(corpus, model)), config)
    splits = Splits(corpus, model, input_directory / "teacher")
    teacher = load_network(input_directory / "teacher", student.arithmetic)
    require_same_vocabulary(student, teacher)
    if config.has_stored_targets:
        return CorpusBatchSource(StoredTargets(splits, input_directory / "targets"), config)
    return CorpusBatchSource(OnlineTargets(splits, teacher, config.top_k), config)


def require_same_vocabulary(first: Network, second: Network) -> None:
    """Raise SamebitsError if the two networks differ in `vocab_size`."""
    if (first_size := first.config.vocab_size) != (second_size := second.config.vocab_size):
        raise SamebitsError(
            f"`{first.directory.path.name}` has vocab_size = {first_size}, but "
            f"`{second.directory.path.name}` has {second_size}"
        )
