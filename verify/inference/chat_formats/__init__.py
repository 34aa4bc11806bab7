"""Chat formats: how a conversation is rendered for a model, and how its reply is parsed."""

from typing import Annotated

from samebits._pinned.common.validation import build_choice_validator
from samebits._verify.inference.chat_formats.conversation import ChatFormat
from samebits._verify.inference.chat_formats.muse import MuseFormat

_CHAT_FORMATS: dict[str, ChatFormat] = {"muse": MuseFormat()}
FormatName = Annotated[str, build_choice_validator(_CHAT_FORMATS)]


def get_chat_format(name: FormatName) -> ChatFormat:
    """Return the chat format that a recipe selects with `name`."""
    return _CHAT_FORMATS[name]
