"""`verify --digest blake3`."""

import os

import numpy as np
import pytest
from blake3 import blake3

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.files import scanner
from samebits._verify.storage import local
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256, flip_bit, write_gguf
from tests.support.recipes import replace_in_file

MODEL = "model.gguf"


@pytest.fixture
def directory(tmp_path):
    tensors = {name: np.arange(50_000, dtype=np.float32) for name in ("first", "second")}
    write_gguf(tmp_path / MODEL, tensors, {"general.name": "Model"})
    (tmp_path / "empty.txt").touch()
    assert run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json").exit_code == 0
    return tmp_path


def verify_by_blake3(*arguments):
    return run_samebits("verify", *arguments, "--digest", "blake3", "--json")


def test_chunks_cover_the_file_once(directory, monkeypatch):
    monkeypatch.setattr(scanner, "_PARALLEL_HASH_CHUNK_BYTES", 4099)
    with local.LocalFile(directory / MODEL) as source:
        digest = scanner.compute_digest(source, blake3(max_threads=2))
    assert digest == blake3((directory / MODEL).read_bytes()).hexdigest()


def test_file_truncated_during_hashing_is_an_error(directory, monkeypatch):
    class TruncatingHasher:
        def update(self, chunk):
            os.truncate(directory / MODEL, 0)
            blake3(chunk)

    monkeypatch.setattr(scanner, "_PARALLEL_HASH_CHUNK_BYTES", 4099)
    with local.LocalFile(directory / MODEL) as source, pytest.raises(SamebitsError, match=MODEL):
        scanner.compute_digest(source, TruncatingHasher())


def test_sha256_and_tensors_are_not_reported_as_passed(directory):
    outcome = verify_by_blake3(directory)
    passed = {code for _, code in outcome.get_codes("ok")}
    assert (outcome.exit_code, {FileCode.BLAKE3, FileCode.SIZE, FileCode.KEY} <= passed) == (0, True)
    assert not passed & {FileCode.SHA256, FileCode.TENSOR}
    assert {code for _, code in outcome.get_codes("note")} == {VerifyCode.SCOPE}


def test_bit_flip_is_traced_to_its_tensor(directory):
    flip_bit(directory / MODEL, 300_000)
    outcome = verify_by_blake3(directory)
    assert outcome.get_targets() == {
        (MODEL, FileCode.SHA256, None),
        (MODEL, FileCode.BLAKE3, None),
        (MODEL, FileCode.TENSOR, "second"),
    }


def test_wrong_field_in_manifest_is_a_mismatch(directory):
    replace_in_file(directory / "manifest.json", '"Model"', '"Other"')
    assert verify_by_blake3(directory).get_targets() == {(MODEL, FileCode.KEY, "general.name")}


def test_renamed_file_is_identified_by_blake3(directory):
    outcome = verify_by_blake3(directory, "--files", (directory / MODEL).rename(directory / "renamed"))
    assert (outcome.exit_code, (MODEL, FileCode.BLAKE3) in outcome.get_codes("ok")) == (0, True)


def test_falls_back_to_sha256_with_a_note(directory):
    (directory / "SHA256SUMS").write_text(f"{compute_sha256(directory / MODEL)}  {MODEL}\n")
    outcome = verify_by_blake3(directory / "SHA256SUMS")
    assert (outcome.exit_code, outcome.get_codes("ok")) == (0, {(MODEL, FileCode.SHA256)})
    assert ("SHA256SUMS", VerifyCode.SCOPE) in outcome.get_codes("note")
