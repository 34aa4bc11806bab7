"""`verify` on local files."""

import json
import shutil

import pytest

import samebits as api
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.rebuild import RecipeCode
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.storage.local import OpenFile
from tests.support.cli import run_samebits
from tests.support.forging import save_manifest, update_sums
from tests.support.models import compute_sha256, flip_bit
from tests.support.recipes import replace_in_file


def verify_release(release, *options):
    return run_samebits("verify", release.output_directory / "manifest.json", "--json", *options)


def test_each_file_is_read_once(released, monkeypatch):
    read, counts = OpenFile.read, {}

    def count_read(self, offset, length):
        counts[self.name] = counts.get(self.name, 0) + length
        return read(self, offset, length)

    monkeypatch.setattr(OpenFile, "read", count_read)
    assert verify_release(released).exit_code == 0
    for name, record in json.loads(released.manifest.read_text())["files"].items():
        assert counts[str(released.output_directory / name)] == record["size"]


@pytest.mark.parametrize("metric", ["positions", "mean_kld", "top1", "margin_q", "top8"])
def test_edited_metric_is_a_mismatch(released, metric):
    manifest = json.loads(released.manifest.read_text())
    manifest["gates"]["q8_0"]["metrics"][metric] *= 0.999999
    save_manifest(released.output_directory, manifest)
    assert verify_release(released).get_targets() == {("gate q8_0", GateCode.METRIC, metric)}


def test_edited_verdict_is_a_mismatch_even_without_the_evidence(released):
    replace_in_file(released.output_directory / "manifest.json", '"verdict": "FAIL"', '"verdict": "PASS"')
    update_sums(released.output_directory)
    assert verify_release(released).get_codes() == {("gate mix", GateCode.VERDICT)}
    shutil.rmtree(released.output_directory / "evidence")
    assert verify_release(released).get_codes() == {("gate mix", GateCode.VERDICT)}


def test_relaxed_rule_is_a_mismatch(released):
    replace_in_file(released.output_directory / "manifest.json", '"verdict": "FAIL"', '"verdict": "PASS"')
    replace_in_file(released.output_directory / "manifest.json", "mean_kld <= 0.001", "mean_kld <= 1")
    update_sums(released.output_directory)
    assert verify_release(released).get_targets() == {("gate mix", RecipeCode.FIELD, "rule")}


def test_evidence_for_another_file_is_a_mismatch(released):
    manifest = json.loads(released.manifest.read_text())
    manifest["gates"]["q8_0"]["file"] = "tiny-IQ4_NL-mix.gguf"
    save_manifest(released.output_directory, manifest)
    assert verify_release(released).get_targets() == {
        ("gate q8_0", GateCode.MODEL_DIGEST, "tiny-IQ4_NL-mix.gguf"),
        ("gate q8_0", GateCode.STEP_INPUT, "file"),
    }


def test_file_that_is_no_step_output_is_a_mismatch(released):
    replace_in_file(
        released.output_directory / "manifest.json",
        compute_sha256(released.output_directory / "tiny-Q8_0.gguf"),
        "0" * 64,
    )
    update_sums(released.output_directory)
    assert verify_release(released).get_targets() == {
        ("tiny-Q8_0.gguf", VerifyCode.STEP_OUTPUT, "q8_0"),
        ("gate q8_0", GateCode.STEP_INPUT, "file"),
    }


def test_corrupt_evidence_is_a_mismatch(released):
    (released.output_directory / "evidence/mix.json").write_text("{")
    assert {("evidence/mix.json", FileCode.SHA256), ("gate mix", GateCode.EVIDENCE)} <= verify_release(
        released
    ).get_codes()


def test_absent_file_is_incomplete_and_mismatch_takes_precedence(released):
    (released.output_directory / "tiny-Q8_0.gguf").unlink()
    outcome = verify_release(released)
    assert (outcome.exit_code, outcome.get_codes("unchecked")) == (3, {("tiny-Q8_0.gguf", FileCode.PRESENCE)})
    flip_bit(released.output_directory / "tiny-BF16.gguf", 100_000)
    assert verify_release(released).exit_code == 1


def test_single_renamed_file_verifies(released, tmp_path):
    path = (released.output_directory / "tiny-Q8_0.gguf").rename(tmp_path / "download.gguf")
    outcome = verify_release(released, "--files", path)
    assert (outcome.exit_code, {subject for subject, _ in outcome.get_codes("ok")}) == (0, {"tiny-Q8_0.gguf"})
    flip_bit(path, path.stat().st_size - 1)
    assert ("tiny-Q8_0.gguf", FileCode.TENSOR, "output.weight") in verify_release(
        released, "--files", path
    ).get_targets()


def test_unlisted_model_is_noted(released):
    shutil.copy(released.output_directory / "tiny-Q8_0.gguf", released.output_directory / "extra.gguf")
    outcome = verify_release(released)
    assert (outcome.exit_code, ("extra.gguf", VerifyCode.UNLISTED_FILE) in outcome.get_codes("note")) == (0, True)
    assert api.verify(released.output_directory).success_label


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=str, parse_float=str)).encode(),
        lambda text: text.replace('"PASS"', '"pass"').encode(),
    ],
    ids=["Windows", "PowerShell", "sorted and minified", "numbers as text", "letter case"],
)
def test_reserialized_manifest_gives_the_same_checks(released, save):
    clean = verify_release(released)
    (released.output_directory / "saved.json").write_bytes(save(released.manifest.read_text()))
    outcome = run_samebits("verify", released.output_directory / "saved.json", "--json")
    assert (outcome.exit_code, outcome.get_targets("ok")) == (0, clean.get_targets("ok"))


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        ('"tiny-Q8_0.gguf": {', '"../tiny-Q8_0.gguf": {', "../tiny-Q8_0.gguf"),
        ("manifest/1", "manifest/2", "samebits-manifest/2"),
        ('"name": "tiny",', '"name": "tiny", "name": "other",', "'name'"),
        ('"gates"', '"gatse"', "'gates'"),
        ('"steps": {', '"steps": {,', "JSON"),
    ],
)
def test_unreadable_manifest_is_a_usage_error(released, old, new, detail):
    replace_in_file(released.output_directory / "manifest.json", old, new)
    outcome = verify_release(released)
    assert (outcome.exit_code, "manifest.json" in outcome.stderr, detail in outcome.stderr) == (2, True, True)
    assert outcome.json["verdict"] == "incomplete"


def test_manifest_command_rejects_corrupt_model_and_existing_output(released, tmp_path):
    for target in (released.manifest, released.output_directory / "tiny-Q8_0.gguf"):
        before = compute_sha256(target)
        assert (
            run_samebits("manifest", released.output_directory, "-o", target).exit_code,
            compute_sha256(target),
        ) == (2, before)
    (released.output_directory / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    outcome = run_samebits("manifest", released.output_directory, "-o", tmp_path / "m.json")
    assert (outcome.exit_code, "pointer.gguf" in outcome.stderr) == (2, True)


def test_does_not_write_through_symlink_in_output_directory(released, tmp_path):
    (external_directory := tmp_path / "elsewhere").mkdir()
    (output_directory := tmp_path / "again").mkdir()
    (output_directory / "evidence").symlink_to(external_directory)
    assert run_samebits("reproduce", released.recipe, "--out", output_directory).exit_code == 2
    assert not list(external_directory.iterdir())
