"""Accumulate statistics of the inputs of a model's linear layers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits._reproduce.training.network import Network

ActivationStatistic = Callable[[str, Tensor], Iterator[tuple[str, Tensor]]]
"""Maps a layer's name and its input for one sequence to named values with one row per position."""


def sum_activations(network: Network, sequences: NDArray[Any], statistic: ActivationStatistic) -> dict[str, Tensor]:
    """Sum `statistic` over all positions of `sequences`, in order and in float64.

    Layers are named like `3.mlp.down_proj`, or `head`.
    """
    sums: dict[str, Tensor] = {}

    def accumulate_inputs(layer_name: str, inputs: Tensor) -> None:
        for sequence_inputs in inputs.float():
            for name, values in statistic(layer_name, sequence_inputs):
                sequence_sum = values.sum(0).cpu().double()
                sums[name] = sums[name] + sequence_sum if name in sums else sequence_sum

    hooks = [
        module.register_forward_pre_hook(lambda _, inputs, name=f"{layer}.{name}": accumulate_inputs(name, inputs[0]))
        for layer, block in enumerate(network.blocks)
        for name, module in block.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    for hidden_states in network.iter_hidden_states(sequences):
        accumulate_inputs("head", hidden_states[None])
    for hook in hooks:
        hook.remove()
    return sums
