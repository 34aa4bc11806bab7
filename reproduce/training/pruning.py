"""Structured width pruning: rank hidden channels, FFN neurons and query heads by activation, and keep the
highest.
"""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.exact.mode import ExactMode
from samebits._reproduce.training.activation_sums import sum_activations
from samebits._reproduce.training.config import PruningConfig
from samebits._reproduce.training.model_directory import (
    ModelDirectory,
    parse_text_config,
    update_text_config,
    write_model,
)
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.tensor_files import TensorFiles, TensorSpec, get_tensor_specs, write_tensors
from samebits._verify.formats.strict_json import format_json

# The config.json key of each pruned dimension, by its stored name in PRUNE.json, the facts and the activations.
_CONFIG_KEYS = {"hidden": "hidden_size", "ffn": "intermediate_size", "heads": "num_attention_heads"}
# The pruned dimension of each tensor axis, by tensor name. None means that the axis is not pruned.
_AXES = {
    r"(embed_tokens|lm_head)\.weight": (None, "hidden"),
    r"self_attn\.(q|gate)_proj\.(weight|bias)": ("heads", "hidden"),
    r"self_attn\.[kv]_proj\.(weight|bias)": (None, "hidden"),
    r"self_attn\.o_proj\.(weight|bias)": ("hidden", "heads"),
    r"self_attn\.[qk]_norm\.weight": (None,),
    r"mlp\.(gate|up)_proj\.(weight|bias)": ("ffn", "hidden"),
    r"mlp\.down_proj\.(weight|bias)": ("hidden", "ffn"),
    r"(\w*layer)?norm\.weight": ("hidden",),
}


def _get_head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def capture_activations(network: Network, sequences: NDArray[Any], path: Path) -> None:
    """Write the mean activation magnitudes to `path`. `hidden` sums the inputs of every attention,
    every FFN and the head.
    """

    def measure_inputs(layer_name: str, inputs: Tensor) -> Iterator[tuple[str, Tensor]]:
        layer, _, role = layer_name.partition(".")
        if role in ("", "self_attn.q_proj", "mlp.up_proj"):
            yield f"hidden {layer_name}", inputs.abs()
        elif role == "mlp.down_proj":
            yield f"ffn.{layer}", inputs.abs()
        elif role == "self_attn.o_proj":
            squares_by_head = (inputs * inputs).unflatten(-1, (-1, _get_head_dim(network.config)))
            yield f"heads.{layer}", squares_by_head.sum(-1).sqrt()

    sums = sum_activations(network, sequences, measure_inputs)
    hidden = torch.stack([sums.pop(name) for name in sorted(sums) if name.startswith("hidden")]).sum(0)
    means = {name: (total / sequences.size).float() for name, total in {"hidden": hidden, **sums}.items()}
    write_tensors(path, get_tensor_specs(means), means.__getitem__, {"format": "pt"})


def prune_model(config: PruningConfig, model: Path, activations: Path, output_directory: Path) -> dict[str, Any]:
    """Write the pruned `model` and PRUNE.json. Return the widths and parameter counts before and after."""
    parent = ModelDirectory(model)
    widths = {key: getattr(config, key) for key in _CONFIG_KEYS.values()}
    raw_config = update_text_config(parent.raw_config, widths | {"head_dim": _get_head_dim(parent.config)})
    with convert_validation_errors("the pruned model"):
        for key, width in widths.items():
            if width > getattr(parent.config, key):
                raise ValueError(f"{key} = {width} exceeds the parent's {getattr(parent.config, key)}")
        if (head_count := config.num_attention_heads) % (groups := parent.config.num_key_value_heads):
            raise ValueError(f"num_attention_heads = {head_count} is not divisible by num_key_value_heads = {groups}")
        parse_text_config(raw_config)
    with ExactMode():
        retained = _select_retained_indices(config, parent, TensorFiles([activations]))
    specs = {}
    for name, spec in parent.specs.items():
        axes = zip(_get_axis_indices(parent, retained, name), spec.shape, strict=False)
        specs[name] = TensorSpec(spec.type, tuple(len(indices) if indices else size for indices, size in axes))

    def iter_pruned_chunks(name: str) -> Iterator[Tensor]:
        rows, columns, *_ = *_get_axis_indices(parent, retained, name)[: len(specs[name].shape)], None
        for chunk in parent.tensors.iter_chunks(name, rows):
            yield chunk.index_select(1, torch.tensor(columns)) if columns else chunk

    write_model(output_directory, raw_config, specs, iter_pruned_chunks, tokenizer_from=model)
    (output_directory / "PRUNE.json").write_bytes(format_json(retained))
    before, after = _count_parameters(parent, parent.specs), _count_parameters(parent, specs)
    return {
        "widths": {axis: [getattr(parent.config, key), widths[key]] for axis, key in _CONFIG_KEYS.items()},
        "parameters": {part: [before[part], after[part]] for part in before},
        "fraction_kept": round(after["total"] / before["total"], 4),
    }


