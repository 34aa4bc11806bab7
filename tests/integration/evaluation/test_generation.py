import random

import numpy as np
import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime.process import count_usable_cores
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tool_use.generation import run_arm
from samebits._verify.evaluation.tool_use.transcripts import ToolUseConfig
from samebits._verify.inference.llama_cpp import TOOL_REQUIREMENTS, LlamaCppRunner
from tests.support.models import write_llama
from tests.support.scripted_models import AFTER_QUESTION, EOM, EOS, EOT, write_scripted_model

CONFIG = ToolUseConfig(environment=Environment(seed=1), prompts=1, tasks=1, cap=9)


def test_batched_generation_matches_argmax_for_any_thread_count(toolchain, tmp_path):
    model, tools = (write_llama(tmp_path / "random.gguf", hidden=64, ffn=64), toolchain.provide(TOOL_REQUIREMENTS))
    rng = random.Random(0)
    prompts = sorted("".join(rng.choices("ab", k=rng.randint(1, 9))) for _ in range(40))
    generated, multithreaded = (
        LlamaCppRunner(tools, threads).generate_tokens(model, prompts, 6, "</s>", "<s>")
        for threads in (1, min(2, count_usable_cores()))
    )
    assert multithreaded == generated

    ids = {bytes([byte]): 3 + byte for byte in range(256)} | {b"<unk>": 0, b"<s>": 1, b"</s>": 2}
    windows, predictions = [], []
    for prompt, pieces in zip(prompts, generated, strict=True):
        # The padding tokens have no text that identifies them.
        token_ids = [ids[piece] for piece in pieces[: [*pieces, b""].index(b"")]]
        tokens = [1, *(3 + byte for byte in f"▁{prompt}".encode())]
        predictions += [(len(windows) + len(tokens) - 1 + index, token) for index, token in enumerate(token_ids)]
        windows += (tokens + token_ids + [0] * 32)[:32]
    logits = [np.frombuffer(row, "=f4") for row in LlamaCppRunner(tools, 1).iter_logits(model, windows, 32, 32)]
    assert len(predictions) > len(prompts)
    assert max(logits[index].max() - logits[index][token] for index, token in predictions) < 0.05


@pytest.mark.parametrize(
    ("chain", "text", "tokens", "reasoning_tokens"),
    [
        ([" to=self<|message|>", "Hm.", EOM, f"{AFTER_QUESTION} to=user<|message|>", EOT, "x"], None, 5, 3),
        (["a", EOS, "b"], f"a{EOS}", 2, 0),
        (["a", "b", "a"], "ababababa", 9, 0),
        (["<0xFF>", "<0x00>", EOT], f"\ufffd\ufffd{EOT}", 3, 0),
    ],
)
def test_reply_stops_at_terminator_eos_or_token_limit(toolchain, tmp_path, chain, text, tokens, reasoning_tokens):
    model = write_scripted_model(tmp_path / "scripted.gguf", [AFTER_QUESTION, *chain])
    reply = run_arm(model, CONFIG, toolchain.provide(TOOL_REQUIREMENTS), 1).prompts[0].reply
    assert reply.text == (text or "".join(chain[:-1]))
    assert (reply.tokens, reply.reasoning_tokens) == (tokens, reasoning_tokens)


def test_rejects_vocabulary_without_terminators(toolchain, tmp_path):
    model = write_scripted_model(tmp_path / "plain.gguf", [AFTER_QUESTION, "a"], special_tokens=())
    with pytest.raises(SamebitsError, match=r"plain\.gguf: .*<\|eot\|>"):
        run_arm(model, CONFIG, toolchain.provide(TOOL_REQUIREMENTS), 1)
