"""Compares samebits' GGUF parser with the `gguf` package."""

import hashlib

import gguf

from samebits._verify.formats.gguf import read_full_value
from samebits._verify.formats.header import PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.storage.base import MemorySource


def assert_matches_gguf_package(path):
    prefix = PrefixBuffer(MemorySource(path.name, path.read_bytes()))
    header, reference = read_header(prefix, "gguf"), gguf.GGUFReader(path)
    fields = [field for field in reference.fields.values() if not field.name.startswith("GGUF.")]
    assert [field.key for field in header.fields] == [field.name for field in fields]
    for actual, expected in zip(header.fields, fields, strict=True):
        assert actual.type == " of ".join(value_type.name.lower() for value_type in expected.types)
        is_text = expected.types[-1] == gguf.GGUFValueType.STRING
        entries = [expected.parts[n].tobytes() if is_text else expected.parts[n].item() for n in expected.data]
        is_array = actual.type.startswith("array")
        assert read_full_value(prefix, header, actual.key) == (entries if is_array else entries[0])
        if actual.sha256:
            assert actual.length == len(entries)
            assert actual.sha256 == hashlib.sha256(b"".join(part.tobytes() for part in expected.parts[5:])).hexdigest()
        else:
            assert actual.value == expected.contents()
    assert header.version == reference.fields["GGUF.version"].contents()
    assert (header.alignment, header.data_offset) == (reference.alignment, reference.data_offset)
    assert [
        (tensor.name, tensor.type, list(tensor.shape), header.data_offset + tensor.offset, tensor.size)
        for tensor in header.tensors
    ] == [
        (tensor.name, tensor.tensor_type.name, tensor.shape.tolist(), tensor.data_offset, tensor.n_bytes)
        for tensor in reference.tensors
    ]