def _select_retained_indices(config: PruningConfig, parent: ModelDirectory, activations: TensorFiles) -> dict[str, Any]:
    """Return the retained indices of each dimension, in ascending order. `ffn` and `heads` have a list per layer."""

    def select_units(name: str, key: str, output_projection: str | None = None, groups: int = 1) -> list[int]:
        count = getattr(parent.config, key)
        if name not in activations.specs or activations.specs[name].shape != (count,):
            raise SamebitsError(f"`activations` is from a different model: it has no {name} of width {count}")
        if not all(map(math.isfinite, (values := activations.read_float32(name)).tolist())):
            raise SamebitsError(f"the activations of {name} are not finite")
        if output_projection and config.ranking == "weighted":
            weights = parent.tensors.read_float32(f"{parent.prefix}layers.{output_projection}.weight")
            values = values * (weights * weights).sum(0).view(count, -1).sum(1).sqrt()
        return _select_top_indices(values.tolist(), getattr(config, key), groups)

    layers, groups = range(parent.config.num_hidden_layers), parent.config.num_key_value_heads
    return {
        "hidden": select_units("hidden", "hidden_size"),
        "ffn": [select_units(f"ffn.{layer}", "intermediate_size", f"{layer}.mlp.down_proj") for layer in layers],
        "heads": [
            select_units(f"heads.{layer}", "num_attention_heads", f"{layer}.self_attn.o_proj", groups)
            for layer in layers
        ],
    }


def _select_top_indices(values: list[float], count: int, groups: int) -> list[int]:
    """Return the indices of the `count` largest values, the same number from each group. Ties go to the lower
    index.
    """
    size = len(values) // groups
    starts = range(0, len(values), size)
    ranked = (sorted(range(start, start + size), key=lambda index: -values[index]) for start in starts)
    return sorted(index for group in ranked for index in group[: count // groups])


def _get_axis_indices(parent: ModelDirectory, retained: Mapping[str, Any], name: str) -> list[list[int] | None]:
    """Return the retained indices of each axis of the tensor `name`, or None for an axis that is not pruned."""
    name_match = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*)", name.removeprefix(parent.prefix))
    assert name_match
    axes = next((axes for pattern, axes in _AXES.items() if re.fullmatch(pattern, name_match[2])), None)
    if axes is None or (layer := int(name_match[1] or 0)) >= len(retained["ffn"]):
        raise SamebitsError(f"{parent.path}: pruning does not support the tensor {name}")
    head_dim = _get_head_dim(parent.config)
    channels = [head * head_dim + index for head in retained["heads"][layer] for index in range(head_dim)]
    by_axis = {"hidden": retained["hidden"], "ffn": retained["ffn"][layer], "heads": channels, None: None}
    return [by_axis[axis] for axis in axes]


def _count_parameters(directory: ModelDirectory, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    """Count parameters by part. A tied head counts as 0, and the final norm counts under `blocks`."""
    counts = dict.fromkeys(("embedding", "blocks", "lm_head"), 0)
    for name, spec in specs.items():
        part = "embedding" if name == directory.embedding else "lm_head" if name == directory.head else "blocks"
        counts[part] += math.prod(spec.shape)
    return counts | {"total": sum(counts.values())}
