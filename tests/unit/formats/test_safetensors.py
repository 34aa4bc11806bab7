import json

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save

from samebits._verify.formats.header import CorruptHeaderError, PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.storage.base import MemorySource
from tests.support.raw import encode_safetensors

TENSOR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def parse_header(content):
    return read_header(PrefixBuffer(MemorySource("m.safetensors", content)), "safetensors")


@pytest.mark.parametrize(
    "content",
    [
        save({"größe": np.ones((2, 3), "f2"), "none": np.ones(0, "f4"), "one": np.array(7, "i8")}, {"é": "😀"}),
        encode_safetensors({"a": TENSOR}, bytes(range(8)), remainder=3),
    ],
    ids=["as the package writes it", "with an unaligned header"],
)
def test_tensors_match_safetensors_package(content):
    header = parse_header(content)
    data = content[header.data_offset :]
    assert {
        tensor.name: {
            "dtype": tensor.type,
            "shape": list(tensor.shape),
            "data": data[tensor.offset : tensor.offset + tensor.size],
        }
        for tensor in header.tensors
    } == dict(safetensors.deserialize(content))


def test_json_text_in_metadata_counts_as_one_string():
    tags = json.dumps({f"tag {n}": n for n in range(320_000)}, separators=(",", ":"))
    assert parse_header(save({"a": np.ones(1, "f4")}, {"tags": tags})).get_value("tags") == tags


@pytest.mark.parametrize(
    ("header", "detail"),
    [
        (b'{"a": 1, "a": 2}', "key 'a'"),
        ({"a": TENSOR, "b": TENSOR}, "a and b"),
        ({"a": TENSOR | {"data_offsets": [8, 0]}}, "tensor a"),
        ({"a": TENSOR | {"shape": [-1]}}, "tensor a"),
        ({"__metadata__": {"steps": 5}}, "__metadata__"),
        ([TENSOR], "JSON object"),
    ],
)
def test_rejects_invalid_header(header, detail):
    with pytest.raises(CorruptHeaderError, match=detail):
        parse_header(encode_safetensors(header, bytes(8)))
