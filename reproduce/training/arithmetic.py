"""Configure a process for exact or native arithmetic on its backend's device."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from samebits._pinned.common.errors import Unavailable
from samebits._reproduce.exact.attention import compute_attention
from samebits._reproduce.exact.mode import ARITHMETIC_VERSION, ExactMode
from samebits._reproduce.exact.self_test import require_exact_device

KVCache = dict[int, tuple[Tensor, Tensor]]
"""The keys and values of the previous positions, by layer index."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Arithmetic:
    """The arithmetic mode and the torch device of a computation."""

    exact: bool
    device: str = "cpu"

    @property
    def name(self) -> str:
        return ARITHMETIC_VERSION if self.exact else f"native {'float32' if self.device == 'cpu' else 'bfloat16'}"

    @property
    def attention_implementation(self) -> str:
        """The name that is registered with the `AttentionInterface` of transformers."""
        return "samebits_exact" if self.exact else "samebits_native"

    def get_autocast_context(self) -> AbstractContextManager[Any]:
        """Return the context manager for a forward pass: bfloat16 autocast for native arithmetic on a GPU."""
        return nullcontext() if self.exact or self.device == "cpu" else torch.autocast(self.device, torch.bfloat16)


@contextmanager
def use_arithmetic(*, exact: bool = True, backend: str = "cpu", threads: int | None = None) -> Iterator[Arithmetic]:
    """Configure torch and yield the `Arithmetic`.

    Exact arithmetic uses the CPU with Metal, which has no float64. Vulkan always does, because torch does not
    support it.
    """
    device = "cuda" if backend in ("cuda", "rocm") else "mps" if backend == "metal" and not exact else "cpu"
    if not getattr(torch, device).is_available():
        raise Unavailable(f"torch {torch.__version__} finds no {backend} device; see `samebits doctor`")
    if threads:
        torch.set_num_threads(threads)
    disable_malloc_trim()
    if not exact:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    with ExactMode() if exact else nullcontext():
        if exact:
            require_exact_device(device)
        yield Arithmetic(exact, device)


def disable_malloc_trim() -> None:
    """Make glibc reuse freed memory. By default it unmaps each large tensor, and the next one causes page
    faults.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _compute_native_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    query_count, key_count, mask = query.shape[2], key.shape[2], None
    if query_count < key_count or key_count > (window or key_count):
        positions = torch.arange(key_count, device=query.device)
        distance = positions[key_count - query_count :, None] - positions
        mask = (distance >= 0) & (distance < (window or key_count))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def _register_attention(arithmetic: Arithmetic, attention_function: Any) -> None:
    def compute_cached_attention(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None,
        *,
        scaling: float,
        sliding_window: int | None = None,
        kv_cache: KVCache | None = None,
        **_kwargs: Any,
    ) -> tuple[Tensor, None]:
        if kv_cache is not None:
            if cached := kv_cache.get(module.layer_idx):
                key, value = torch.cat([cached[0], key], 2), torch.cat([cached[1], value], 2)
            kv_cache[module.layer_idx] = key, value
        return attention_function(query, key, value, scaling, sliding_window), None

    AttentionInterface.register(arithmetic.attention_implementation, compute_cached_attention)


_register_attention(Arithmetic(exact=True), compute_attention)
_register_attention(Arithmetic(exact=False), _compute_native_attention)
