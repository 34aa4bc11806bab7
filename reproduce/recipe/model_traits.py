"""The model properties that determine its recipe, read from config.json and headers without the weights."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.gguf.model_files import parse_model_json, select_converter_inputs, validate_model_files
from samebits._reproduce.gguf.towers import find_towers, read_tensor_names
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.header import PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.records.file_record import compute_type_shares
from samebits._verify.storage.base import ByteSource, Directory

# Encoders, classifiers, diffusion models and audio decoders, among those that llama.cpp converts.
_NON_CAUSAL_ARCHITECTURE = re.compile("bert|t5|embedding|classification|dream|llada|wavtokenizer", re.IGNORECASE)
_CONTEXT_KEYS = AliasChoices("max_position_embeddings", "n_positions", "n_ctx")


class _ContextConfig(BaseModel):
    context_length: int | None = Field(default=None, validation_alias=_CONTEXT_KEYS)


@dataclass(frozen=True)
class ModelTraits:
    """The properties of a Hugging Face model that `init` needs."""

    architectures: list[str]
    """The architectures of the model and of its components. The converter must support one of them."""
    has_remote_code: bool
    is_causal_lm: bool
    context_length: int | None
    float_type: str
    """The 16-bit type to convert to. BF16 would round weights that are F16."""
    towers: list[str]


def read_model_traits(model: Directory) -> ModelTraits:
    """Read the traits of the Hugging Face model in `model`."""
    with convert_validation_errors(model):
        validate_model_files(names := select_converter_inputs(model.list_visible_names()))
    with _open_file(model, "config.json") as source, convert_validation_errors(source.name):
        config = parse_model_json(source.read_all(LIMITS.manifest_bytes))
        configs = [config, *(value for value in config.values() if isinstance(value, dict))]
        if not (architectures := [name for component in configs for name in _get_architectures(component)]):
            raise ValueError("`architectures` is missing, and the converter requires it")
        context_length = _ContextConfig.model_validate(config.get("text_config") or config).context_length
    with _open_file(model, next(name for name in names if name.endswith(".safetensors"))) as source:
        type_fractions = compute_type_shares(read_header(PrefixBuffer(source), "safetensors").tensors)
    is_embedding_model = "modules.json" in names
    return ModelTraits(
        architectures,
        has_remote_code="auto_map" in config,
        is_causal_lm=not (is_embedding_model or _NON_CAUSAL_ARCHITECTURE.search(architectures[0])),
        # Some configs use -1 for no limit.
        context_length=context_length if context_length and context_length > 1 else None,
        float_type="F16" if type_fractions and type_fractions[0].type == "F16" else "BF16",
        towers=find_towers(read_tensor_names(names, partial(_open_file, model))),
    )


def _get_architectures(config: dict[str, Any]) -> list[str]:
    names = config.get("architectures") or ["MambaForCausalLM"] * ("ssm_cfg" in config)
    return [str(name) for name in names[:1]] if isinstance(names, list) else []


def _open_file(model: Directory, name: str) -> ByteSource:
    source = model.open(name)
    assert source
    return source
