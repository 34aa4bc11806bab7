"""Compare a model's logits with a reference model's at each position."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.data.splits import Splits
from samebits._reproduce.exact import functions
from samebits._reproduce.training.arithmetic import Arithmetic
from samebits._reproduce.training.distillation_targets import require_same_vocabulary
from samebits._reproduce.training.export import load_checkpoint_weights
from samebits._reproduce.training.network import load_network
from samebits._verify.evaluation.fidelity.logits import compare_logits
from samebits._verify.records.fidelity import PositionScore


def _wrap_for_numpy(function: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda values: function(torch.from_numpy(np.asarray(values))).numpy()


class HeldOutScorer:
    """Compares the `model` in `input_directory` with its `reference`, on the held-out split of its `corpus`."""

    def __init__(self, input_directory: Path, arithmetic: Arithmetic) -> None:
        model, reference = input_directory / "model", input_directory / "reference"
        self.sequences = Splits(input_directory / "corpus", model, reference).read_sequences("held-out")
        self._networks = load_network(model, arithmetic), load_network(reference, arithmetic)
        require_same_vocabulary(*self._networks)

    def score_positions(self) -> list[PositionScore]:
        """Return the metrics of each position. Raise ValueError if a model's logits give no valid distribution."""
        (model, reference), positions = self._networks, []
        exp, log = _wrap_for_numpy(functions.exp), _wrap_for_numpy(functions.log)
        states = model.iter_hidden_states(self.sequences), reference.iter_hidden_states(self.sequences)
        for sequence, model_states, reference_states in zip(self.sequences, *states, strict=True):
            for start in range(0, len(sequence), model.logit_chunk_size):
                chunk = slice(start, start + model.logit_chunk_size)
                model_logits = model.compute_logits(model_states[chunk]).cpu().numpy()
                reference_logits = reference.compute_logits(reference_states[chunk]).cpu().numpy()
                rows = zip(sequence[chunk].tolist(), model_logits, reference_logits, strict=True)
                positions += [compare_logits(*row, exp, log) for row in rows]
        return positions

    def compute_mean_kld(self, checkpoint: Path) -> float:
        """Load the weights of `checkpoint` into the model, and return its mean KL divergence."""
        load_checkpoint_weights(self._networks[0], checkpoint)
        with convert_validation_errors(checkpoint.name):
            positions = self.score_positions()
        return math.fsum(position.kld for position in positions) / len(positions)
