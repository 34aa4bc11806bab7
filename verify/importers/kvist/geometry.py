"""The tensor shapes and parameter counts of a Muse model, computed from its dimensions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from samebits._verify.importers.kvist.schema import Pruning

WIDTHS = ("hidden", "ffn", "heads", "kv_heads", "layers")
PARENT, STUDENT = 0, 1
_MUSE_VOCABULARY = 202_048
_MUSE_HEAD_SIZE = 128


class WeightShape(NamedTuple):
    """The shape of one GGUF tensor. `role` is its name without the block prefix and the suffix."""

    role: str
    layer: int | None
    row_length: int
    row_count: int = 1


@dataclass(frozen=True)
class Geometry:
    """The dimensions of a Muse model."""

    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    layers: int
    head_size: int = _MUSE_HEAD_SIZE
    vocabulary: int = _MUSE_VOCABULARY

    def count_parameters(self) -> dict[str, int]:
        """Return the parameter counts of the embedding, the blocks and the output head."""
        attention = (3 * self.heads + 2 * self.kv_heads) * self.head_size
        blocks = self.layers * self.hidden * (attention + 3 * self.ffn + 4) + self.hidden
        embedding_count = self.vocabulary * self.hidden
        return {"embedding": embedding_count, "blocks": blocks, "lm_head": embedding_count}

    def iter_weights(self) -> Iterator[WeightShape]:
        """Yield the shape of each GGUF tensor. The converter adds two norms of `head_size` to each layer."""
        hidden, query_size, key_size = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        yield WeightShape("token_embd", None, hidden, self.vocabulary)
        for layer in range(self.layers):
            for role in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
                yield WeightShape(role, layer, hidden)
            for role in ("attn_q_norm", "attn_k_norm"):
                yield WeightShape(role, layer, self.head_size)
            for role in ("attn_q", "attn_gate"):
                yield WeightShape(role, layer, hidden, query_size)
            for role in ("attn_k", "attn_v"):
                yield WeightShape(role, layer, hidden, key_size)
            yield WeightShape("attn_output", layer, query_size, hidden)
            yield WeightShape("ffn_gate", layer, hidden, self.ffn)
            yield WeightShape("ffn_up", layer, hidden, self.ffn)
            yield WeightShape("ffn_down", layer, self.ffn, hidden)
        yield WeightShape("output_norm", None, hidden)
        yield WeightShape("output", None, hidden, self.vocabulary)


def infer_geometries(pruning: Pruning) -> list[Geometry]:
    """Return the geometries of the parent and the student, or [] if a dimension is absent.

    The record has neither the vocabulary size nor the head size. Pruning preserves both, so they are solved
    from the parameter counts and shared by the two models.
    """
    pairs = [getattr(pruning.widths, name) for name in WIDTHS]
    if None in pairs:
        return []
    models = [Geometry(*widths) for widths in zip(*pairs, strict=True)]
    vocabulary = _infer_dimension(models, pruning, "vocabulary", ("embedding", "lm_head"))
    head_size = _infer_dimension(models, pruning, "head_size", ("blocks",))
    return [replace(model, vocabulary=vocabulary, head_size=head_size) for model in models]


def _infer_dimension(models: list[Geometry], pruning: Pruning, unknown: str, parts: Iterable[str]) -> int:
    """Solve the parameter counts, which are linear in `unknown`. Muse's value is used if any count agrees with it."""
    solutions: Counter[int] = Counter()
    for part in parts:
        for model, recorded in zip(models, pruning.parameters.get(part, ()), strict=False):
            intercept = replace(model, **{unknown: 0}).count_parameters()[part]
            slope = replace(model, **{unknown: 1}).count_parameters()[part] - intercept
            solution, remainder = divmod(recorded - intercept, slope)
            if solution > 0 and not remainder:
                solutions[solution] += 1
    default: int = getattr(models[PARENT], unknown)
    return default if default in solutions or not solutions else solutions.most_common(1)[0][0]
