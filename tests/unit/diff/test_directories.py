"""Comparisons of directories and sharded models, local and on the Hub."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from samebits._verify.core.codes.diff import CauseCode, DiffCode
from samebits._verify.core.codes.files import FileCode
from tests.support.cli import run_samebits
from tests.support.differences import get_content_code, get_mismatches, run_diff
from tests.support.models import flip_bit, write_llama


@pytest.fixture
def directories(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


def test_compares_directories_file_by_file(directories):
    directory_a, directory_b = directories
    for directory, end, binary in ((directory_a, "\n", b"\xff\0\1"), (directory_b, "\r\n", b"\xff\0\2")):
        write_llama(directory / "m.gguf")
        (directory / "notes.txt").write_bytes(f"one{end}two{end}".encode())
        (directory / "data.bin").write_bytes(binary)
    (directory_a / "config.json").write_text('{"a": 1, "b": 2}')
    (directory_b / "config.json").write_text('{"b": 2, "a": 1}')
    (directory_b / "extra.txt").touch()
    outcome = run_diff(directory_a, directory_b)
    assert outcome.get_codes() == {
        ("notes.txt", FileCode.SIZE),
        ("notes.txt", DiffCode.TEXT),
        ("config.json", DiffCode.TEXT),
        ("data.bin", DiffCode.BYTES),
        ("extra.txt", FileCode.PRESENCE),
    }
    assert get_mismatches(outcome)[DiffCode.BYTES, None] == (repr(b"\1"), repr(b"\2"))
    assert outcome.get_codes("note") == {
        ("notes.txt", CauseCode.LINE_ENDINGS),
        ("config.json", CauseCode.JSON_FORMATTING),
    }
    assert run_diff(directory_a, directory_a).exit_code == 0


def test_rejects_two_empty_directories(directories):
    assert run_diff(*directories).exit_code == 2


def test_any_shard_selects_entire_model(directories):
    directory_a, directory_b = directories
    unsharded = write_llama(directory_a / "m.gguf")
    write_llama(directory_b / "m.gguf", split_max_tensors=8)
    shards = sorted(directory_b.iterdir())
    outcome = run_diff(unsharded, shards[1])
    assert get_mismatches(outcome) == {(DiffCode.SHARDS, None): (1, 3)}
    assert get_content_code(outcome) == DiffCode.IDENTICAL_CONTENT
    assert get_content_code(run_diff(directory_a, directory_b)) == DiffCode.IDENTICAL_CONTENT

    copy = shutil.copytree(directory_b, directory_b.with_name("copy"))
    assert run_diff(shards[0], copy / shards[0].name).exit_code == 0
    flip_bit(shards[2], shards[2].stat().st_size - 1)
    assert (FileCode.TENSOR, "output.weight") in get_mismatches(run_diff(unsharded, shards[0]))
    assert run_diff(shards[0], copy / shards[0].name).get_targets() == {("shard 3", FileCode.TENSOR, "output.weight")}
    shards[2].unlink()
    assert run_diff(shards[0], copy / shards[0].name).exit_code == 3


def test_compares_resharded_safetensors_as_one_model(directories):
    directory_a, directory_b = directories
    x, y = np.ones(8, "f4"), np.arange(8, dtype="f4")
    save_file({"x": x, "y": y}, directory_a / "model.safetensors")
    save_file({"x": x}, directory_b / "model-00001-of-00002.safetensors")
    save_file({"y": y + 1}, directory_b / "model-00002-of-00002.safetensors")
    mismatches = get_mismatches(run_diff(directory_a, directory_b))
    assert [target for code, target in mismatches if code == FileCode.TENSOR] == ["y"]


def test_tensor_without_digest_is_unchecked(directories, tmp_path):
    for seed, directory in enumerate(directories):
        write_llama(directory / "m.gguf", seed=seed)
        run_samebits("manifest", directory, "-o", path := directory.with_suffix(".json"))
        path.write_text(re.sub(r'(?<=[0-9]), "blake3": "\w+"}', "}", path.read_text()))
    outcome = run_diff(tmp_path / "a.json", tmp_path / "b.json")
    assert outcome.exit_code == 1
    assert ("m.gguf", FileCode.TENSOR, "output.weight") in outcome.get_targets("unchecked")
    assert get_content_code(outcome) is None


def test_headers_only_skips_large_raw_files(directories):
    for directory in directories:
        (directory / "weights.bin").write_bytes(bytes(2 << 20))
    assert run_diff(*directories, "--headers").get_codes("unchecked") == {("weights.bin", DiffCode.DATA)}


def test_reports_hidden_files_except_metadata(directories):
    directory_a, directory_b = directories
    for directory in directories:
        (directory / "notes.txt").write_text("the same")
    run_samebits("manifest", directory_a, "-o", manifest := directory_a.with_name("manifest.json"))
    for name in (".hidden.py", ".gitattributes", ".DS_Store"):
        (directory_b / name).touch()
    for outcome in (
        run_diff(directory_a, directory_b),
        run_samebits("verify", manifest, "--files", directory_b, "--json"),
    ):
        (note,) = outcome.get_checks("note")
        assert outcome.exit_code == 0
        assert re.findall(r"\.hidden\.py|\.gitattributes|\.DS_Store", note["actual"]) == [".hidden.py"]
