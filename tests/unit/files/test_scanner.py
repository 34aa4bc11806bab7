"""A scan gives the same digests for any chunk boundaries and thread schedule."""

import hashlib
import random
from unittest.mock import patch

from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from samebits._verify.files import scanner
from samebits._verify.storage.base import MemorySource
from tests.support.raw import encode_gguf, encode_tensor_info

CONTENT = random.Random(0).randbytes(2_500_000)


@given(st.lists(st.booleans(), min_size=3, max_size=3))
def test_digests_are_correct_when_idle_cores_change_during_a_scan(is_busy):
    class ContendedSource(MemorySource):
        def read(self, offset, length):
            (scanner._active_scans.add if is_busy[offset >> 20] else scanner._active_scans.discard)("another")
            return super().read(offset, length)

    with patch.object(scanner, "count_usable_cores", lambda: 2), patch.object(scanner, "_active_scans", set()):
        record = scanner.scan_file(ContendedSource("file", CONTENT), None).record
    assert (record.sha256, record.blake3) == (hashlib.sha256(CONTENT).hexdigest(), blake3(CONTENT).hexdigest())


def test_tensors_and_gaps_are_hashed_across_chunk_boundaries():
    # The first tensor and the gap after it each span a chunk boundary. The gap's last byte is its only nonzero one.
    first, gap, last, trailer = CONTENT[:400_000], bytes(1_199_999) + b"x", CONTENT[-32:], bytes(7)
    table = [
        encode_tensor_info("last", [8], 0, 1_600_000),
        encode_tensor_info("empty", [0], 0, 1_600_000),
        encode_tensor_info("first", [100_000]),
    ]
    source = MemorySource("model.gguf", encode_gguf([], table, first + gap + last + trailer))
    contents = scanner.build_file_record(source, source.name).contents
    assert [tensor.blake3 for tensor in contents.tensors] == [blake3(data).hexdigest() for data in (last, b"", first)]
    assert contents.nonzero_padding == {"after tensor first": blake3(gap).hexdigest()}
