"""Batch sources for the `segment` and `finetune` steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.loss import Batch
from samebits._reproduce.training.post_training.config import SamplingConfig
from samebits._reproduce.training.post_training.encoding import ConversationEncoder
from samebits._reproduce.training.post_training.examples import (
    TrainingExample,
    WeightedSampler,
    collate_examples,
    read_training_examples,
)
from samebits._reproduce.training.run import BatchSource
from samebits._verify.evaluation.tasks.examples import read_examples
from samebits._verify.inference.chat_formats import get_chat_format
from samebits._verify.records.step_ledger import LedgerEntry, StepLedger

_EARLY_STOPPING_INCREASES = 3


class SegmentConfig(NamedTuple):
    """The schedule and loss weights of a segment."""

    sampling: SamplingConfig
    seed: int
    is_policy_step: Callable[[int], bool]
    terminator_weight: float
    early_stopping: bool
    rule_digests: dict[str, str]


def should_stop_early(dev_losses: Sequence[float]) -> bool:
    """Return whether the dev loss increased at each of the last `_EARLY_STOPPING_INCREASES` evaluations."""
    increases = [later > earlier for earlier, later in pairwise(dev_losses)]
    return increases[-_EARLY_STOPPING_INCREASES:] == [True] * _EARLY_STOPPING_INCREASES


class SegmentBatchSource(BatchSource):
    """Interleaves batches of the examples in `example_directories` with batches of general distillation."""

    def __init__(
        self, config: SegmentConfig, example_directories: Iterable[Path], model: Path, general: BatchSource
    ) -> None:
        self._config, self._general = config, general
        groups = [read_training_examples(directory, model) for directory in example_directories]
        self._examples = list(chain(*groups))
        weights = ([(example.kinds, example.weight) for example in group] for group in groups)
        self._sampler = WeightedSampler(config.sampling.kind_weights, *weights)
        self._terminators = ConversationEncoder(model, get_chat_format(config.sampling.format)).get_terminator_ids()

    def iter_batches(self, steps: Sequence[int]) -> Iterator[Batch]:
        config, batch_size = self._config, self._config.sampling.example_batch_size
        general = self._general.iter_batches([step for step in steps if not config.is_policy_step(step)])
        for step in steps:
            if config.is_policy_step(step):
                indices = self._sampler.sample_indices(Blake3Rng(config.seed, f"policy {step}"), batch_size)
                examples = [self._examples[index] for index in indices]
                yield collate_examples(examples, self._terminators, config.terminator_weight)
            else:
                yield next(general)

    def get_dev_batch(self) -> Batch | None:
        return self._general.get_dev_batch()

    def should_stop(self, entries: Sequence[LedgerEntry]) -> bool:
        return self._config.early_stopping and should_stop_early([entry.dev["loss"] for entry in entries if entry.dev])

    def get_rule_digests(self) -> dict[str, str]:
        return self._config.rule_digests

    def get_facts(self, ledger: StepLedger) -> dict[str, Any]:
        policy = [entry.positions for entry in ledger.entries if self._config.is_policy_step(entry.step)]
        general = [entry.positions for entry in ledger.entries if not self._config.is_policy_step(entry.step)]
        return {
            "general_steps": len(general),
            "policy_steps": len(policy),
            "general_positions": sum(general),
            "policy_loss_positions": sum(policy),
            "stopped_early": self.should_stop(ledger.entries),
        }


class SftBatchSource(BatchSource):
    """Conversations with loss on the assistant's tokens, and optional corpus sequences with loss on every token."""

    def __init__(
        self, config: SamplingConfig, seed: int, examples: Path, model: Path, general: BatchSource | None
    ) -> None:
        self._batch_size, self._seed, self._general = config.example_batch_size, seed, general
        chat_format = get_chat_format(config.format)
        self._examples = list(read_examples(examples, chat_format))
        weights = [([example.kind], example.weight) for example in self._examples]
        self._sampler = WeightedSampler(config.kind_weights, weights)
        self._encoder = ConversationEncoder(model, chat_format)

    def iter_batches(self, steps: Sequence[int]) -> Iterator[Batch]:
        corpus_batches = self._general.iter_batches(steps) if self._general else None
        for step in steps:
            rng = Blake3Rng(self._seed, f"examples {step}")
            rows = list(map(self._encode_example, self._sampler.sample_indices(rng, self._batch_size)))
            if corpus_batches:
                batch = next(corpus_batches)
                last_tokens = batch.target.ids.view(batch.tokens.shape)[:, -1].tolist()
                for tokens, last in zip(batch.tokens.tolist(), last_tokens, strict=True):
                    rows.append(TrainingExample.from_labels([*tokens, last], range(1, len(tokens) + 1)))
            yield collate_examples(rows)

    def _encode_example(self, index: int) -> TrainingExample:
        tokens, spans = self._encoder.encode_conversation(self._examples[index].conversation)
        label_indices = [index for span in spans for index in span.tokens]
        return TrainingExample.from_labels(tokens[: label_indices[-1] + 1], label_indices)

    def get_dev_batch(self) -> Batch | None:
        return self._general.get_dev_batch() if self._general else None
