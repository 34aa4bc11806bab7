"""Shuffle and tokenize documents. The text is spooled to disk; memory has a digest and an offset per document."""

import json
import os
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO

import numpy as np
from blake3 import blake3

from samebits._reproduce.data.config import CorpusConfig
from samebits._reproduce.data.documents import Chat, extract_wiki_prose
from samebits._reproduce.data.tokenizer import Tokenizer, Tokens

_CHARACTERS_PER_BATCH = 1 << 18


class ShuffledDocuments:
    """Documents sorted by a seeded digest, which makes the order independent of the files and removes duplicates."""

    def __init__(
        self, documents: Iterable[str | Chat], config: CorpusConfig, spool: IO[bytes], tokenizer: Tokenizer
    ) -> None:
        self._config, self._spool, self._tokenizer = config, spool, tokenizer
        digests, self._end_offsets, salt = bytearray(), array("q", [0]), f"{config.seed} ".encode()
        for document in documents:
            if serialized := _serialize_document(document):
                canonical = serialized if isinstance(document, str) else _serialize_document(document, sort_keys=True)
                digests += blake3(salt + canonical).digest(16)
                self._end_offsets.append(self._end_offsets[-1] + spool.write(serialized))
        spool.flush()
        self._order = np.unique(np.frombuffer(digests, "S16"), return_index=True)[1]

    def iter_tokens(self, first: int = 0, count: int | None = None) -> Iterator[Tokens]:
        """Yield the tokens of `count` documents from index `first`. A document without prose yields an empty array."""
        indices, encode = map(int, islice(self._order[first:], count)), self._tokenizer.encode
        # Start with small batches, because held-out splits and small corpora need few documents.
        character_budget = _CHARACTERS_PER_BATCH >> 5
        while batch := list(self._read_batch(indices, character_budget)):
            plain_tokens = iter(encode([text for text, markup in batch if text and not markup]))
            markup_tokens = iter(encode([text for text, markup in batch if text and markup], markup=True))
            for text, markup in batch:
                yield next(markup_tokens if markup else plain_tokens) if text else np.empty(0, np.uint32)
            character_budget = min(2 * character_budget, _CHARACTERS_PER_BATCH)

    def _read_batch(self, indices: Iterator[int], character_budget: int) -> Iterator[tuple[str, bool]]:
        """Yield (text, whether a chat template rendered it) until `character_budget` is used."""
        for index in indices:
            start, end = self._end_offsets[index], self._end_offsets[index + 1]
            serialized = os.pread(self._spool.fileno(), end - start, start).decode()
            kind, text = serialized[0], serialized[1:]
            if kind == "t":
                yield extract_wiki_prose(text) if self._config.format == "mediawiki" else text, False
            elif self._config.render == "chat":
                yield self._tokenizer.render_chat(json.loads(text)), True
            else:
                yield _render_with_role_prefixes(json.loads(text)), False
            if (character_budget := character_budget - len(serialized)) <= 0:
                return


def _serialize_document(document: str | Chat, *, sort_keys: bool = False) -> bytes:
    if isinstance(document, str):
        return b"t" + text.encode(errors="replace") if (text := document.strip()) else b""
    text = json.dumps(document, ensure_ascii=False, sort_keys=sort_keys, default=str)
    return b"c" + text.encode(errors="replace") if document["messages"] else b""


def _render_with_role_prefixes(chat: Chat) -> str:
    messages = chat["messages"]
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages if message.get("content"))
