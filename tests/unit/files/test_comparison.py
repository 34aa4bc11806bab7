"""`verify` locates each difference between a model file and its record."""

import json
import random

import blake3
import gguf
import numpy as np
from safetensors.numpy import save_file

import samebits as api
from samebits._verify.core.codes.files import FileCode
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256, flip_bit, write_gguf

FIELDS = {"general.name": "näme", "flag": True, "zero": 0.0, "few": [1, 2], "many": [f"t{n}" for n in range(20)]}
TENSORS = {"token_embd.weight": np.ones((2, 3), np.float32), "blk.0.attn_q.weight": np.zeros(5, np.float16)}


def record_directory(directory):
    assert run_samebits("manifest", directory, "-o", directory / "manifest.json").exit_code == 0
    return directory / "manifest.json"


def describe_mismatches(manifest):
    report = api.verify(manifest)
    assert report.verdict == "mismatch"
    mismatches = [check for check in report.checks if check.status == "mismatch"]
    file_digests = (FileCode.SHA256, FileCode.BLAKE3)
    return " ".join(
        f"{check.code} {check.target} {check.actual}" for check in mismatches if check.code not in file_digests
    )


def map_bytes_to_entries(path):
    """Return the key or tensor name at each byte offset, according to the `gguf` package."""
    reader, entry_names = gguf.GGUFReader(path), {}
    parts = [*list(reader.fields.values())[3:], *(tensor.field for tensor in reader.tensors)]
    for field in parts:
        entry_names |= dict.fromkeys(
            range(field.offset, field.offset + sum(part.nbytes for part in field.parts)), field.name
        )
    for tensor in reader.tensors:
        entry_names |= dict.fromkeys(range(tensor.data_offset, tensor.data_offset + tensor.n_bytes), tensor.name)
    return entry_names


def test_bit_flip_at_any_gguf_offset_names_its_key_or_tensor(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", TENSORS, FIELDS)
    manifest, entry_names = record_directory(tmp_path), map_bytes_to_entries(path)
    for offset in range(path.stat().st_size):
        for bit in (0, 1 + offset % 7):
            flip_bit(path, offset, bit)
            description = describe_mismatches(manifest)
            flip_bit(path, offset, bit)
            # The other offsets are the first 24 bytes of the file, and padding.
            assert entry_names.get(offset, "" if offset < 24 else FileCode.PADDING) in description and description, (
                offset,
                bit,
            )


def test_bit_flip_at_any_safetensors_offset_is_a_mismatch(tmp_path):
    save_file(TENSORS, path := tmp_path / "model.safetensors", {"format": "pt"})
    manifest, size, rng = record_directory(tmp_path), path.stat().st_size, random.Random(0)
    for offset in range(size):
        flip_bit(path, offset, bit := rng.randrange(8))
        description = describe_mismatches(manifest)
        flip_bit(path, offset, bit)
        expected = "blk.0.attn_q.weight" if offset >= size - 10 else "token_embd.weight" if offset >= size - 34 else ""
        assert expected in description and description, (offset, bit)


def test_reports_exactly_the_changed_entries(tmp_path):
    write_gguf(tmp_path / "model.gguf", TENSORS | {"removed": np.ones(8, np.float32)}, FIELDS)
    manifest = record_directory(tmp_path)
    tensors = TENSORS | {"token_embd.weight": np.zeros((2, 3), np.float32), "added": np.ones(8, np.float32)}
    write_gguf(tmp_path / "model.gguf", tensors, FIELDS | {"general.name": "nämo", "few": [1, 3]})
    outcome = run_samebits("verify", manifest, "--json")
    assert {(code, target) for _, code, target in outcome.get_targets()} == {
        (FileCode.SHA256, None),
        (FileCode.BLAKE3, None),
        *((FileCode.KEY, key) for key in ("general.name", "few")),
        *((FileCode.TENSOR, name) for name in ("token_embd.weight", "removed", "added")),
    }
    check = next(check for check in outcome.get_checks("mismatch") if check["target"] == "general.name")
    assert (outcome.exit_code, check["subject"], check["expected"], check["actual"]) == (
        1,
        "model.gguf",
        "näme",
        "nämo",
    )


def test_reordering_is_reported_as_order_mismatch(tmp_path):
    write_gguf(tmp_path / "model.gguf", TENSORS, FIELDS)
    manifest = record_directory(tmp_path)
    write_gguf(tmp_path / "model.gguf", dict(reversed(TENSORS.items())), dict(reversed(FIELDS.items())))
    codes = {code for _, code in run_samebits("verify", manifest, "--json").get_codes()}
    assert {FileCode.TENSOR_ORDER, FileCode.KEY_ORDER, FileCode.BLOCK_ORDER} <= codes
    assert FileCode.KEY not in codes


def test_record_matches_reference_libraries(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", TENSORS, FIELDS)
    record = json.loads(record_directory(tmp_path).read_text())["files"]["model.gguf"]
    assert (record["sha256"], record["blake3"]) == (compute_sha256(path), blake3.blake3(path.read_bytes()).hexdigest())
    contents = record["contents"]
    for recorded, reference in zip(contents["tensors"], gguf.GGUFReader(path).tensors, strict=True):
        assert (recorded["name"], recorded["shape"], recorded["type"]) == (
            reference.name,
            reference.shape.tolist(),
            reference.tensor_type.name,
        )
        assert contents["data_offset"] + recorded["offset"] == reference.data_offset
        assert recorded["blake3"] == blake3.blake3(reference.data.tobytes()).hexdigest()
    fields = {field.pop("key"): field for field in contents["fields"]}
    assert fields["few"] == {"type": "array of int32", "value": [1, 2]}
    assert (fields["many"]["length"], "value" in fields["many"]) == (20, False)


def test_empty_manifest_is_incomplete(tmp_path):
    (tmp_path / "m.json").write_text('{"format": "samebits-manifest/1", "name": "empty", "samebits": "0.1.0"}')
    assert run_samebits("verify", tmp_path / "m.json").exit_code == 3
