"""The decoding policy for text files."""

import pytest

from samebits._verify.core.encoding import decode_text

TEXT = "size: größe\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_detects_encoding(encoding):
    assert decode_text(TEXT.encode(encoding)) == TEXT


def test_invalid_bytes_are_replaced_only_on_request():
    truncated = "größe".encode()[:3]
    assert decode_text(truncated, "replace") == "gr\ufffd"
    with pytest.raises(UnicodeDecodeError):
        decode_text(truncated)
