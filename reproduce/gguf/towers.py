"""Find a checkpoint's vision and audio towers, which the converter omits from a language model's GGUF."""

import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.gguf.model_files import parse_model_json
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.header import PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.storage.base import ByteSource

_INDEX_NAME = "model.safetensors.index.json"
# Whole words of the tensor names that the converter's `filter_tensors` methods skip.
_TOWER_WORDS = {
    "vision": "vision|visual|image|vit|vpm|siglip2|resampler|patch_embed|patch_embedding|sam_model|vqmodel",
    "audio": "audio|sound|speech|conformer|depth_conv|talker|token2wav|code2wav",
}


def find_towers(tensor_names: Collection[str]) -> list[str]:
    """Return the modalities that have weights. A tower that only config.json describes does not count."""
    patterns = {tower: re.compile(rf"(^|[._])({words})[._]") for tower, words in _TOWER_WORDS.items()}
    return [tower for tower, pattern in patterns.items() if any(map(pattern.search, tensor_names))]


def read_tensor_names(file_names: Collection[str], open_file: Callable[[str], ByteSource]) -> list[str]:
    """Read the shard index, or else the header of each shard. No weights are read."""
    if _INDEX_NAME in file_names:
        with open_file(_INDEX_NAME) as source, convert_validation_errors(source.name):
            return list(parse_model_json(source.read_all(LIMITS.manifest_bytes)).get("weight_map", {}))
    tensor_names: list[str] = []
    for file_name in file_names:
        if fnmatchcase(file_name, "model*.safetensors"):
            with open_file(file_name) as source:
                tensor_names += (tensor.name for tensor in read_header(PrefixBuffer(source), "safetensors").tensors)
    return tensor_names
