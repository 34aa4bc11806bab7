"""Run a model over many sequences of different lengths."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from samebits._pinned.common import progress
from samebits._reproduce.training.loss import Target, compute_top_k_targets
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.post_training.examples import Query, pad_queries

_VALUES_PER_PASS, _MAX_PADDING_RATIO = 1 << 26, 1.1


def _group_by_length(queries: Sequence[Query], hidden_size: int) -> Iterator[list[int]]:
    group: list[int] = []
    for index in sorted(range(len(queries)), key=lambda index: len(queries[index][0])):
        length = len(queries[index][0])
        is_full = len(group) * length * hidden_size > _VALUES_PER_PASS
        if group and (is_full or length > _MAX_PADDING_RATIO * len(queries[group[0]][0])):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def iter_query_states(network: Network, queries: Sequence[Query]) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the query indices of each forward pass, and the concatenated hidden states at their label
    positions.
    """
    with progress.track_bytes("sequences", len(queries)) as advance:
        for indices in _group_by_length(queries, network.config.hidden_size):
            tokens, positions = pad_queries([queries[index] for index in indices])
            yield indices, network.compute_hidden_states(tokens).flatten(0, 1)[positions]
            advance(len(indices))


def compute_query_targets(network: Network, queries: Sequence[Query], top_k: int) -> list[Target]:
    """Return the top-k targets of each query."""
    targets = {}
    for indices, states in iter_query_states(network, queries):
        group_targets, start = compute_top_k_targets(network, states, top_k), 0
        for index in indices:
            targets[index] = group_targets.select_rows(slice(start, start := start + len(queries[index][1])))
    return [targets[index] for index in range(len(queries))]
