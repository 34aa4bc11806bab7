"""The decoding policy for text files that users supply."""

import json
from typing import Literal


def decode_text(content: bytes, errors: Literal["strict", "replace"] = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Line endings are preserved.

    Invalid bytes raise UnicodeDecodeError. Pass `errors="replace"` for a file that may be truncated within
    a character, or is only being identified.
    """
    return content.decode(json.detect_encoding(content), errors)
