"""Build policy examples: the parent's top-k targets, mixed with the policy teacher's probabilities at each
decision.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.arithmetic import Arithmetic
from samebits._reproduce.training.network import load_network
from samebits._reproduce.training.post_training.alternatives import (
    Decision,
    TriePath,
    compute_alternative_masses,
    find_branches,
    list_decisions,
    mix_with_parent,
)
from samebits._reproduce.training.post_training.batched_inference import compute_query_targets, iter_query_states
from samebits._reproduce.training.post_training.encoding import ConversationEncoder, ReplySpan
from samebits._reproduce.training.post_training.examples import TrainingExample, write_training_examples
from samebits._verify.evaluation.tasks.examples import Example, read_examples
from samebits._verify.inference.chat_formats.conversation import ChatFormat

_Tokens = tuple[int, ...]


class Teacher:
    """The model in `directory`, with its own tokenizer."""

    def __init__(self, directory: Path, chat_format: ChatFormat, arithmetic: Arithmetic) -> None:
        self.network, self.encoder = load_network(directory, arithmetic), ConversationEncoder(directory, chat_format)


class _EncodedExample(NamedTuple):
    example: Example
    tokens: list[int]
    spans: list[ReplySpan]


def write_policy_examples(
    path: Path, parent: Teacher, teacher: Teacher, top_k: int, max_tokens: int, output_directory: Path
) -> dict[str, Any]:
    """Write an example for each reply in `path` that ends within `max_tokens`, and return their statistics."""
    encoded, too_long_count = [], 0
    for example in read_examples(path, parent.encoder.chat_format):
        tokens, all_spans = parent.encoder.encode_conversation(example.conversation)
        if spans := [span for span in all_spans if span.tokens.stop <= max_tokens]:
            encoded.append(_EncodedExample(example, tokens[: spans[-1].tokens.stop], spans))
        too_long_count += len(all_spans) - len(spans)
    if not encoded:
        raise SamebitsError(f"{path.name}: no reply ends within max_tokens = {max_tokens}")
    examples = list(_build_examples(encoded, parent, teacher, top_k))
    write_training_examples(output_directory, examples, parent.network.directory.path)
    return {
        "examples": len(examples),
        "too_long": too_long_count,
        "positions": sum(len(example.label_indices) for example in examples),
        "kinds": dict(sorted(Counter(kind for example in examples for kind in example.kinds).items())),
    }


def _build_examples(
    encoded: Sequence[_EncodedExample], parent: Teacher, teacher: Teacher, top_k: int
) -> Iterator[TrainingExample]:
    """Yield one training example per reply."""
    queries = [(item.tokens, [index for span in item.spans for index in span.tokens]) for item in encoded]
    decisions = {
        (number, turn): list_decisions(parent.encoder.chat_format, example.conversation, turn)
        for number, (example, _, spans) in enumerate(encoded)
        for span in spans
        for turn in span.turns
        if example.conversation.turns[turn].kind != "reasoning"
    }
    decision_probs = iter(_compute_option_probabilities(teacher, list(chain(*decisions.values()))))
    for number, target in enumerate(compute_query_targets(parent.network, queries, top_k)):
        (example, tokens, spans), row = encoded[number], 0
        for span in spans:
            rows = target.select_rows(slice(row, row := row + len(span.tokens)))
            kinds = example.kind, f"turn:{example.conversation.turns[span.turns[-1]].kind}"
            training_example = TrainingExample(tokens[: span.tokens.stop], span.tokens, rows, kinds, example.weight)
            for turn_decisions in filter(None, (decisions.get((number, turn)) for turn in span.turns)):
                probabilities = [next(decision_probs) for _ in turn_decisions]
                alternatives = compute_alternative_masses(turn_decisions, probabilities)
                paths = [TriePath(parent.encoder.encode_text(text), mass) for text, mass in alternatives]
                mixed_targets = {
                    index: mix_with_parent(branch, training_example.get_target(index))
                    for index, branch in find_branches(tokens, paths).items()
                    if index in span.tokens
                }
                training_example = training_example.with_targets(mixed_targets)
            yield training_example


def _compute_option_probabilities(teacher: Teacher, decisions: Sequence[Decision]) -> list[list[float]]:
    """Return each option's probability under `teacher`'s own tokenization. A decision with one allowed option
    is not evaluated.
    """
    tokenized_decisions = [_tokenize_options(teacher.encoder, decision) for decision in decisions]
    # Options that differ only in their last token share one forward pass.
    last_tokens: defaultdict[tuple[_Tokens, int], set[int]] = defaultdict(set)
    for options, branch_index in filter(None, tokenized_decisions):
        for tokens in options:
            last_tokens[tokens[:-1], branch_index].add(tokens[-1])
    contexts = list(last_tokens)
    queries = [((*prefix, 0), range(branch_index, len(prefix) + 1)) for prefix, branch_index in contexts]
    probabilities: dict[tuple[_Tokens, int], float] = {}
    for indices, states in iter_query_states(teacher.network, queries):
        chunks = states.split(teacher.network.logit_chunk_size)
        rows = (row for chunk in chunks for row in teacher.network.compute_logits(chunk).softmax(-1).cpu().numpy())
        for prefix, branch_index in (contexts[index] for index in indices):
            prefix_probability = math.prod(float(next(rows)[token]) for token in prefix[branch_index:])
            last = next(rows)
            for token in last_tokens[prefix, branch_index]:
                probabilities[(*prefix, token), branch_index] = prefix_probability * float(last[token])
    return [
        [probabilities[tokens, tokenized[1]] for tokens in tokenized[0]] if tokenized else [1.0] * len(decision.options)
        for decision, tokenized in zip(decisions, tokenized_decisions, strict=True)
    ]


def _tokenize_options(encoder: ConversationEncoder, decision: Decision) -> tuple[list[_Tokens], int] | None:
    """Return each option's tokens up to its first unique token, and the index at which the options first differ.

    Return None if fewer than two options are allowed.
    """
    if len(decision.options) - (decision.forbidden_index is not None) < 2:
        return None
    options = [tuple(encoder.encode_text(text)) for text in decision.options]
    prefix_lengths = [
        [_find_first_difference(tokens, other) for other in options if other is not tokens] for tokens in options
    ]
    prefixes = [tokens[: max(lengths) + 1] for tokens, lengths in zip(options, prefix_lengths, strict=True)]
    return prefixes, min(prefix_lengths[0])


def _find_first_difference(left: _Tokens, right: _Tokens) -> int:
    length = min(len(left), len(right))
    return next((index for index in range(length) if left[index] != right[index]), length - 1)
