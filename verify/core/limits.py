"""Size limits for untrusted files. Each is several times what the largest published models need."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True)
class Limits:
    """Inclusive upper bounds. A file that exceeds one is rejected."""

    gguf_header_bytes: int = 64 * MIB
    safetensors_header_bytes: int = 96 * MIB
    """Just above the 100,000,000 bytes that the safetensors library accepts."""
    safetensors_tensors: int = 1_000_000
    """Also limits metadata keys. Each expert has its own tensors: one published shard has 124,468."""
    fields: int = 10_000
    """Keys in a GGUF header."""
    tensors: int = 50_000
    """Tensors in a GGUF, which stores all experts of a projection as one tensor."""
    dimensions: int = 8
    name_bytes: int = 65_535
    text_bytes: int = 4 * MIB
    """Total size of the names, and of the values that are recorded in full, in one GGUF header."""
    array_entries: int = 3_000_000
    """Total count of the strings and arrays nested in arrays, in one GGUF header."""
    array_nesting: int = 8
    manifest_bytes: int = 512 * MIB
    """A tensor record takes about 250 bytes, so this allows twice `safetensors_tensors`."""
    evidence_bytes: int = 64 * MIB
    ledger_bytes: int = 1024 * MIB
    examples_bytes: int = 1024 * MIB
    example_characters: int = 16_000_000
    """The length of one conversation's line in an examples file."""
    recipe_bytes: int = 4 * MIB


LIMITS = Limits()
