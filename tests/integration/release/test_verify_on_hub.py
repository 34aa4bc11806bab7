"""`verify`, `manifest` and `reproduce` with the release on a Hub."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from samebits._pinned.fetch import retry
from samebits._verify.core.codes.diff import DiffCode
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.rebuild import RebuildCode
from samebits._verify.core.codes.verification import VerifyCode
from tests.support.cli import run_samebits
from tests.support.hub import ALWAYS, serve_loopback_hub
from tests.support.models import compute_sha256, flip_bit, write_gguf

MODEL = "model.gguf"
REPO = "hf://acme/model"


def write_model(path, template="{{ messages }}", columns=2048):
    tensors = {f"blk.{n}.ffn_up.weight": np.full((2048, columns), n, np.float32) for n in range(2)}
    return write_gguf(path, tensors, {"general.name": "Model", "tokenizer.chat_template": template})


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    write_model(directory / MODEL)
    (directory / "README.md").write_text("A model.\n")
    assert run_samebits("manifest", directory, "-o", directory / "manifest.json").exit_code == 0
    return directory


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "sleep", lambda _: None)
    with serve_loopback_hub(tmp_path / "hf") as hub:
        yield hub


def get_scope_notes(outcome):
    return " ".join(check["actual"] for check in outcome.get_checks("note") if check["code"] == VerifyCode.SCOPE)


def test_without_download_only_header_checks_pass(hub, directory):
    outcome = run_samebits("verify", hub.publish("acme/model", directory), "--json")
    passed = {code for subject, code in outcome.get_codes("ok") if subject == MODEL}
    assert outcome.exit_code == 0
    assert passed >= {FileCode.SIZE, FileCode.HUB_SHA256, FileCode.KEY, FileCode.TENSOR_TABLE}
    assert (MODEL, FileCode.KEY, "tokenizer.chat_template") in outcome.get_targets("ok")
    assert not passed & {FileCode.SHA256, FileCode.BLAKE3, FileCode.TENSOR}
    assert {("README.md", FileCode.SHA256), ("README.md", FileCode.BLAKE3)} <= outcome.get_codes("ok")
    assert MODEL in get_scope_notes(outcome)
    assert hub.bytes_sent < 0.01 * (directory / MODEL).stat().st_size
    assert (len(hub.get_requests("api")), len(hub.get_requests("cdn"))) == (1, 1)


def test_conclusion_names_the_hub_as_digest_source(hub, directory):
    outcome = run_samebits("verify", directory, "--files", hub.publish("acme/model", directory))
    assert outcome.exit_code == 0
    assert "Hub" in outcome.stdout.splitlines()[-1]
    assert "verified" not in outcome.stdout


def test_changed_template_is_detected_from_the_header(hub, directory):
    write_model(directory / MODEL, template="{{ messagez }}")
    outcome = run_samebits("verify", hub.publish("acme/model", directory), "--json")
    assert (outcome.exit_code, outcome.get_targets()) == (
        1,
        {(MODEL, FileCode.HUB_SHA256, None), (MODEL, FileCode.KEY, "tokenizer.chat_template")},
    )


def test_download_reports_identical_weights(hub, directory):
    write_model(directory / MODEL, template="{{ messagez }}")
    note = (MODEL, DiffCode.IDENTICAL_WEIGHTS)
    assert note not in run_samebits("verify", hub.publish("acme/model", directory), "--json").get_codes("note")
    outcome = run_samebits("verify", REPO, "--download", "--json")
    assert (outcome.exit_code, note in outcome.get_codes("note")) == (1, True)


def test_changed_shape_is_detected_from_the_tensor_table(hub, directory):
    write_model(directory / MODEL, columns=1024)
    outcome = run_samebits("verify", hub.publish("acme/model", directory), "--json")
    assert {(MODEL, FileCode.SIZE, None), (MODEL, FileCode.TENSOR, "blk.1.ffn_up.weight")} <= outcome.get_targets()
    assert (MODEL, FileCode.TENSOR_TABLE) not in outcome.get_codes("ok")


def test_truncated_upload_is_a_mismatch(hub, directory):
    (directory / MODEL).write_bytes((directory / MODEL).read_bytes()[:-1000])
    outcome = run_samebits("verify", hub.publish("acme/model", directory), "--json")
    (error,) = (check["actual"] for check in outcome.get_checks("mismatch") if check["code"] == FileCode.STRUCTURE)
    assert "1,000" in error and "blk.1.ffn_up.weight" in error


def test_download_detects_wrong_hub_digest(hub, directory):
    hub.publish("acme/model", directory)
    flip_bit(directory / MODEL, 30_000_000)
    assert run_samebits("verify", REPO).exit_code == 0
    outcome = run_samebits("verify", REPO, "--download", "--json")
    assert outcome.get_targets() == {
        (MODEL, FileCode.SHA256, None),
        (MODEL, FileCode.BLAKE3, None),
        (MODEL, FileCode.TENSOR, "blk.1.ffn_up.weight"),
    }


@pytest.mark.parametrize("flags", [[], ["--download"]])
def test_transient_faults_do_not_change_the_report(hub, directory, flags):
    baseline = run_samebits("verify", hub.publish("acme/model", directory), *flags, "--json")
    hub.faults.hub_429, hub.faults.cdn_429, hub.faults.drop, hub.faults.ignore_range = 2, 2, 3, ALWAYS
    assert (baseline.exit_code, run_samebits("verify", REPO, *flags, "--json").json) == (0, baseline.json)
    assert hub.faults.hub_429 == hub.faults.cdn_429 == hub.faults.drop == 0


def test_cdn_etag_is_not_used_as_digest(hub, directory):
    with (directory / "large.bin").open("wb") as stream:
        stream.truncate(70_000_000)
    # The listed digest equals the CDN's ETag, so trusting the ETag would pass.
    (directory / "SHA256SUMS").write_text(f"{compute_sha256(directory / 'large.bin')[::-1]}  large.bin\n")
    hub.faults.bare_listing = hub.faults.no_linked_headers = True
    outcome = run_samebits("verify", hub.publish("acme/model", directory) + "/SHA256SUMS", "--json")
    assert (outcome.exit_code, outcome.get_codes("unchecked")) == (3, {("large.bin", FileCode.SHA256)})
    assert run_samebits("verify", f"{REPO}/SHA256SUMS", "--download").exit_code == 1


def test_unavailable_file_does_not_hide_a_mismatch(hub, directory):
    (directory / "README.md").write_text("B model.\n")
    hub.faults.cdn_429 = ALWAYS
    outcome = run_samebits("verify", hub.publish("acme/model", directory), "--json")
    assert (outcome.exit_code, outcome.get_codes("unchecked")) == (1, {(MODEL, FileCode.PRESENCE)})
    assert ("README.md", FileCode.SHA256) in outcome.get_codes()


def test_renamed_file_is_identified_by_hub_digest(hub, directory):
    hub.publish("datasets/acme/other", {"sub/renamed.gguf": directory / MODEL}, "v2")
    outcome = run_samebits("verify", directory, "--files", "hf://datasets/acme/other@v2/sub/renamed.gguf", "--json")
    assert (outcome.exit_code, (MODEL, FileCode.HUB_SHA256) in outcome.get_codes("ok")) == (0, True)


def test_cached_copy_is_hashed_in_full_with_a_note(hub, directory):
    hub.publish("acme/model", directory)
    cached = hf_hub_download("acme/model", MODEL)
    hub.reset_counts()
    outcome = run_samebits("verify", REPO, "--json")
    assert (outcome.exit_code, (MODEL, FileCode.SHA256) in outcome.get_codes("ok"), hub.get_requests("cdn")) == (
        0,
        True,
        [],
    )
    flip_bit(cached, 30_000_000)
    outcome = run_samebits("verify", REPO, "--json")
    assert (outcome.exit_code, (MODEL, FileCode.HUB_SHA256) in outcome.get_codes("ok")) == (1, True)
    assert MODEL in get_scope_notes(outcome)


def test_repository_and_directory_give_the_same_manifest(hub, directory, tmp_path):
    local = (directory / "manifest.json").rename(tmp_path / "local.json")
    assert run_samebits("manifest", hub.publish("acme/model", directory), "-o", tmp_path / "hub.json").exit_code == 0
    assert (tmp_path / "hub.json").read_bytes() == local.read_bytes()
    flip_bit(directory / MODEL, 30_000_000)
    outcome = run_samebits("manifest", REPO, "-o", tmp_path / "hub.json")
    assert (outcome.exit_code, compute_sha256(directory / MODEL) in outcome.stderr) == (2, True)


def test_gates_are_recomputed_from_evidence_on_the_hub(hub, released):
    outcome = run_samebits("verify", hub.publish("acme/tiny", released.output_directory), "--json")
    assert (outcome.exit_code, ("gate mix", GateCode.METRIC, "mean_kld") in outcome.get_targets("ok")) == (0, True)
    manifest = json.loads((released.output_directory / "manifest.json").read_text())
    manifest["gates"]["mix"]["metrics"]["mean_kld"] = 0.0
    (released.output_directory / "manifest.json").write_text(json.dumps(manifest))
    outcome = run_samebits("verify", hub.publish("acme/tiny", released.output_directory), "--json")
    assert ("gate mix", GateCode.METRIC, "mean_kld") in outcome.get_targets()


def test_evidence_may_be_local_with_models_on_the_hub(hub, released):
    hub.publish("acme/tiny", {path.name: path for path in released.output_directory.glob("*.gguf")})
    assert run_samebits("verify", released.manifest, "--files", "hf://acme/tiny").exit_code == 0


def test_unavailable_evidence_leaves_its_gate_unchecked(hub, released):
    hub.publish("acme/tiny", released.output_directory)
    hub.faults.wrong_range = ALWAYS
    outcome = run_samebits("verify", released.manifest, "--files", "hf://acme/tiny", "--json")
    assert (outcome.exit_code, ("gate mix", GateCode.METRIC) in outcome.get_codes("unchecked")) == (3, True)


def test_rebuild_continues_from_published_files_on_the_hub(hub, released, tmp_path):
    shutil.rmtree(released.cache / "store")
    address = hub.publish("acme/tiny", released.output_directory)
    arguments = ["--from", "mix", "--files", address, "--out", tmp_path / "again", "--json"]
    outcome = run_samebits("reproduce", released.recipe, *arguments)
    assert (outcome.exit_code, ("tiny-BF16.gguf", RebuildCode.REUSED) in outcome.get_codes("note")) == (0, True)
    assert compute_sha256(released.output_directory / "tiny-BF16.gguf") in str(hub.get_requests("cdn"))
