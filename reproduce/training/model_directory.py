"""Read and write a Hugging Face model directory: config, language model weights and tokenizer."""

import copy
import json
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.gguf.model_files import read_model_json, select_converter_inputs
from samebits._reproduce.training.config import ARCHITECTURES, SHARD_BYTES
from samebits._reproduce.training.tensor_files import TensorFiles, TensorGetter, TensorSpec, write_tensors

CONFIG, HEAD, EMBEDDING = "config.json", "lm_head.weight", "embed_tokens.weight"
_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
# transformers builds a vision tower even if it has no weights, so the config describes a minimal one.
_NO_VISION = {"out_hidden_size": 16, "projector_hidden_size": 4}
_NO_TOWER = {"num_hidden_layers": 0, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}


class ModelDirectory:
    """The config and the safetensors weights of the model in `path`."""

    def __init__(self, path: Path) -> None:
        self.path, self.raw_config = path, read_model_json(path / CONFIG)
        with convert_validation_errors(path / CONFIG):
            self.config = parse_text_config(self.raw_config)
        self.tensors = TensorFiles(sorted(path.glob(_WEIGHTS)))
        embeddings = [name for name in self.tensors.specs if name.endswith(EMBEDDING)]
        if len(embeddings) != 1:
            raise SamebitsError(f"{path}: expected one {EMBEDDING} in {_WEIGHTS}, found {len(embeddings)}")
        self.embedding = embeddings[0]
        self.prefix = self.embedding.removesuffix(EMBEDDING)
        self.head = self.embedding if self.config.tie_word_embeddings else HEAD
        if HEAD in self.tensors.specs and self.head != HEAD:
            pairs = zip_longest(*map(self.tensors.iter_chunks, (HEAD, self.embedding)), fillvalue=Tensor())
            if not all(head_chunk.equal(embedding_chunk) for head_chunk, embedding_chunk in pairs):
                raise SamebitsError(f"{path}: config.json sets tie_word_embeddings, but {HEAD} is not the embedding")

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The specs of the language model's weights, without the rotary table that older files contain."""
        return {
            name: spec
            for name, spec in sorted(self.tensors.specs.items())
            if (name.startswith(self.prefix) and not name.endswith(".inv_freq")) or name == self.head
        }


def parse_text_config(raw_config: Mapping[str, Any]) -> Any:
    """Return the language model's transformers config, or raise ValueError. Remote code is never run."""
    if (model_type := raw_config.get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"model_type {model_type!r} is not supported; use one of {', '.join(ARCHITECTURES)}")
    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(raw_config))).get_text_config()
    except Exception as error:
        raise ValueError(f"transformers rejects the config: {' '.join(str(error).split())}") from None


def update_text_config(raw_config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `raw_config` with `changes` applied to the language model and with the vision tower emptied."""
    if "text_config" not in raw_config:
        return {**raw_config, **changes}
    text_config = {**raw_config["text_config"], **changes}
    return {**raw_config, **_NO_VISION, "vision_config": _NO_TOWER, "text_config": text_config}


def write_model(
    directory: Path,
    raw_config: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    get_tensor: TensorGetter,
    *,
    tokenizer_from: Path,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write the config, the sharded weights, and the tokenizer files of `tokenizer_from` to `directory`."""
    shards: list[dict[str, TensorSpec]] = []
    remaining_bytes = 0
    for name, spec in specs.items():
        if spec.byte_count > remaining_bytes:
            shards.append({})
            remaining_bytes = shard_bytes
        shards[-1][name] = spec
        remaining_bytes -= spec.byte_count
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for file, shard in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        write_tensors(directory / file, shard, get_tensor, {"format": "pt"})
    if len(shards) > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        total = sum(spec.byte_count for spec in specs.values())
        _write_json(directory / _INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    _write_json(directory / CONFIG, raw_config)
    # README.md is the source model's card, so it is not copied.
    names = (path.relative_to(tokenizer_from).as_posix() for path in tokenizer_from.rglob("*"))
    for name in select_converter_inputs(names):
        if name not in (CONFIG, _INDEX, "README.md") and not fnmatchcase(name, _WEIGHTS):
            (directory / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(tokenizer_from / name, directory / name)


def _write_json(path: Path, data: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2, sort_keys=True) + "\n", encoding="utf-8")
