from math import fsum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._reproduce.training.post_training.alternatives import (
    SparseDistribution,
    TriePath,
    compute_alternative_masses,
    find_branches,
    list_decisions,
    mix_with_parent,
    remove_token,
    truncate_to_top_k,
)
from samebits._verify.evaluation.tasks.tools import TOOLS
from samebits._verify.inference.chat_formats import get_chat_format
from samebits._verify.inference.chat_formats.conversation import Conversation, Turn

MUSE = get_chat_format("muse")


def test_targets_match_worked_example():
    # 1 ─┬─ 2             answer       0.2
    #    └─ 3 ─┬─ 4       one tool     0.1
    #          └─ 5 ─┬─ 6 another, key 0.45
    #                └─ 7 or closed    0.15, and 0.1 is left over
    paths = [
        TriePath([1, 2], 0.2),
        TriePath([1, 3, 4], 0.1),
        TriePath([1, 3, 5, 6], 0.45),
        TriePath([1, 3, 5, 7], 0.15),
    ]
    parent = SparseDistribution({2: 0.5, 9: 0.3}, 0.2)
    targets = {
        index: mix_with_parent(branch, parent) for index, branch in find_branches([1, 3, 5, 6, 8], paths).items()
    }
    assert targets.keys() == {1, 2, 3}
    assert targets[1].probabilities == pytest.approx({2: 0.2 + 0.05, 3: 0.7, 9: 0.03})
    assert targets[2].probabilities == pytest.approx({4: 1 / 7, 5: 6 / 7, 2: 0, 9: 0})
    assert targets[3].probabilities == pytest.approx({6: 0.75, 7: 0.25, 2: 0, 9: 0})
    assert [target.tail for target in targets.values()] == pytest.approx([0.02, 0, 0])


tokens = st.lists(st.integers(0, 2), min_size=1, max_size=4)


@given(st.lists(st.builds(TriePath, tokens, st.floats(0, 0.2)), min_size=1, max_size=5), st.integers(1, 4))
def test_targets_sum_to_one(paths, top):
    for branch in find_branches(paths[0].tokens, paths).values():
        target = truncate_to_top_k(mix_with_parent(branch, SparseDistribution({0: 0.5, 7: 0.25}, 0.25)), top)
        assert len(target.probabilities) <= top
        assert fsum(target.probabilities.values()) + target.tail == pytest.approx(1)


def test_remove_token_renormalizes():
    assert remove_token(SparseDistribution({1: 0.5, 2: 0.375}, 0.125), 1) == ({1: 0, 2: 0.75}, 0.25)


def test_masses_multiply_and_exclude_incomplete_calls():
    call = Turn("call", tool="find_flight", arguments={"origin": "Oslo", "destination": "Lima"})
    conversation = Conversation(TOOLS[3:], (Turn("user", "Fly."), call))
    decisions = list_decisions(MUSE, conversation, 1)
    # The decisions: the recipient (user, find_flight), then the remaining keys or the end of the call.
    teacher = [[0.1, 0.8], [0.3, 0.1, 0.0, 0.6], [0.25, 0.25, 0.5], [0.1, 0.3]]
    alternatives = compute_alternative_masses(decisions, teacher)
    close = "</atem:function_calls>"
    endings = ["to=user<|message|>", '"destination">', '"day">', close, '"day">', close, '"day">', close]
    assert all(text.endswith(ending) for (text, _), ending in zip(alternatives, endings, strict=True))
    assert [mass for _, mass in alternatives] == pytest.approx([0.1, 0.2, 0, 0, 0.3, 0, 0.075, 0.225])
    assert alternatives[-1][0] + "<|eot|>" == MUSE.render(conversation)
