"""The allowlist of Hugging Face model files for the converter, which would execute code and pickles."""

import json
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from samebits._pinned.common.validation import convert_validation_errors

_DATA_SUFFIXES = {".jinja", ".json", ".jsonl", ".md", ".model", ".safetensors", ".tiktoken", ".txt"}
_CONVERTER_INPUT_PATTERNS = (
    "README.md",
    "[0-9]_Pooling/config.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "merges.txt",
    "model*.safetensors",
    "model.safetensors.index.json",
    "modules.json",
    "rwkv_vocab*.txt",
    "sentencepiece*.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer*",
    "vocab.*",
)


def _is_data_file(name: str) -> bool:
    return PurePosixPath(name).suffix in _DATA_SUFFIXES


def select_converter_inputs(names: Iterable[str]) -> list[str]:
    """Return the sorted subset of `names` that are data files read by the converter."""

    return sorted(
        name
        for name in filter(_is_data_file, names)
        if any(fnmatchcase(name, glob) and name.count("/") == glob.count("/") for glob in _CONVERTER_INPUT_PATTERNS)
    )


def validate_model_files(names: Collection[str]) -> None:
    """Raise ValueError unless `names` are data files and include safetensors weights and config.json."""
    for name in names:
        if not _is_data_file(name):
            raise ValueError(
                f"{name} may be code or a pickle, which the converter would execute; remove it from the model"
            )
    if not any(fnmatchcase(name, "model*.safetensors") for name in names):
        raise ValueError("the model has no model*.safetensors file; pickled weights (.bin, .pt) are never loaded")
    if "config.json" not in names:
        raise ValueError("the model has no config.json")


def read_model_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files. Return an empty dict if `path` does not exist."""
    with convert_validation_errors(path.name):
        return parse_model_json(path.read_bytes()) if path.exists() else {}


def parse_model_json(content: bytes) -> dict[str, Any]:
    """Parse a JSON object or raise ValueError. Infinity is accepted, as in transformers."""
    try:
        data = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("weight_map", {}), dict):
        raise ValueError("expected a JSON object whose `weight_map`, if present, is an object")
    return data
