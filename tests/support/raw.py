"""Encoders for GGUF and safetensors bytes, for files that no library would write."""

import json
import struct

UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9


def encode_string(content):
    content = content.encode() if isinstance(content, str) else content
    return struct.pack("<Q", len(content)) + content


def encode_field(name, type_id, value):
    return encode_string(name) + struct.pack("<I", type_id) + value


def encode_array(type_id, count, entries=b""):
    return struct.pack("<IQ", type_id, count) + entries


def encode_tensor_info(name, shape, type_id=0, offset=0):
    return encode_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset)


def encode_gguf(keys=(), entries=(), data=b"", *, version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys))))
    header += b"".join([*keys, *entries])
    return header + bytes(-len(header) % 32) + data


def encode_safetensors(header, data=b"", *, remainder=0):
    """Encode a file whose header length modulo 8 is `remainder`."""
    content = header if isinstance(header, bytes) else json.dumps(header).encode()
    content += b" " * ((remainder - len(content)) % 8)
    return struct.pack("<Q", len(content)) + content + data
