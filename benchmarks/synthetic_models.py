"""Synthetic Llama models of any size, written with the `gguf` package."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

_DEEP_BLOCK_COUNT, _LARGE_VOCAB_SIZE = 222, 262_144


@dataclass(frozen=True)
class SyntheticLlama:
    hidden_size: int
    intermediate_size: int
    block_count: int
    vocab_size: int
    tie_embeddings: bool = False

    @classmethod
    def from_size(cls, gigabytes: float) -> Self:
        """Return a model of about `gigabytes` with a small model's dimensions and a 152k vocabulary."""
        hidden_size, intermediate_size, vocab_size = 2048, 8192, 152_064
        block_count = (gigabytes * 1e9 - 4 * hidden_size * vocab_size) / (
            2 * hidden_size * (4 * hidden_size + 3 * intermediate_size)
        )
        return cls(hidden_size, intermediate_size, max(1, round(block_count)), vocab_size)

    @classmethod
    def with_many_tensors(cls, gigabytes: float, hidden_size: int) -> Self:
        """Return a model of about `gigabytes` with 2,000 tensors and a 260k vocabulary."""
        intermediate_size = (
            (gigabytes * 1e9 / (2 * hidden_size) - _LARGE_VOCAB_SIZE) / _DEEP_BLOCK_COUNT - 4 * hidden_size
        ) / 3
        return cls(
            hidden_size,
            256 * max(1, round(intermediate_size / 256)),
            _DEEP_BLOCK_COUNT,
            _LARGE_VOCAB_SIZE,
            tie_embeddings=True,
        )

    def write(self, path: Path, tensors_per_shard: int = 0) -> None:
        """Write the model in BF16 with random weights."""
        writer, rng = self._write_header(path, Kind.BF16, tensors_per_shard), np.random.default_rng(0)
        for shape in self._get_shapes().values():
            values = rng.standard_normal(shape, np.float32)
            values *= 0.02
            writer.write_tensor_data(values.view(np.uint16)[:, 1::2].copy() if len(shape) > 1 else values)
        writer.close()

    def write_sparse(self, path: Path, tensor_type: Kind) -> None:
        """Write the model as a sparse file, whose zero weights use no disk space."""
        self._write_header(path, tensor_type).close()
        sizes = [
            path.stat().st_size,
            *(_compute_tensor_bytes(shape, tensor_type) for shape in self._get_shapes().values()),
        ]
        with path.open("r+b") as stream:
            stream.truncate(sum(gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in sizes))

    def _get_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the tensor shapes sorted by name, as other tools order them, so that `reorder` has work to do."""
        hidden_size = self.hidden_size
        block = {
            "attn_norm": (hidden_size,),
            "ffn_norm": (hidden_size,),
            "ffn_down": (hidden_size, self.intermediate_size),
        }
        block |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (hidden_size, hidden_size))
        block |= dict.fromkeys(("ffn_gate", "ffn_up"), (self.intermediate_size, hidden_size))
        shapes = {f"blk.{index}.{name}": shape for index in range(self.block_count) for name, shape in block.items()}
        shapes |= dict.fromkeys(["token_embd", *["output"] * (not self.tie_embeddings)], (self.vocab_size, hidden_size))
        return dict(sorted((shapes | {"output_norm": (hidden_size,)}).items()))

    def _write_header(self, path: Path, tensor_type: Kind, tensors_per_shard: int = 0) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_shard)
        writer.add_context_length(4096)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.block_count)
        writer.add_head_count(self.hidden_size // 128)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list([f"token{index}" for index in range(self.vocab_size)])
        writer.add_token_types([1] * self.vocab_size)
        writer.add_token_merges([f"token {index}" for index in range(self.vocab_size)])
        for name, shape in self._get_shapes().items():
            stored_type = tensor_type if len(shape) > 1 else Kind.F32
            writer.add_tensor_info(
                f"{name}.weight", shape, np.dtype(np.float32), _compute_tensor_bytes(shape, tensor_type), stored_type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer


def _compute_tensor_bytes(shape: tuple[int, ...], tensor_type: Kind) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type if len(shape) > 1 else Kind.F32]
    return math.prod(shape) // block_size * block_bytes
