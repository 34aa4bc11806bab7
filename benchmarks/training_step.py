"""Writes the seconds of the faster of two training steps: `KIND MODEL TOKENS FILE`.

Both kinds train all weights on next-token prediction, with gradient clipping, AdamW and the same allocator.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from torch import Tensor

from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.arithmetic import disable_malloc_trim, use_arithmetic
from samebits._reproduce.training.checkpoints import hash_tensors
from samebits._reproduce.training.config import OptimizerConfig
from samebits._reproduce.training.loss import Batch, Target
from samebits._reproduce.training.model_directory import ModelDirectory
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.trainer import Trainer

_LEARNING_RATE, _STEP_COUNT = 1e-5, 2


def build_stock_step(model_directory: Path, tokens: Tensor, _stack: ExitStack) -> Callable[[], object]:
    """Return the fastest float32 step of stock torch, with flash attention and fused AdamW."""
    disable_malloc_trim()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)

    def run_step() -> None:
        logits = model(tokens[:, :-1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def build_exact_step(model_directory: Path, tokens: Tensor, stack: ExitStack) -> Callable[[], object]:
    """Return a step in exact arithmetic, including the digests that the ledger records."""
    trainer = Trainer(
        Network(ModelDirectory(model_directory), stack.enter_context(use_arithmetic())),
        OptimizerConfig(learning_rate=_LEARNING_RATE),
    )
    batch = Batch.with_full_loss(tokens[:, :-1], Target.from_labels(tokens[:, 1:]))
    return lambda: (trainer.train_step(batch, _LEARNING_RATE), hash_tensors(trainer.optimizer.weights.values()))


def main(kind: str, model_directory: str, length: str, result_path: str) -> None:
    tokens = torch.from_numpy(Blake3Rng(0, "tokens").sample_permutation(20_000)[: int(length) + 1])[None]
    build_step = {"stock": build_stock_step, "exact": build_exact_step}[kind]
    with ExitStack() as stack:
        step, seconds = build_step(Path(model_directory), tokens, stack), []
        for _ in range(_STEP_COUNT):
            start_time = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start_time)
    Path(result_path).write_text(str(min(seconds)), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
