"""Train byte-pair encoding deterministically, and write the files that transformers and llama.cpp's converter read.

Counts are integers and ties have a fixed order. Merges within words come first, then merges across words.
llama.cpp calls this pre-tokenizer `superbpe`.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from samebits._verify.formats.strict_json import format_json
from samebits._verify.inference.chat_formats.conversation import ChatFormat

Pair = tuple[bytes, bytes]
TokenSequence = tuple[bytes, ...]

# The pre-tokenizer splits numbers into groups of three digits, from the right, before merging.
_UNIT = re.compile(r"\d{1,3}(?=(?:\d{3})*(?!\d))|[^\W\d_]+|.", re.DOTALL)


def train_bpe(
    texts: Iterable[str],
    markers: Collection[str],
    isolated_words: Collection[str],
    max_word_merges: int,
    max_phrase_merges: int,
) -> list[Pair]:
    """Return up to `max_word_merges` and then `max_phrase_merges` merges. No phrase includes a number or one
    of `isolated_words`.
    """
    marker_pattern = re.compile("|".join(map(re.escape, markers)))
    segments = Counter(segment for text in texts for segment in marker_pattern.split(text))
    units: Counter[str] = Counter()
    for segment, count in segments.items():
        for unit in _UNIT.findall(segment):
            units[unit] += count
    word_merger = _PairMerger({_split_bytes(unit): count for unit, count in units.items()})
    merges = list(word_merger.merge_pairs(max_word_merges))
    unit_tokens = dict(zip(units, word_merger.sequences, strict=True))
    phrase_counts: Counter[TokenSequence] = Counter()
    for segment, count in segments.items():
        groups = groupby(_UNIT.findall(segment), lambda unit: unit in isolated_words or unit.isdecimal())
        for is_isolated, group in groups:
            if not is_isolated:
                phrase_counts[tuple(token for unit in group for token in unit_tokens[unit])] += count
    return list(dict.fromkeys([*merges, *_PairMerger(phrase_counts).merge_pairs(max_phrase_merges)]))


def _split_bytes(unit: str) -> TokenSequence:
    return tuple(bytes([byte]) for byte in unit.encode())


class _PairMerger:
    def __init__(self, sequence_counts: Mapping[TokenSequence, int]) -> None:
        self.sequences = list(sequence_counts)
        self._counts = list(sequence_counts.values())
        self._pairs: Counter[Pair] = Counter()
        self._sequences_by_pair: defaultdict[Pair, set[int]] = defaultdict(set)
        for index in range(len(self.sequences)):
            self._update_pair_counts(index, 1)

    def merge_pairs(self, max_merges: int) -> Iterator[Pair]:
        """Merge and yield pairs by descending count, with ties in byte order. A pair must occur at least
        twice.
        """
        queue = [(-count, pair) for pair, count in self._pairs.items()]
        heapq.heapify(queue)
        while max_merges and queue:
            negated_count, pair = heapq.heappop(queue)
            if -negated_count != self._pairs[pair] or -negated_count < 2:
                continue
            changed: set[Pair] = set()
            for index in self._sequences_by_pair.pop(pair):
                changed |= self._update_pair_counts(index, -1)
                self.sequences[index] = _apply_merge(self.sequences[index], pair)
                changed |= self._update_pair_counts(index, 1)
            for changed_pair in changed:
                heapq.heappush(queue, (-self._pairs[changed_pair], changed_pair))
            max_merges -= 1
            yield pair

    def _update_pair_counts(self, index: int, sign: int) -> set[Pair]:
        pairs = list(pairwise(self.sequences[index]))
        for pair in pairs:
            self._pairs[pair] += sign * self._counts[index]
            if sign > 0:
                self._sequences_by_pair[pair].add(index)
        return set(pairs)


def _apply_merge(sequence: TokenSequence, pair: Pair) -> TokenSequence:
    merged: list[bytes] = []
    for token in sequence:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return tuple(merged)


END_OF_TEXT = "<|end_of_text|>"

# Byte-level BPE maps printable bytes to themselves, and the other bytes to code points from 256.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_REMAPPED_BYTES = {
    byte: 256 + rank for rank, byte in enumerate(value for value in range(256) if value not in _PRINTABLE_BYTES)
}


def _format_token(token: bytes) -> str:
    return token.decode("latin-1").translate(_REMAPPED_BYTES)


def build_tokenizer_files(merges: Sequence[Pair], chat_format: ChatFormat) -> tuple[dict[str, bytes], int]:
    """Return the file contents by name, and the vocabulary size."""
    special = [END_OF_TEXT, *chat_format.special_tokens]
    ordinary = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
    tokens = list(dict.fromkeys([*special, *map(_format_token, ordinary)]))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (r"\p{N}+", r"(?=(\d{3})+(?!\d))")
    ]
    token_flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token, **token_flags, "special": True} for token_id, token in enumerate(special)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: token_id for token_id, token in enumerate(tokens)},
            "merges": [list(map(_format_token, pair)) for pair in merges],
        },
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_OF_TEXT,
        "eos_token": END_OF_TEXT,
        "add_bos_token": False,
        "clean_up_tokenization_spaces": False,
    }
    files = {
        "tokenizer.json": format_json(tokenizer),
        "tokenizer_config.json": format_json(config),
        "chat_template.jinja": chat_format.chat_template.encode(),
    }
    return files, len(tokens)
