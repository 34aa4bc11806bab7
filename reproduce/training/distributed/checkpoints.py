"""Checkpoints of a distributed run. The `export` step accepts those that contain merged weights."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.checkpoints import add_prefix, read_checkpoint, write_checkpoint
from samebits._reproduce.training.distributed.deltas import Arrays, WorkerState, as_tensor
from samebits._reproduce.training.tensor_files import TensorFiles
from samebits._verify.records.ledger import WEIGHTS_PREFIX

_MOMENTUM_PREFIX = "momentum/"


def save_state(path: Path, state: WorkerState) -> None:
    """Write `state` as a checkpoint, with its int16 arrays as bfloat16."""
    tensors = {
        name: as_tensor(array).view(torch.bfloat16 if array.dtype == np.int16 else torch.float32)
        for name, array in state.arrays.items()
    }
    write_checkpoint(path, tensors, state.update_count)


def load_state(path: Path) -> WorkerState:
    """Read and verify a checkpoint that `save_state` wrote."""
    arrays: Arrays = {}

    def store_array(name: str, tensor: torch.Tensor) -> None:
        arrays[name] = tensor.view(torch.int16 if tensor.dtype == torch.bfloat16 else torch.float32).numpy()

    return WorkerState(arrays, read_checkpoint(path, store_array))


def save_merged_checkpoint(path: Path, round_count: int, weights: Arrays, momentum: Arrays) -> None:
    """Write the merged weights and the outer momentum, which may be empty, after `round_count` rounds."""
    arrays = add_prefix(WEIGHTS_PREFIX, weights) | add_prefix(_MOMENTUM_PREFIX, momentum)
    save_state(path, WorkerState(arrays, round_count))


def load_merged_checkpoint(path: Path) -> tuple[Arrays, Arrays]:
    """Return the merged weights and the outer momentum."""
    arrays = load_state(path).arrays
    weights, momentum = (
        {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        for prefix in (WEIGHTS_PREFIX, _MOMENTUM_PREFIX)
    )
    return weights, momentum


def load_matching_weights(paths: Iterable[Path], weights: Arrays) -> Arrays:
    """Return the tensors of a checkpoint or model that match one of `weights` in name and shape."""
    tensors = TensorFiles(path for path in paths if path.suffix == ".safetensors")
    matching_weights = {
        name: tensors.read_float32(stored_name).numpy()
        for stored_name, spec in tensors.specs.items()
        if (name := stored_name.removeprefix(WEIGHTS_PREFIX)) in weights and spec.shape == weights[name].shape
    }
    if not matching_weights:
        raise SamebitsError("no tensor in `start` matches a trainable tensor in name and shape")
    return matching_weights
