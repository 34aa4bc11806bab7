"""Predict the tensor types that llama-quantize chooses, from a listed GGUF's file name and note."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits._verify.formats.ggml_types import BY_NAME
from samebits._verify.importers.kvist.geometry import Geometry, WeightShape
from samebits._verify.importers.kvist.schema import Gguf

ALIGNMENT = 32
UNQUANTIZED_TYPES = ("BF16", "F16", "F32")
_TYPE = r"(?:I?Q\d(?:_[0-9A-Z]+)+|BF16|F16|F32)"
_LABEL = re.compile(rf"(?:^|[-._/])({_TYPE}(?:-mix)?)\.gguf$", re.IGNORECASE)
_REQUESTED = re.compile(rf"requested as (?:llama\.cpp )?({_TYPE})")
_EXPLICIT = re.compile(rf"\b({_TYPE}) on ((?:(?!{_TYPE})[^(;]){{1,200}})")
_ROLE = re.compile(r"\b(?:attn|ffn|token)_[a-z_]+")
_MAIN_TYPES = {
    **{name: name for name in (*UNQUANTIZED_TYPES, "Q8_0", "Q6_K", "Q5_0", "Q5_1", "Q4_0", "Q4_1")},
    **{name: name[:4] for name in ("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")},
}
_FALLBACK_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class SizePrediction(NamedTuple):
    """The predicted tensor count and byte count of each type."""

    counts: Counter[str]
    sizes: Counter[str]
    padded_bytes: int
    """The total size of the tensors, including the padding after each."""

    def compute_fractions(self) -> dict[str, float]:
        """Return each type's fraction of the tensor bytes, largest first."""
        return {name: size / self.sizes.total() for name, size in self.sizes.most_common()}


@dataclass(frozen=True)
class QuantSpec:
    """The llama-quantize options that produced a listed GGUF."""

    label: str
    """The type in the file name, such as Q5_0-mix."""
    requested: str
    overrides: list[tuple[list[str], str]] = field(default_factory=list)
    """Pairs of roles (or `*`) and a type. A matrix gets the first match whose block size divides its rows."""
    has_imatrix: bool = False

    @classmethod
    def from_listing(cls, name: str, gguf: Gguf) -> QuantSpec:
        """Parse the file `name` and the note of `gguf`."""
        label = match[1].upper().replace("-MIX", "-mix") if (match := _LABEL.search(name)) else ""
        note = " ".join(gguf.note.split())
        overrides = [
            (["*"] if scope.startswith(("every", "all", "the rest")) else _ROLE.findall(scope), type_name)
            for type_name, scope in _EXPLICIT.findall(note)
            if type_name in BY_NAME
        ]
        # A mix is named after its majority type, which may differ from the requested type.
        default_type = label.removesuffix("-mix") if overrides else label
        requested = match[1] if (match := _REQUESTED.search(note)) else default_type
        return cls(label, requested, overrides, gguf.imatrix is not None)

    def predict_sizes(self, geometry: Geometry) -> SizePrediction | None:
        """Return tensor counts and sizes by type, or None if the record does not determine every tensor's type."""
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        padded_bytes = 0
        for weight in geometry.iter_weights():
            if (name := self._select_type(weight, geometry.layers)) is None:
                return None
            size = weight.row_length // BY_NAME[name].block_weights * BY_NAME[name].block_bytes * weight.row_count
            counts[name] += 1
            sizes[name] += size
            padded_bytes += size + -size % ALIGNMENT
        return SizePrediction(counts, sizes, padded_bytes)

    def _select_type(self, weight: WeightShape, layers: int) -> str | None:
        if weight.role.endswith("norm"):
            return "F32"
        for roles, name in self.overrides:
            if (weight.role in roles or "*" in roles) and _is_block_aligned(name, weight):
                return name
        if self.requested not in _MAIN_TYPES:
            return None
        name = self._select_preferred_type(weight, layers)
        candidates = name, _FALLBACK_TYPES.get(name, name), "F16"
        return next(candidate for candidate in candidates if _is_block_aligned(candidate, weight))

    def _select_preferred_type(self, weight: WeightShape, layers: int) -> str:
        main_type, layer = _MAIN_TYPES[self.requested], weight.layer or 0
        if main_type in UNQUANTIZED_TYPES:
            return main_type
        if weight.role == "output":
            return "Q6_K" if main_type != "Q8_0" and _is_block_aligned(main_type, weight) else "Q8_0"
        is_early_layer = layer < layers // 8
        if self.requested.endswith("_M") and weight.role in ("attn_v", "ffn_down"):
            uses_more_bits = is_early_layer or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
            return "Q6_K" if uses_more_bits else main_type
        if self.requested == "Q4_K_S" and {"attn_v": layer < 4, "ffn_down": is_early_layer}.get(weight.role):
            return "Q5_K"
        if main_type in ("Q4_0", "Q5_0") and self.has_imatrix and weight.role == "ffn_down" and is_early_layer:
            return main_type.replace("_0", "_1")
        return main_type


def _is_block_aligned(name: str, weight: WeightShape) -> bool:
    return weight.row_length % BY_NAME[name].block_weights == 0
