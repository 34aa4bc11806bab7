"""Tokenize conversations and locate the assistant's replies."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.data.tokenizer import Tokenizer
from samebits._verify.inference.chat_formats.conversation import ChatFormat, Conversation


class ReplySpan(NamedTuple):
    """The turn and token indices of one reply, which is a run of consecutive assistant turns."""

    turns: range
    tokens: range


class ConversationEncoder(Tokenizer):
    """A tokenizer with a chat format."""

    def __init__(self, model: Path, chat_format: ChatFormat) -> None:
        super().__init__(model)
        self.chat_format = chat_format

    def get_marker_id(self, text: str) -> int:
        if (token := self._tokenizer.token_to_id(text)) is None:
            raise SamebitsError(f"the tokenizer of `{self._directory.name}` lacks the chat format's token {text}")
        return int(token)

    def get_terminator_ids(self) -> tuple[int, int]:
        return self.get_marker_id(self.chat_format.end_of_message), self.get_marker_id(self.chat_format.end_of_turn)

    def encode_text(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode_tokens(self, tokens: Sequence[int]) -> list[str]:
        return [self._tokenizer.decode([token], skip_special_tokens=False) for token in tokens]

    def encode_conversation(self, conversation: Conversation) -> tuple[list[int], list[ReplySpan]]:
        """Return the tokens and the spans of the unmasked replies. Each terminator must be a single token."""
        self.get_terminator_ids()
        encoded = self._tokenizer.encode(self.chat_format.render(conversation))
        # Tokens that the tokenizer adds, such as BOS, have no offset in the text.
        starts = list(accumulate((start if end else -1 for start, end in encoded.offsets), max))
        spans = [
            ReplySpan(turns, range(bisect_left(starts, first), bisect_left(starts, last) + 1))
            for turns, first, last in self._iter_reply_offsets(conversation)
            if not conversation.turns[turns.start].masked
        ]
        return list(encoded.ids), spans

    def _iter_reply_offsets(self, conversation: Conversation) -> Iterator[tuple[range, int, int]]:
        """Yield each reply's turn indices, its start offset, and the offset of its last terminator."""
        turns, pieces = conversation.turns, self.chat_format.render_turns(conversation)
        preamble_length = len(self.chat_format.render_preamble(conversation))
        bounds = list(accumulate((len("".join(piece)) for piece in pieces), initial=preamble_length))
        for start in conversation.find_reply_starts():
            stop = next((index for index in range(start, len(turns)) if not turns[index].is_assistant), len(turns))
            last = bounds[stop] - len(pieces[stop - 1].terminator)
            yield range(start, stop), bounds[start] + len(self.chat_format.generation_prompt), last
