"""Run a GGUF with `samebits-logits`, the pinned llama.cpp program for tokens, logits and greedy decoding."""

import struct
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import ToolRequirements, Tools
from samebits._verify.core.prefetch import prefetch_chunks
from samebits._verify.formats.reader import load_gguf_header

PROGRAM = "samebits-logits"
TOOL_REQUIREMENTS = ToolRequirements(programs=(PROGRAM,), backend=True)
_MAX_PREFETCHED_ROWS = 128
_PARALLEL_SEQUENCES = 16
_TOKEN_HEADER = struct.Struct("=ii")


@dataclass(frozen=True)
class LlamaCppRunner:
    """Runs PROGRAM on `threads` threads. `tools` must satisfy TOOL_REQUIREMENTS."""

    tools: Tools
    threads: int

    def encode_text(self, model: Path, text: str) -> array[int]:
        """Return the BOS token of `model`, which is negative if it uses none, followed by the tokens of `text`."""
        command = self.tools.build_command(PROGRAM, "tokens", model)
        with process.stream_output(command, text.encode(), self.tools.variables) as output:
            return array("i", output.read())

    def iter_logits(self, model: Path, tokens: list[int], context: int, batch: int) -> Generator[bytes]:
        """Yield one row of float32 logits for each token."""
        settings = context, min(batch, context), self.threads, self.tools.gpu_layers
        command = self.tools.build_command(PROGRAM, "logits", model, *settings)
        stdin = array("i", tokens).tobytes()
        with process.stream_output(command, stdin, self.tools.variables, self.tools.require_offload) as output:
            (vocabulary_size,) = array("i", output.read(4))
            while len(row := output.read(4 * vocabulary_size)) == 4 * vocabulary_size:
                yield row

    @contextmanager
    def prefetch_logits(self, model: Path, tokens: list[int], context: int, batch: int) -> Iterator[Iterator[bytes]]:
        """Start `model` immediately, and compute the next batch of logits while the caller consumes the last."""
        rows = self.iter_logits(model, tokens, context, batch)
        try:
            with prefetch_chunks(rows, min(batch, _MAX_PREFETCHED_ROWS)) as prefetched:
                yield prefetched
        except Exception:
            # The program's exit status is meaningless once its output pipe is closed.
            with suppress(process.CommandError):
                rows.close()
            raise

    def generate_tokens(
        self, model: Path, prompts: Sequence[str], max_tokens: int, *stop_tokens: str
    ) -> list[list[bytes]]:
        """Decode each prompt greedily, and return the bytes of each generated token.

        Decoding ends after EOS, one of `stop_tokens`, or `max_tokens` tokens. A prefix that a prompt shares with
        its predecessor is evaluated once. No prompt may contain NUL.
        """
        settings = max_tokens, _PARALLEL_SEQUENCES, self.threads, self.tools.gpu_layers
        command = self.tools.build_command(PROGRAM, "greedy", model, *settings, *stop_tokens)
        stdin = b"".join(prompt.encode() + b"\0" for prompt in prompts)
        tokens: list[list[bytes]] = [[] for _ in prompts]
        try:
            with process.stream_output(command, stdin, self.tools.variables, self.tools.require_offload) as output:
                while header := output.read(_TOKEN_HEADER.size):
                    prompt_index, size = _TOKEN_HEADER.unpack(header)
                    tokens[prompt_index].append(output.read(size))
        except process.CommandError as error:
            if "a terminator is no token" in error.output:
                names = " or ".join(stop_tokens)
                raise SamebitsError(f"{model}: its vocabulary lacks {names}, which the chat format requires") from None
            raise
        return tokens


def require_context_length(model: Path, context: int) -> None:
    """Raise SamebitsError if `context` exceeds the learned position embeddings of `model`, such as GPT-2's.

    llama.cpp would abort past the end of that table.
    """
    for tensor in load_gguf_header(model).tensors:
        if tensor.name == "position_embd.weight" and context > tensor.shape[-1]:
            raise SamebitsError(f"{model}: it has {tensor.shape[-1]:,} positions, too few for a context of {context:,}")
