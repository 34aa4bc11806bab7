"""Checkpoints: one safetensors file with the trainable weights and the full optimizer state."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from blake3 import blake3
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.optimizer import AdamW
from samebits._reproduce.training.tensor_files import TensorFiles, get_tensor_bytes, get_tensor_specs, write_tensors
from samebits._verify.records.ledger import WEIGHTS_PREFIX

CHECKPOINT_FORMAT = "samebits-checkpoint/1"
_EXP_AVG_PREFIX, _EXP_AVG_SQ_PREFIX = "first/", "second/"


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return the BLAKE3 digest of the concatenated bytes of `tensors`."""
    digest = blake3()
    for tensor in tensors:
        digest.update(get_tensor_bytes(tensor))
    return digest.hexdigest()


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor], update_count: int, step: int | None = None) -> None:
    """Write float32 or bfloat16 `tensors`, with the counters and the tensors' digest as metadata."""
    metadata = {"format": CHECKPOINT_FORMAT} | ({} if step is None else {"step": str(step)})
    metadata |= {"updates": str(update_count), "blake3": hash_tensors(tensors.values())}
    write_tensors(path, get_tensor_specs(tensors), tensors.__getitem__, metadata)


def open_checkpoint(path: Path) -> TensorFiles:
    """Open the checkpoint at `path`. Validates its metadata, but not its digest."""
    tensors = TensorFiles([path])
    if tensors.metadata.get("format") != CHECKPOINT_FORMAT or not str(tensors.metadata.get("updates")).isdecimal():
        raise SamebitsError(
            f"{path.name} is not a checkpoint: its metadata lacks format={CHECKPOINT_FORMAT} or `updates`"
        )
    return tensors


def read_checkpoint(path: Path, consume: Callable[[str, Tensor], object] = lambda *_: None) -> int:
    """Pass each tensor of a checkpoint to `consume`, then verify the digest and return the update count."""
    tensors, digest = open_checkpoint(path), blake3()
    for name in tensors.specs:
        consume(name, tensor := tensors.read_raw(name))
        digest.update(get_tensor_bytes(tensor))
    if digest.hexdigest() != tensors.metadata.get("blake3"):
        raise SamebitsError(f"{path.name} is corrupt: its tensors do not match the blake3 digest in its metadata")
    return int(tensors.metadata["updates"])


def save_checkpoint(path: Path, optimizer: AdamW, step: int) -> None:
    """Write the weights and moments of `optimizer` after `step`."""
    write_checkpoint(path, _get_state_tensors(optimizer), optimizer.step_count, step)


def require_compatible(path: Path, optimizer: AdamW) -> None:
    """Raise SamebitsError unless the checkpoint's tensors match those of `optimizer` in name, type and shape."""
    if mismatches := open_checkpoint(path).specs.items() ^ get_tensor_specs(_get_state_tensors(optimizer)).items():
        name, _ = min(mismatches)
        raise SamebitsError(f"{path.name} is for a different model or `frozen` value: tensor {name} differs")


def load_checkpoint(path: Path, optimizer: AdamW) -> None:
    """Copy a checkpoint into `optimizer`, in place."""
    require_compatible(path, optimizer)
    state = _get_state_tensors(optimizer)
    optimizer.step_count = read_checkpoint(path, lambda name, tensor: state[name].copy_(tensor))


def get_moment_tensors(optimizer: AdamW) -> dict[str, Tensor]:
    """Return the moments of `optimizer` as int16 bit patterns, by their names in a checkpoint."""
    return add_prefix(_EXP_AVG_PREFIX, optimizer.exp_avg) | add_prefix(_EXP_AVG_SQ_PREFIX, optimizer.exp_avg_sq)


def add_prefix[T](prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Return `tensors` with `prefix` before each name."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _get_state_tensors(optimizer: AdamW) -> dict[str, Tensor]:
    moments = {name: bits.view(torch.bfloat16) for name, bits in get_moment_tensors(optimizer).items()}
    return add_prefix(WEIGHTS_PREFIX, optimizer.weights) | moments
