import json
from collections import Counter

import pytest

import tests.support.pinned_torch  # noqa: F401 - isort: skip


from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.steps.post_training import SegmentStep
from samebits._reproduce.training.post_training.batch_sources import SftBatchSource, should_stop_early
from samebits._reproduce.training.post_training.config import SamplingConfig
from samebits._reproduce.training.post_training.encoding import ConversationEncoder
from samebits._reproduce.training.post_training.examples import TrainingExample, WeightedSampler, collate_examples
from samebits._verify.inference.chat_formats import get_chat_format


def test_stops_early_after_three_consecutive_increases():
    kvist_losses = [0.5344, 0.5371, 0.5449, 0.5534]
    assert [should_stop_early(kvist_losses[:count]) for count in range(5)] == [False] * 4 + [True]
    assert not should_stop_early([0.1, 0.2, 0.3, 0.3, 0.4, 0.5])


@pytest.mark.parametrize(
    ("first", "last", "general_per_policy", "policy_steps"),
    [(1, 200, 1, 100), (201, 350, 1, 75), (351, 450, 2, 34), (451, 600, 2, 50), (1321, 1440, 2, 40)],
)
def test_policy_step_counts_match_kvist(first, last, general_per_policy, policy_steps):
    segment = SegmentStep.model_construct(first_step=first, general_steps_per_policy_step=general_per_policy)
    assert sum(map(segment.is_policy_step, range(first, last + 1))) == policy_steps


def test_sampling_uses_kind_weights_and_equal_group_totals():
    examples = [(["flight", "turn:answer"], 1.5), (["flight", "turn:call"], 1), (["calc", "turn:call"], 2)]
    sampler = WeightedSampler({"turn:answer": 2, "flight": 2}, examples, [(["rollout"], 0.001)])
    sample_counts = Counter(sampler.sample_indices(Blake3Rng(1, "test"), 20_000))
    assert [sample_counts[index] / 20_000 for index in range(4)] == pytest.approx([0.3, 0.1, 0.1, 0.5], abs=0.01)


def test_rejects_unknown_kind_weight():
    with pytest.raises(SamebitsError, match="did you mean 'flight'"):
        WeightedSampler({"flihgt": 2}, [(["flight", "calc"], 1)])


def test_collated_batch_has_loss_positions_and_terminator_weights():
    batch = collate_examples(
        [TrainingExample.from_labels([5, 6, 7, 9], [2, 3]), TrainingExample.from_labels([5, 9], [1])], {9}, 10
    )
    assert batch.tokens.tolist() == [[5, 6, 7], [5, 0, 0]]
    assert (batch.loss_positions.tolist(), batch.weights.tolist()) == ([1, 2, 3], [1, 10, 10])
    assert batch.target.ids.tolist() == [[7], [9], [9]]


def test_reply_with_weight_zero_is_context_without_loss(step, tmp_path):
    messages = [
        {"role": "user", "content": "Sum?", "weight": 0},
        {"role": "assistant", "reasoning_content": "Guess.", "content": "Wrong.", "weight": 0},
        {"role": "user", "content": "Again."},
        {"role": "assistant", "content": "Right.", "weight": 1},
    ]
    (own_path := tmp_path / "own.jsonl").write_text(json.dumps({"messages": messages}))
    examples_path = step("examples", environment={"seed": 1}, num_tasks=0, own=own_path) / "examples.jsonl"
    chat_format = get_chat_format("muse")
    model = step("tokenizer", examples=examples_path, word_merges=0).directory
    encoder = ConversationEncoder(model, chat_format)
    batch_source = SftBatchSource(SamplingConfig(example_batch_size=1), 1, examples_path, model, None)
    batch = next(batch_source.iter_batches(range(1, 2)))
    context, targets = (
        "".join(encoder.decode_tokens(ids.flatten().tolist())) for ids in (batch.tokens, batch.target.ids)
    )
    assert [word in context for word in ("Guess.", "Wrong.", "Right.")] == [True, True, True]
    assert [word in targets for word in ("Guess.", "Wrong.", "Right.")] == [False, False, True]
