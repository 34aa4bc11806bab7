"""Pack shuffled documents into fixed-length sequences, separated by the EOS token, and write the splits."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.data.config import HELD_OUT_TEXT, METADATA_NAME, CorpusConfig
from samebits._reproduce.data.contamination import ContaminationFilter
from samebits._reproduce.data.documents import Chat, detect_format, read_documents, read_texts_and_chats
from samebits._reproduce.data.shuffling import ShuffledDocuments
from samebits._reproduce.data.splits import CorpusMetadata, get_split_path
from samebits._reproduce.data.tokenizer import Tokenizer, Tokens
from samebits._reproduce.exact.rng import Blake3Rng

_CALIBRATION_TOKENS, _SPOOL_BUFFER_BYTES = 1 << 16, 1 << 20


class CorpusWriter:
    """Writes one corpus to `output_directory`."""

    def __init__(self, config: CorpusConfig, tokenizer_directory: Path, output_directory: Path) -> None:
        self._config, self._tokenizer, self._directory = config, Tokenizer(tokenizer_directory), output_directory
        self._document_counts = Counter[str]()

    def write_splits(self, documents: Iterable[str | Chat], excluded_paths: list[Path]) -> dict[str, Any]:
        """Write the held-out, dev and train splits, and return their statistics."""
        config = self._config
        with tempfile.TemporaryFile(buffering=_SPOOL_BUFFER_BYTES) as spool:
            shuffled = ShuffledDocuments(documents, config, spool, self._tokenizer)
            excluded, remaining = list(self._read_excluded(excluded_paths)), shuffled.iter_tokens()
            # The held-out split is taken first, so the sizes of the other splits do not change it.
            held_out = self._write_evaluation_split(remaining, "held-out", config.held_out_sequences)
            dev = self._write_evaluation_split(remaining, "dev", config.dev_sequences)
            self._write_text(HELD_OUT_TEXT, [document[:-1] for document in held_out])
            sample = partial(shuffled.iter_tokens, self._document_counts.total(), config.boilerplate_sample_size)
            ngram_filter = ContaminationFilter(held_out + dev + excluded, config, sample)
            train_count, tokens_sha256 = self._write_train_split(self._filter_documents(remaining, ngram_filter))
        sequence_counts = {"held-out": config.held_out_sequences, "dev": config.dev_sequences, "train": train_count}
        metadata = CorpusMetadata(
            tokenizer=self._tokenizer.digest,
            end_token=self._tokenizer.eos_token_id,
            window=config.sequence_length,
            windows=sequence_counts,
            contamination_window=config.contamination_ngram_size,
            boilerplate=sorted(ngram_filter.exempted),
        )
        (self._directory / METADATA_NAME).write_text(metadata.model_dump_json() + "\n", encoding="utf-8")
        return {
            "windows": sequence_counts,
            "tokens": train_count * config.sequence_length,
            "tokens_sha256": tokens_sha256,
            "documents": {name: self._document_counts[name] for name in (*sequence_counts, "rejected")},
            "forbidden_windows": len(ngram_filter.forbidden),
            "exempted_windows": len(ngram_filter.exempted),
        }

    def _read_excluded(self, paths: list[Path]) -> Iterator[Tokens]:
        for path in paths:
            if detect_format(path) == "plain":
                yield from self._tokenizer.encode(["".join(read_documents([path], "plain", ""))], markup=True)
                continue
            # `format` applies only to the corpus, and the order of excluded documents is irrelevant.
            config = self._config.model_copy(update={"format": None})
            rows = read_texts_and_chats(path, None, config.column)
            with tempfile.TemporaryFile() as spool:
                yield from ShuffledDocuments(rows, config, spool, self._tokenizer).iter_tokens()

    def _write_evaluation_split(self, documents: Iterator[Tokens], split: str, sequence_count: int) -> list[Tokens]:
        """Write `split` and return its documents.

        Each document is truncated to one sequence, so that a small split has several documents.
        """
        sequence_length, token_count, selected = self._config.sequence_length, 0, []
        while token_count < sequence_count * sequence_length and (document := next(documents, None)) is not None:
            self._document_counts[split if len(document) else "empty"] += 1
            if len(document):
                selected.append(self._append_eos(document[: sequence_length - 1]))
                token_count += len(selected[-1])
        self._require_sequences(split, token_count // sequence_length, sequence_count)
        tokens = np.concatenate([np.empty(0, np.uint32), *selected])
        tokens[: sequence_count * sequence_length].astype("<u4").tofile(get_split_path(self._directory, split))
        return selected

    def _filter_documents(self, documents: Iterator[Tokens], ngram_filter: ContaminationFilter) -> Iterator[Tokens]:
        for document in filter(len, documents):
            is_rejected = ngram_filter.is_contaminated(document)
            self._document_counts["rejected" if is_rejected else "train"] += 1
            if not is_rejected:
                yield document[: self._config.max_document_tokens]

    def _write_train_split(self, documents: Iterator[Tokens]) -> tuple[int, str]:
        """Write the shuffled train split and calibration.txt. Return the sequence count and the sha256."""
        config = self._config
        count, sequence_bytes = config.train_sequences, 4 * config.sequence_length
        digest, sample, sampled_tokens = hashlib.sha256(), list[Tokens](), 0
        with tempfile.TemporaryFile() as joined, get_split_path(self._directory, "train").open("wb") as shuffled:
            while count is None or joined.tell() < count * sequence_bytes:
                if (document := next(documents, None)) is None:
                    break
                joined.write(self._append_eos(document).astype("<u4").data)
                if sampled_tokens < _CALIBRATION_TOKENS:
                    sample.append(document[: config.sequence_length])
                    sampled_tokens += len(sample[-1])
            available_count = joined.tell() // sequence_bytes
            count = max(1, available_count) if count is None else count
            self._require_sequences("train", available_count, count)
            for index in Blake3Rng(config.seed, "windows").sample_permutation(count):
                joined.seek(index * sequence_bytes)
                digest.update(sequence := joined.read(sequence_bytes))
                shuffled.write(sequence)
        self._write_text("calibration.txt", sample)
        return count, digest.hexdigest()

    def _append_eos(self, document: Tokens) -> Tokens:
        eos_token_id = np.uint32(self._tokenizer.eos_token_id)
        return document if document[-1] == eos_token_id else np.append(document, eos_token_id)

    def _write_text(self, name: str, documents: list[Tokens]) -> None:
        """Write `documents` as decoded text, for llama.cpp."""
        text = "\n\n".join(map(self._tokenizer.decode, documents))
        (self._directory / name).write_text(text + "\n", encoding="utf-8")

    def _require_sequences(self, split: str, available_count: int, required_count: int) -> None:
        if available_count < required_count:
            raise SamebitsError(
                f"the corpus is too small: {available_count:,} sequences of {self._config.sequence_length:,} tokens "
                f"remain for the {split} split, which needs {required_count:,}"
            )
