"""Run one training step. Each block is updated during the backward pass, so only one block's gradients are in
memory.
"""

import math
from typing import Any

import torch
from torch import Tensor

from samebits._reproduce.training.config import OptimizerConfig
from samebits._reproduce.training.loss import Batch, compute_kl_loss
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.optimizer import AdamW, NonFiniteError


class Trainer:
    """Trains all weights of `network` that `config.frozen` does not name."""

    def __init__(self, network: Network, config: OptimizerConfig) -> None:
        self.network, self._activation_checkpointing = network, config.activation_checkpointing
        directory, device = network.directory, network.arithmetic.device
        # The optimizer computes gradient norms in float64, which Metal does not support.
        network.load_weights(device="cpu" if config.cpu_offload or device == "mps" else device)
        frozen = {{"embedding": directory.embedding, "head": directory.head}[part] for part in config.frozen}
        trainable = {name: weight for name, weight in network.loaded_weights.items() if name not in frozen}
        self.optimizer = AdamW(trainable, config)

    def train_step(self, batch: Batch, learning_rate: float) -> float:
        """Update the weights and return the loss. A non-finite loss raises NonFiniteError before any weight
        changes.
        """
        network, directory = self.network, self.network.directory
        is_embedding_trainable = directory.embedding in self.optimizer.weights
        embedding_weights = self._get_leaf_weights([directory.embedding] if is_embedding_trainable else [])
        embedded = hidden = network.embed_tokens(batch.tokens, embedding_weights.get(directory.embedding))
        forward_records = []
        for block, kwargs in zip(network.blocks, network.compute_block_kwargs(hidden), strict=True):
            inputs = hidden.detach().requires_grad_()
            with torch.set_grad_enabled(not self._activation_checkpointing):
                outputs = self._run_forward(block, inputs, kwargs)
            forward_records.append((block, inputs, kwargs, None if self._activation_checkpointing else outputs))
            hidden = outputs[0]
        del outputs

        inputs = hidden.detach().requires_grad_()
        states, weights = self._run_forward(network.norm, inputs)
        loss, state_gradient, gradients = self._compute_loss(states.detach().flatten(0, 1), batch)
        if not math.isfinite(loss):
            raise NonFiniteError(f"the loss is {loss}")
        gradient, norm_gradients = _run_backward(states, inputs, weights, state_gradient.view(states.shape))
        while forward_records:
            block, inputs, kwargs, saved_outputs = forward_records.pop()
            hidden, weights = saved_outputs or self._run_forward(block, inputs, kwargs)
            gradient, block_gradients = _run_backward(hidden, inputs, weights, gradient)
            self.optimizer.apply_gradients(block_gradients, learning_rate)
        for name, table in embedding_weights.items():
            _accumulate_gradient(gradients, name, torch.autograd.grad(embedded, table, gradient)[0])
        self.optimizer.apply_gradients(norm_gradients | gradients, learning_rate)
        self.optimizer.step_count += 1
        return loss

    def _get_leaf_weights(self, names: list[str]) -> dict[str, Tensor]:
        trainable = self.optimizer.weights
        return {name: self.network.get_weight(name).detach().requires_grad_(name in trainable) for name in names}

    def _run_forward(self, module: Any, inputs: Tensor, kwargs: Any = None) -> tuple[Tensor, dict[str, Tensor]]:
        weights = self._get_leaf_weights(self.network.get_weight_names(module))
        return self.network.run_module(module, weights, inputs, kwargs), weights

    def _compute_loss(self, states: Tensor, batch: Batch) -> tuple[float, Tensor, dict[str, Tensor]]:
        """Return the loss, its gradient for `states`, and its gradient for the head unless that is frozen."""
        name = self.network.directory.head
        head = self._get_leaf_weights([name])[name]
        trainable = {name: head} if head.requires_grad else {}
        loss, state_gradient, gradients = 0.0, torch.zeros_like(states), dict[str, Tensor]()
        for positions, loss_weights, target in batch.iter_chunks(self.network):
            chunk = states[positions].requires_grad_()
            logits = self.network.compute_logits(chunk, head)
            chunk_loss, logit_gradient = compute_kl_loss(logits.detach(), target, loss_weights)
            chunk_gradient, head_gradients = _run_backward(logits, chunk, trainable, logit_gradient)
            state_gradient.scatter_(0, positions[:, None].expand_as(chunk_gradient), chunk_gradient)
            loss += chunk_loss
            if head_gradients:
                _accumulate_gradient(gradients, name, head_gradients[name])
        return loss, state_gradient, gradients


def _run_backward(
    outputs: Tensor, inputs: Tensor, weights: dict[str, Tensor], gradient: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    input_gradient, *weight_gradients = torch.autograd.grad(outputs, [inputs, *weights.values()], gradient)
    return input_gradient, dict(zip(weights, weight_gradients, strict=True))


def _accumulate_gradient(gradients: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    gradients[name] = gradients[name] + gradient if name in gradients else gradient
