"""A file of the wrong kind gets an error that names the right command."""

import json

import pytest

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.formats.file_kinds import FileKind, describe_wrong_kind, explain_wrong_kind
from samebits._verify.storage.base import MemorySource
from tests.support import records
from tests.support.cli import ROOT, run_samebits
from tests.support.raw import encode_gguf, encode_safetensors

RELEASE = ROOT / "pinned" / "releases" / "smollm2"
MANIFEST = (RELEASE / "manifest.json").read_bytes()
NON_MANIFESTS = {
    "model.gguf": (encode_gguf(), FileKind.MODEL, "derives"),
    "model.safetensors": (encode_safetensors({"__metadata__": {}}), FileKind.MODEL, "manifest"),
    "recipe.toml": ((RELEASE / "recipe.toml").read_bytes(), FileKind.RECIPE, "reproduce"),
    "unversioned.toml": (b'name = "a"\r\n[steps.b]\r\n', FileKind.RECIPE, "reproduce"),
    "ledger.jsonl": (b'{"format": "samebits-ledger/1"}\n{"step": 1}\n', FileKind.LEDGER, "replay"),
    "evidence.json": ((RELEASE / "evidence/fidelity-q8_0.json").read_bytes(), FileKind.EVIDENCE, "verify"),
    "bakeoff.json": (json.dumps(records.make_bakeoff()).encode(), FileKind.BAKEOFF_RECORD, "audit"),
    "train.log": (records.make_cluster_log().encode(), FileKind.TRAINING_LOG, "audit"),
    "utf-16.log": (records.make_cluster_log().encode("utf-16"), FileKind.TRAINING_LOG, "audit"),
}


@pytest.mark.parametrize("name", NON_MANIFESTS)
def test_verify_names_the_command_for_another_kind(tmp_path, name):
    content, kind, command = NON_MANIFESTS[name]
    (tmp_path / name).write_bytes(content)
    result = run_samebits("verify", tmp_path / name)
    assert (result.exit_code, kind in result.stderr, f"`samebits {command}" in result.stderr) == (2, True, True)
    assert describe_wrong_kind(content, kind) is None


def test_model_reader_names_the_command_for_a_manifest(tmp_path):
    (path := tmp_path / "manifest.json").write_bytes(MANIFEST)
    result = run_samebits("reorder", path, tmp_path / "ordered.gguf")
    assert (result.exit_code, FileKind.MANIFEST in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (MANIFEST[:500], SamebitsError()),
        (b"unknown", SamebitsError()),
        (b"", SamebitsError()),
        (b"GGUF", Unavailable()),
    ],
    ids=["expected kind", "unknown kind", "empty", "other cause"],
)
def test_original_error_is_kept(content, error):
    with pytest.raises(SamebitsError) as raised, explain_wrong_kind(MemorySource("file", content), FileKind.MANIFEST):
        raise error
    assert raised.value is error


@pytest.mark.parametrize(
    ("content", "detail"), [(NON_MANIFESTS["recipe.toml"][0], "reproduce"), (b"text", "directory")]
)
def test_manifest_command_rejects_a_file(tmp_path, content, detail):
    (tmp_path / "input").write_bytes(content)
    result = run_samebits("manifest", tmp_path / "input", "-o", tmp_path / "manifest.json")
    assert (result.exit_code, detail in result.stderr) == (2, True)
