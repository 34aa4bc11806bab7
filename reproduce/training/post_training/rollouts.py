"""Sample rollouts from a student with a seeded RNG, and write them as examples with a teacher's targets."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.data.tokenizer import compute_tokenizer_digest
from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.arithmetic import Arithmetic, KVCache
from samebits._reproduce.training.export import load_checkpoint_weights
from samebits._reproduce.training.network import Network, load_network
from samebits._reproduce.training.post_training.alternatives import remove_token
from samebits._reproduce.training.post_training.batched_inference import compute_query_targets
from samebits._reproduce.training.post_training.encoding import ConversationEncoder
from samebits._reproduce.training.post_training.examples import TrainingExample, write_training_examples
from samebits._reproduce.training.post_training.rollout_processing import RolloutConfig, StateSelector
from samebits._verify.evaluation.tasks.environment import Prompt, list_task_prompts
from samebits._verify.inference.chat_formats import get_chat_format

_MAX_BATCH_SIZE = 64


class _GenerationRequest(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int
    stop_tokens: Collection[int]
    rng: Blake3Rng


def write_rollout_examples(
    config: RolloutConfig,
    input_directory: Path,
    checkpoint: Path | None,
    arithmetic: Arithmetic,
    output_directory: Path,
) -> dict[str, Any]:
    """Write examples from the `model` and `teacher` in `input_directory`, and return their statistics."""
    model, teacher = input_directory / "model", input_directory / "teacher"
    chat_format = get_chat_format(config.format)
    encoder = ConversationEncoder(model, chat_format)
    if encoder.digest != compute_tokenizer_digest(teacher):
        raise SamebitsError("`model` and `teacher` have different tokenizers")
    selected, student = list(_select_prompts(config)), load_network(model, arithmetic)
    if checkpoint:
        load_checkpoint_weights(student, checkpoint)
    student.load_weights()
    end_of_message, end_of_turn = encoder.get_terminator_ids()
    requests = [
        _GenerationRequest(
            encoder.encode_text(chat_format.render_prompt(prompt.conversation)),
            selector.max_tokens,
            (end_of_message, end_of_turn) if selector.span == "reasoning" else (end_of_turn,),
            Blake3Rng(config.seed, f"rollout {number}"),
        )
        for number, (selector, prompt) in enumerate(selected)
    ]
    continuations = _generate_continuations(student, requests, config.temperature)
    del student

    counts, queries, labels = Counter[str](), [], []
    for (selector, prompt), request, generated in zip(selected, requests, continuations, strict=True):
        kinds = prompt.task.kind, "turn:call" if prompt.expects_call else "turn:answer"
        texts = encoder.decode_tokens(generated)
        for name, token_count, terminator in config.process_rollout(chat_format, prompt.task, texts, selector):
            counts[name] += 1
            tokens = [*request.prompt, *generated[:token_count]]
            if terminator:
                tokens.append(encoder.get_marker_id(terminator))
            if name != "antirepeat_skipped":
                first_label = len(tokens) - 1 if name == "antirepeat" else len(request.prompt)
                queries.append((tokens, range(first_label, len(tokens))))
                labels.append((kinds, name))
    examples, targets = [], compute_query_targets(load_network(teacher, arithmetic), queries, config.top_k)
    for (tokens, indices), target, (kinds, name) in zip(queries, targets, labels, strict=True):
        example = TrainingExample(tokens, indices, target, kinds)
        if name == "antirepeat":
            example = example.with_targets({indices[0]: remove_token(example.get_target(indices[0]), tokens[-1])})
        examples.append(example)
    write_training_examples(output_directory, examples, model)
    return {"rollouts": len(selected), "examples": len(examples), "treatments": dict(sorted(counts.items()))}


def _select_prompts(config: RolloutConfig) -> Iterator[tuple[StateSelector, Prompt]]:
    tasks = config.environment.generate_training_tasks(config.num_tasks)
    prompts = [prompt for task in tasks for prompt in list_task_prompts(task)]
    for number, selector in enumerate(config.states):
        matching = list(filter(selector.matches_prompt, prompts))
        if len(matching) < selector.count:
            raise SamebitsError(
                f"states.{number}: count = {selector.count}, but only {len(matching)} states match "
                f"with num_tasks = {config.num_tasks}"
            )
        order = Blake3Rng(config.seed, f"states {number}").sample_permutation(len(matching))
        yield from ((selector, matching[index]) for index in order[: selector.count])


def _generate_continuations(
    network: Network, requests: Sequence[_GenerationRequest], temperature: float
) -> list[list[int]]:
    """Return a continuation for each request. It ends with one of `stop_tokens`, or after `max_tokens`."""
    by_length = defaultdict(list)
    for index, request in enumerate(requests):
        by_length[len(request.prompt)].append(index)
    generated: dict[int, list[int]] = {}
    with progress.track_bytes("rollouts", len(requests)) as advance:
        for indices in by_length.values():
            for batch_indices in batched(indices, _MAX_BATCH_SIZE, strict=False):
                batch = _generate_batch(network, [requests[index] for index in batch_indices], temperature)
                generated |= zip(batch_indices, batch, strict=True)
                advance(len(batch_indices))
    return [generated[index] for index in range(len(requests))]


def _generate_batch(network: Network, requests: Sequence[_GenerationRequest], temperature: float) -> list[list[int]]:
    generated: list[list[int]] = [[] for _ in requests]
    uniforms = [request.rng.sample_uniform(request.max_tokens) for request in requests]
    active, tokens = list(range(len(requests))), torch.tensor([request.prompt for request in requests])
    kv_cache: KVCache = {}
    while True:
        logits = network.compute_logits(network.compute_hidden_states(tokens, kv_cache)[:, -1])
        rows = ((logits / temperature).softmax(-1) if temperature else logits).cpu().numpy()
        for index, row in zip(active, rows, strict=True):
            cumulative = np.cumsum(row, dtype=np.float64)
            sampled_token = np.searchsorted(cumulative, uniforms[index][len(generated[index])] * cumulative[-1])
            generated[index].append(int(sampled_token if temperature else row.argmax()))
        unfinished_rows = [
            row
            for row, index in enumerate(active)
            if generated[index][-1] not in requests[index].stop_tokens
            and len(generated[index]) < requests[index].max_tokens
        ]
        if not unfinished_rows:
            return generated
        if len(unfinished_rows) < len(active):
            active, row_indices = [active[row] for row in unfinished_rows], torch.tensor(unfinished_rows)
            kv_cache = {layer: (keys[row_indices], values[row_indices]) for layer, (keys, values) in kv_cache.items()}
        tokens = torch.tensor([generated[index][-1:] for index in active])
