"""Enumerate the alternatives at an assistant turn, and compute next-token distributions where their trie branches.

The alternatives are an answer or a tool call, the tool, and the argument keys.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import fsum
from typing import NamedTuple

from samebits._verify.inference.chat_formats.conversation import ChatFormat, Conversation, Tool, Turn


class Decision(NamedTuple):
    """One decision in a turn. Each option is the conversation's text up to the point that identifies that
    option.
    """

    options: list[str]
    selected_index: int
    forbidden_index: int | None = None
    """The option that closes a call while a required argument is missing."""


def list_decisions(chat_format: ChatFormat, conversation: Conversation, index: int) -> list[Decision]:
    """Return the decisions of turn `index`, in order."""
    turn, pieces = conversation.turns[index], chat_format.render_turns(conversation)
    history = "".join(map("".join, pieces[:index]))
    prefix = chat_format.render_preamble(conversation) + history + chat_format.generation_prompt
    candidates = [Turn("answer"), *(Turn("call", tool=tool.name) for tool in conversation.tools)]
    headers = list(dict.fromkeys(chat_format.render_turn(candidate).header for candidate in candidates))
    decisions = [Decision([prefix + header for header in headers], headers.index(pieces[index].header))]
    if turn.kind == "call":
        tool = next(tool for tool in conversation.tools if tool.name == turn.tool)
        decisions += _iter_key_decisions(chat_format, prefix + pieces[index].header, turn, tool)
    return decisions


def _iter_key_decisions(chat_format: ChatFormat, prefix: str, call: Turn, tool: Tool) -> Iterator[Decision]:
    arguments = list(call.arguments.items())
    for count in range(len(arguments) + 1):
        previous_arguments = dict(arguments[:count])
        keys = [key for key in tool.parameter_names if key not in previous_arguments]
        options = []
        for key in keys:
            body = chat_format.render_turn(replace(call, arguments=previous_arguments | {key: ""})).body
            start, opening, _ = body.rpartition(chat_format.render_argument_prefix(key))
            options.append(prefix + start + opening)
        options.append(prefix + chat_format.render_turn(replace(call, arguments=previous_arguments)).body)
        selected_index = keys.index(arguments[count][0]) if count < len(arguments) else len(keys)
        yield Decision(options, selected_index, None if previous_arguments.keys() >= set(tool.required) else len(keys))


def compute_alternative_masses(
    decisions: Sequence[Decision], probabilities: Sequence[Sequence[float]]
) -> list[tuple[str, float]]:
    """Return each alternative's text and mass, which is the product of the teacher's probabilities along its
    path.

    Probability that the teacher gives to no recipient stays unassigned. Argument keys are normalized to their
    call's whole mass.
    """
    alternatives = []
    path_probability = 1.0
    for number, (decision, option_probs) in enumerate(zip(decisions, probabilities, strict=True)):
        allowed = dict(enumerate(option_probs))
        if decision.forbidden_index is not None:
            del allowed[decision.forbidden_index]
        total = fsum(allowed.values()) if number else max(fsum(allowed.values()), 1.0)
        normalized = {option: mass / total if total else 1 / len(allowed) for option, mass in allowed.items()}
        for option, text in enumerate(decision.options):
            if option != decision.selected_index or number == len(decisions) - 1:
                alternatives.append((text, path_probability * normalized.get(option, 0.0)))
        path_probability *= normalized[decision.selected_index]
    return alternatives


class TriePath(NamedTuple):
    """An alternative in the student's tokens, from the start of the conversation, with its probability mass."""

    tokens: Sequence[int]
    mass: float


class Branch(NamedTuple):
    """The probability of each child token at a branch point, and the remainder."""

    children: Mapping[int, float]
    unassigned: float


class SparseDistribution(NamedTuple):
    probabilities: Mapping[int, float]
    tail: float
    """The total probability of all other tokens."""


def find_branches(tokens: Sequence[int], paths: Sequence[TriePath]) -> dict[int, Branch]:
    """Return the branch points along `tokens`, by the index of the token that is decided.

    If the masses sum to less than 1, the remainder is unassigned, at the first branch point only.
    """
    branches = {}
    unassigned = max(0.0, 1 - fsum(path.mass for path in paths))
    for index, token in enumerate(tokens):
        masses = defaultdict(list)
        for path in paths:
            if index < len(path.tokens):
                masses[path.tokens[index]].append(path.mass)
        if len(masses) > 1:
            if total := fsum(mass for child_masses in masses.values() for mass in child_masses) + unassigned:
                children = {child: fsum(child_masses) / total for child, child_masses in masses.items()}
                branches[index] = Branch(children, unassigned / total)
            unassigned = 0.0
        if not (paths := [path for path in paths if index < len(path.tokens) and path.tokens[index] == token]):
            break
    return branches


def mix_with_parent(branch: Branch, parent: SparseDistribution) -> SparseDistribution:
    """Return the branch's distribution, with its unassigned mass distributed according to `parent`."""
    probabilities = {token: branch.unassigned * probability for token, probability in parent.probabilities.items()}
    for token, probability in branch.children.items():
        probabilities[token] = probabilities.get(token, 0.0) + probability
    return SparseDistribution(probabilities, branch.unassigned * parent.tail)


def remove_token(target: SparseDistribution, token: int) -> SparseDistribution:
    """Renormalize `target` without `token`. It stays listed with probability 0, which keeps it out of the
    tail where top-k allows.
    """
    remaining = {**target.probabilities, token: 0.0}
    if not (total := fsum(remaining.values()) + target.tail):
        return SparseDistribution(remaining, 1.0)
    return SparseDistribution({other: mass / total for other, mass in remaining.items()}, target.tail / total)


def truncate_to_top_k(target: SparseDistribution, top_k: int) -> SparseDistribution:
    """Keep the `top_k` most probable tokens and add the others to the tail. Ties go to the lower token ID."""
    ranked = sorted(target.probabilities.items(), key=lambda entry: (-entry[1], entry[0]))
    return SparseDistribution(dict(ranked[:top_k]), target.tail + fsum(mass for _, mass in ranked[top_k:]))
