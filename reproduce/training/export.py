"""Apply a checkpoint's weights to the model that its training started from."""

from collections.abc import Iterator
from pathlib import Path

import torch

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.exact.functions import to_bfloat16
from samebits._reproduce.training.checkpoints import open_checkpoint
from samebits._reproduce.training.model_directory import ModelDirectory, update_text_config, write_model
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.tensor_files import TYPES, TensorFiles, TensorSpec
from samebits._verify.records.ledger import WEIGHTS_PREFIX


def export_model(path: Path, checkpoint: Path | None, dtype: str, shard_bytes: int, output_directory: Path) -> None:
    """Write the model in `path`, with the weights of `checkpoint`, in the safetensors dtype `dtype`."""
    model = ModelDirectory(path)
    trained = _open_matching_checkpoint(model, checkpoint) if checkpoint else TensorFiles([])

    def iter_chunks(name: str) -> Iterator[torch.Tensor]:
        stored_name = WEIGHTS_PREFIX + name
        return trained.iter_chunks(stored_name) if stored_name in trained.specs else model.tensors.iter_chunks(name)

    changes = dict.fromkeys(("dtype", "torch_dtype"), str(TYPES[dtype]).removeprefix("torch."))
    raw_config = update_text_config(model.raw_config, changes) | changes
    specs = {name: TensorSpec(dtype, spec.shape) for name, spec in model.specs.items()}
    write_model(output_directory, raw_config, specs, iter_chunks, tokenizer_from=path, shard_bytes=shard_bytes)


def load_checkpoint_weights(network: Network, checkpoint: Path) -> None:
    """Replace the weights of `network` with those of `checkpoint`, rounded to bfloat16 as in an export."""
    trained = _open_matching_checkpoint(network.directory, checkpoint)
    for name in network.directory.specs:
        if (stored_name := WEIGHTS_PREFIX + name) in trained.specs:
            network.loaded_weights[name] = to_bfloat16(trained.read_float32(stored_name)).view(torch.bfloat16).float()


def _open_matching_checkpoint(model: ModelDirectory, checkpoint: Path) -> TensorFiles:
    trained = open_checkpoint(checkpoint)
    shapes = {WEIGHTS_PREFIX + name: spec.shape for name, spec in model.specs.items()}
    for name, spec in trained.specs.items():
        if name.startswith(WEIGHTS_PREFIX) and shapes.get(name) != spec.shape:
            raise SamebitsError(f"{checkpoint.name} is from a different model: `model` has no {name} of {spec.shape}")
    return trained
