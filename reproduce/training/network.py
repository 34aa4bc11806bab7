"""Run an unmodified transformers model block by block, loading weights on demand."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.func import functional_call

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.arithmetic import Arithmetic, KVCache
from samebits._reproduce.training.model_directory import ModelDirectory

# A block's weights are loaded once per _VALUES_PER_PASS hidden values, and applied to _TOKENS_PER_CALL tokens
# per call.
_VALUES_PER_PASS, _TOKENS_PER_CALL = 1 << 28, 1024
_VALUES_PER_CHUNK = 1 << 24


class _ArgumentRecorder(torch.nn.Module):  # type: ignore[misc]
    """Replaces a block to record the keyword arguments that the model's forward pass gives it."""

    def forward(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        self.kwargs = kwargs
        return hidden


def build_meta_model(config: Any) -> Any:
    """Build the language model, without its head, on the meta device."""
    with torch.device("meta"):
        name = type(config).__name__.removesuffix("Config") + "Model"
        return getattr(transformers, name)(config).eval()


def get_weight_shapes(model: Any, prefix: str) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter of `model`, by its name with `prefix`."""
    return {prefix + name: tuple(weight.shape) for name, weight in model.named_parameters()}


class Network:
    """A language model whose weights are read from `directory` when they are used."""

    def __init__(self, directory: ModelDirectory, arithmetic: Arithmetic) -> None:
        self.directory, self.arithmetic, self.config = directory, arithmetic, directory.config
        self.loaded_weights: dict[str, Tensor] = {}
        """Weights in memory, which take precedence over those in `directory`."""
        self.config._attn_implementation = arithmetic.attention_implementation
        self._base_model = base_model = build_meta_model(self.config)
        self._validate_weight_shapes()
        self.blocks, self.norm = list(base_model.layers), base_model.norm
        base_model.layers = torch.nn.ModuleList(_ArgumentRecorder() for _ in self.blocks)
        base_model.norm = torch.nn.Identity()
        # The rotary table is computed on construction, so it is rebuilt under this arithmetic.
        base_model.rotary_emb = type(base_model.rotary_emb)(self.config).to(arithmetic.device)
        base_model.embed_tokens.padding_idx = None
        self._prefixes = {block: f"{directory.prefix}layers.{index}." for index, block in enumerate(self.blocks)}
        self._prefixes[self.norm] = f"{directory.prefix}norm."
        self._names = {module: [name for name, _ in module.named_parameters()] for module in self._prefixes}

    def _validate_weight_shapes(self) -> None:
        directory = self.directory
        shapes = get_weight_shapes(self._base_model, directory.prefix)
        shapes[directory.head] = shapes[directory.embedding]
        actual_shapes = {name: spec.shape for name, spec in directory.specs.items()}
        for name, shape in shapes.items():
            if actual_shapes.get(name) != shape:
                problem = f"has the shape {actual_shapes[name]}, not {shape}" if name in actual_shapes else "is missing"
                raise SamebitsError(f"{directory.path}: the weights do not match config.json: {name} {problem}")

    def get_weight_names(self, module: Any) -> list[str]:
        """Return the weight names of a block or of the final norm."""
        return [self._prefixes[module] + name for name in self._names[module]]

    def get_weight(self, name: str, rows: Any = slice(None)) -> Tensor:
        if name in self.loaded_weights:
            return self.loaded_weights[name][rows].to(self.arithmetic.device)
        return self.directory.tensors.read_float32(name, rows).to(self.arithmetic.device)

    def load_weights(self, device: str | None = None) -> None:
        """Read all weights that are not yet in `loaded_weights`."""
        names = chain(*map(self.get_weight_names, self._names))
        for name in (self.directory.embedding, *names, self.directory.head):
            if name not in self.loaded_weights:
                weight = self.directory.tensors.read_float32(name)
                self.loaded_weights[name] = weight.to(device or self.arithmetic.device)

    def validate_token_ids(self, tokens: Tensor) -> None:
        if (token_id := int(tokens.max())) >= (size := self.config.vocab_size):
            raise SamebitsError(f"{self.directory.path}: token ID {token_id:,} is out of range for vocab_size = {size}")

    def embed_tokens(self, tokens: Tensor, table: Tensor | None = None) -> Tensor:
        self.validate_token_ids(tokens)
        if table is None:
            unique_ids, inverse_indices = np.unique(tokens.numpy(), return_inverse=True)
            table = self.get_weight(self.directory.embedding, unique_ids)
            tokens = torch.from_numpy(inverse_indices).view(tokens.shape)
        return functional_call(self._base_model.embed_tokens, {"weight": table}, tokens.to(table.device))

    def compute_block_kwargs(self, hidden: Tensor, past_length: int = 0) -> list[dict[str, Any]]:
        """Return each block's keyword arguments for sequences of this length that follow `past_length`
        positions.
        """
        positions = torch.arange(past_length, past_length + hidden.shape[1], device=hidden.device)[None]
        self._base_model(inputs_embeds=hidden[:1].detach(), position_ids=positions, use_cache=False)
        return [recorder.kwargs for recorder in self._base_model.layers]

    def run_module(self, module: Any, weights: Mapping[str, Tensor], hidden: Tensor, kwargs: Any) -> Tensor:
        parameters = {name: weights[self._prefixes[module] + name] for name in self._names[module]}
        with self.arithmetic.get_autocast_context():
            return functional_call(module, parameters, (hidden,), dict(kwargs or {}), tie_weights=False)

    def compute_hidden_states(
        self, tokens: Tensor, kv_cache: KVCache | None = None, advance: Callable[[int], None] = lambda _: None
    ) -> Tensor:
        """Return the final hidden states. With `kv_cache`, `tokens` continue the cached positions."""
        hidden = self.embed_tokens(tokens)
        block_kwargs = self.compute_block_kwargs(hidden, kv_cache[0][0].shape[2] if kv_cache else 0)
        chunk_size = len(tokens) if kv_cache is not None else max(1, _TOKENS_PER_CALL // tokens.shape[1])
        for module, kwargs in [*zip(self.blocks, block_kwargs, strict=True), (self.norm, None)]:
            weights = {name: self.get_weight(name) for name in self.get_weight_names(module)}
            for chunk in hidden.split(chunk_size):
                chunk.copy_(self.run_module(module, weights, chunk, kwargs and {**kwargs, "kv_cache": kv_cache}))
                advance(len(chunk))
            del weights
        return hidden

    def iter_hidden_states(self, sequences: NDArray[Any]) -> Iterator[Tensor]:
        """Yield the final hidden states of each sequence, which do not depend on the other sequences."""
        sequences_per_pass = max(1, _VALUES_PER_PASS // (sequences.shape[1] * self.config.hidden_size))
        with progress.track_bytes("blocks", len(sequences) * (len(self.blocks) + 1)) as advance:
            for start in range(0, len(sequences), sequences_per_pass):
                tokens = torch.from_numpy(sequences[start : start + sequences_per_pass].astype(np.int64))
                yield from self.compute_hidden_states(tokens, advance=advance)

    def compute_logits(self, states: Tensor, head: Tensor | None = None) -> Tensor:
        """Return float32 logits, soft-capped if the config has `final_logit_softcapping`."""
        config, rows = self.config, max(1, _VALUES_PER_CHUNK // self.config.hidden_size)
        with self.arithmetic.get_autocast_context():
            if head is None:
                chunks = (slice(start, start + rows) for start in range(0, config.vocab_size, rows))
                logits = torch.cat([states @ self.get_weight(self.directory.head, chunk).T for chunk in chunks], -1)
            else:
                logits = states @ head.T
        if softcap := getattr(config, "final_logit_softcapping", None):
            return torch.tanh(logits.float() * config.output_multiplier / softcap) * softcap
        return logits.float()

    @property
    def logit_chunk_size(self) -> int:
        """The maximum number of positions whose logits are in memory at one time."""
        return max(256, 1 << 25 - int(self.config.vocab_size).bit_length())


def load_network(directory: Path, arithmetic: Arithmetic) -> Network:
    """Return the model in `directory`. Its weights are not read yet."""
    return Network(ModelDirectory(directory), arithmetic)
