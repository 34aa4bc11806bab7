import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.formats.imatrix import read_imatrix
from samebits._verify.storage.base import MemorySource
from tests.support.models import write_gguf
from tests.support.quants import convert_to_dat, generate_weights, write_imatrix, write_source


def parse_imatrix(content):
    return read_imatrix(MemorySource("imatrix.dat", content))


def build_dat(calls, *values):
    return struct.pack(f"<ii1sii{len(values)}f", 1, 1, b"w", calls, len(values), *values)


def test_sums_are_divided_by_each_experts_count(tmp_path):
    tensors = {"w.in_sum2": np.float32([[6, 9], [0, 0], [3, 6]]), "w.counts": np.float32([[3], [0], [2.5]])}
    assert parse_imatrix(write_gguf(tmp_path / "i.gguf", tensors).read_bytes())["w"].tolist() == [
        [2, 3],
        [1, 1],
        [1, 2],
    ]


def test_dat_sums_are_divided_by_call_count():
    assert parse_imatrix(build_dat(4, 2, 10))["w"].tolist() == [[0.5, 2.5]]
    assert parse_imatrix(build_dat(0, 2, 10))["w"].tolist() == [[2, 10]]


def test_gguf_and_dat_formats_agree(tmp_path):
    tensors = generate_weights()
    gguf_path = write_imatrix(tmp_path / "imatrix.gguf", tensors)
    dat_values = parse_imatrix(convert_to_dat(gguf_path, write_source(tmp_path / "model.gguf", tensors)).read_bytes())
    expected = parse_imatrix(gguf_path.read_bytes())
    assert dat_values.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(dat_values[name].ravel(), values.ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "detail"),
    [
        (build_dat(1, 1, float("nan")), " w .*NaN"),
        (build_dat(1, 1, -1), "negative"),
        (build_dat(1, 1, 2)[:-1], "entry 1 of 1"),
        (struct.pack("<ii", 1, 2**31 - 1), "entry 1 of 1"),
        (struct.pack("<ii", 1, -5), "entry 1 of 1"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "empty"),
    ],
)
def test_rejects_invalid_file(content, detail):
    with pytest.raises(SamebitsError, match=f"imatrix.dat: .*{detail}"):
        parse_imatrix(content)


@given(st.integers(0, 24), st.binary(max_size=8))
def test_corrupt_input_is_rejected_or_gives_finite_nonnegative_values(offset, replacement):
    content = build_dat(2, 1, 2, 3)
    with suppress(SamebitsError):
        for values in parse_imatrix(content[:offset] + replacement + content[offset + len(replacement) :]).values():
            assert np.isfinite(values).all() and (values >= 0).all()
