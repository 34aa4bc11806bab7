from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import VALID_FILES, check_invariants


@pytest.mark.parametrize("file_format", VALID_FILES)
def test_seed_input_and_past_crashes(file_format):
    crash_paths = Path(__file__).with_name("found").glob(f"{file_format}-*")
    for content in (VALID_FILES[file_format], *(path.read_bytes() for path in crash_paths)):
        check_invariants(file_format, content)


@pytest.mark.parametrize("file_format", VALID_FILES)
def test_detects_every_bit_flip_and_truncation(file_format):
    valid_content = VALID_FILES[file_format]
    for offset, byte in enumerate(valid_content):
        check_invariants(file_format, valid_content[:offset])
        check_invariants(
            file_format, valid_content[:offset] + bytes([byte ^ 1 << offset % 8]) + valid_content[offset + 1 :]
        )


@settings(max_examples=200)
@given(st.sampled_from(list(VALID_FILES)), st.integers(0, 700), st.integers(0, 8), st.binary(max_size=8))
def test_any_splice_is_parsed_or_rejected(file_format, start, length, inserted):
    valid_content = VALID_FILES[file_format]
    check_invariants(file_format, valid_content[:start] + inserted + valid_content[start + length :])
