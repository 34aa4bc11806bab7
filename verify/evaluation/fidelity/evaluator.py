"""Measure fidelity with the pinned llama.cpp: store the reference's logits once, then score each variant."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path
from typing import IO

from pydantic import PositiveInt

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import Digest, StrictModel, convert_validation_errors
from samebits._verify.core.limits import MIB
from samebits._verify.formats.reader import load_gguf_header
from samebits._verify.formats.split import open_model
from samebits._verify.inference.llama_cpp import LlamaCppRunner, require_context_length
from samebits._verify.records.fidelity import FidelityRecord, PositionScore

DEFAULT_POSITIONS, DEFAULT_CONTEXT_LENGTH, DEFAULT_BATCH_SIZE = 512, 512, 128
MAX_POSITIONS = 1_000_000
LOGITS_NAME, _METADATA_NAME = "logits.f32", "reference.json"
# Only a prefix of a large text is read and tokenized. The second size far exceeds the length of any token.
_CHARACTERS_PER_POSITION = (32, 256)
# Small models scale poorly with threads, so they run concurrently. Large ones would compete for memory.
_MAX_CONCURRENT_MODEL_BYTES = 2048 * MIB


class ReferenceMetadata(StrictModel):
    """The model and the inputs that produced a file of reference logits."""

    sha256: Digest
    vocabulary: str
    tokens: list[int]
    context: PositiveInt
    batch: PositiveInt


class FidelityEvaluator(LlamaCppRunner):
    """A runner that scores the logits of models against those of a reference."""

    @property
    def description(self) -> str:
        return f"llama.cpp {self.tools.llama_cpp} on {self.tools.backend}, without flash attention"

    def tokenize(self, model: Path, text: Path, positions: int, context: int) -> list[int]:
        """Return the first `positions` tokens of `text`, in windows of `context` tokens.

        Each window starts with BOS if the model uses one.
        """
        require_context_length(model, min(context, positions))
        for characters in _CHARACTERS_PER_POSITION:
            with convert_validation_errors(text), text.open(encoding="utf-8-sig") as stream:
                prefix = stream.read(characters * positions).lstrip("\n")
                is_complete = not stream.read(1)
            bos, *text_tokens = self.encode_text(model, prefix)
            # Tokens this far before the truncation point equal those of the complete text.
            if is_complete or len(text_tokens) >= positions + DEFAULT_POSITIONS:
                break
        bos_tokens = [bos] * (bos >= 0)
        stride = context - len(bos_tokens)
        tokens = [token for window in batched(text_tokens, stride, strict=False) for token in (*bos_tokens, *window)]
        if len(tokens) < positions:
            raise SamebitsError(f"{text}: it has {len(tokens):,} tokens, too few to score {positions:,} positions")
        return tokens[:positions]

    def record_reference(self, model: Path, tokens: list[int], context: int, batch: int, directory: Path) -> None:
        """Write the logits of the reference `model` on `tokens`, and their metadata, to `directory`."""
        sha256, vocabulary = compute_file_sha256(model), read_vocabulary(model)
        reference = ReferenceMetadata(sha256=sha256, vocabulary=vocabulary, tokens=tokens, context=context, batch=batch)
        with (directory / LOGITS_NAME).open("wb") as stream:
            stream.writelines(self.iter_logits(model, tokens, context, batch))
        (directory / _METADATA_NAME).write_text(reference.model_dump_json(), encoding="utf-8")

    def measure(self, model: Path, directory: Path) -> FidelityRecord:
        """Score `model` against the reference logits in `directory`."""
        reference = ReferenceMetadata.model_validate_json((directory / _METADATA_NAME).read_bytes())
        require_vocabulary(model, reference.vocabulary)
        with (
            (directory / LOGITS_NAME).open("rb") as logits_file,
            self.prefetch_logits(model, reference.tokens, reference.context, reference.batch) as rows,
        ):
            reference_rows = _read_logit_rows(logits_file, len(reference.tokens))
            positions = _compare_logit_rows(reference.tokens, reference_rows, {model: rows})[model]
        return FidelityRecord(
            instrument=self.description,
            model_sha256=compute_file_sha256(model),
            reference_sha256=reference.sha256,
            context=reference.context,
            batch=reference.batch,
            positions=positions,
        )

    def score_models(
        self, models: Sequence[Path], reference: Path, tokens: list[int], context: int, logits_file: IO[bytes]
    ) -> dict[Path, list[PositionScore]]:
        """Score each of `models` against `reference`, running several concurrently on the CPU.

        The reference runs in the first group. Its logits go to `logits_file` only if a later group needs them.
        """
        groups = group_models([reference, *dict.fromkeys(models)], 1 if self.tools.gpu_layers else self.threads)
        scores: dict[Path, list[PositionScore]] = {}
        for group in groups:
            with progress.track_task(f"evaluate {' and '.join(map(str, group))}"), ExitStack() as stack:
                streams = []
                for index, model in enumerate(group):
                    runner = LlamaCppRunner(self.tools, len(range(index, self.threads, len(group))))
                    rows = stack.enter_context(runner.prefetch_logits(model, tokens, context, DEFAULT_BATCH_SIZE))
                    streams.append((model, rows))
                if group is groups[0]:
                    _, rows = streams.pop(0)
                    reference_rows = _copy_rows(logits_file, rows) if len(groups) > 1 else rows
                else:
                    reference_rows = _read_logit_rows(logits_file, len(tokens))
                scores |= _compare_logit_rows(tokens, reference_rows, dict(streams))
        return scores


def group_models(models: Sequence[Path], max_group_size: int) -> list[list[Path]]:
    """Split `models`, in order, into groups of at most `max_group_size` that are evaluated concurrently."""
    groups: list[list[Path]] = []
    remaining_bytes = 0
    for path in models:
        with open_model(path) as model:
            size = sum(shard.source.size for shard in model.shards)
        if not groups or size > remaining_bytes or len(groups[-1]) == max_group_size:
            groups.append([])
            remaining_bytes = _MAX_CONCURRENT_MODEL_BYTES
        groups[-1].append(path)
        remaining_bytes -= size
    return groups


def _copy_rows(stream: IO[bytes], rows: Iterator[bytes]) -> Iterator[bytes]:
    for row in rows:
        stream.write(row)
        yield row


def _read_logit_rows(stream: IO[bytes], row_count: int) -> Iterator[bytes]:
    """Iterate over the `row_count` rows of equal size in `stream`."""
    row_size = stream.seek(0, os.SEEK_END) // row_count
    stream.seek(0)
    return iter(partial(stream.read, row_size), b"")


def _compare_logit_rows(
    tokens: Sequence[int], reference: Iterator[bytes], variants: Mapping[Path, Iterator[bytes]]
) -> dict[Path, list[PositionScore]]:
    """Score the logits of each variant against those of `reference`, position by position."""
    # Importing numpy takes 100 ms, which every command that loads a recipe would pay.
    import numpy as np

    from samebits._verify.evaluation.fidelity.logits import compare_logits

    positions: dict[Path, list[PositionScore]] = {model: [] for model in variants}
    for token, reference_row, *rows in zip(tokens, reference, *variants.values(), strict=True):
        for model, row in zip(variants, rows, strict=True):
            with convert_validation_errors(model):
                score = compare_logits(token, np.frombuffer(row, "=f4"), np.frombuffer(reference_row, "=f4"))
            positions[model].append(score)
    return positions


def read_vocabulary(model: Path) -> str:
    """Return a fingerprint of the token list of `model`."""
    return repr([field for field in load_gguf_header(model).fields if field.key == "tokenizer.ggml.tokens"])


def require_vocabulary(model: Path, vocabulary: str) -> None:
    """Raise SamebitsError unless `vocabulary` is the fingerprint of the token list of `model`."""
    if read_vocabulary(model) != vocabulary:
        raise SamebitsError(f"{model}: its vocabulary differs from the reference's, so their logits are not comparable")
