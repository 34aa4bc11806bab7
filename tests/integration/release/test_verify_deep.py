"""`verify --deep` and `--sample` check the files that the manifest lists, local or remote."""

import json
import shutil

import pytest

from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.verification import VerifyCode
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.models import flip_bit

QUANT = "tiny-Q8_0.gguf"


def get_deep_subjects(outcome):
    return {check["subject"] for check in outcome.get_checks("ok") if check["depth"] == "deep"}


def test_deep_checks_download_each_file_once(released, tmp_path):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        outcome = run_samebits(
            "verify",
            released.manifest,
            "--files",
            hub.publish("acme/tiny", released.output_directory),
            "--deep",
            "--json",
        )
    assert (outcome.exit_code, get_deep_subjects(outcome) >= {QUANT, "gate q8_0", "gate mix"}) == (0, True)
    assert (QUANT, FileCode.SHA256) in outcome.get_codes("ok")
    assert hub.bytes_sent < 1.1 * sum(path.stat().st_size for path in released.output_directory.rglob("*"))


def test_sample_is_repeatable_and_labeled_spot_checked(released):
    arguments = ["verify", released.manifest, "--files", released.output_directory, "--sample", 20, "--seed", 7]
    outcome = run_samebits(*arguments, "--json")
    assert (outcome.exit_code, QUANT in get_deep_subjects(outcome)) == (0, True)
    assert run_samebits(*arguments, "--json").json == outcome.json
    assert "spot-checked" in run_samebits(*arguments).stdout.splitlines()[-1]


def test_skips_deep_checks_after_digest_mismatch(released):
    """The quant still derives, since only its padding has changed."""
    contents = json.loads(released.manifest.read_text())["files"][QUANT]["contents"]
    flip_bit(released.output_directory / QUANT, contents["data_offset"] - 1)
    outcome = run_samebits("verify", released.output_directory, "--deep", "--json")
    assert (outcome.exit_code, get_deep_subjects(outcome)) == (1, set())
    assert outcome.get_codes("unchecked") == {("tiny", VerifyCode.DEEP_SKIPPED)}


def test_copy_beside_manifest_does_not_replace_missing_model(released):
    shutil.move(released.output_directory / QUANT, released.manifest.parent)
    flip_bit(released.manifest.with_name(QUANT), 100_000)
    outcome = run_samebits("verify", released.manifest, "--files", released.output_directory, "--deep", "--json")
    assert outcome.exit_code == 3
    assert not get_deep_subjects(outcome) & {QUANT, "gate q8_0"}


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--seed", 1], "--sample"),
        (["--attestation", "x"], "--key"),
        (["--deep", "--files", "{out}/" + QUANT], "--deep"),
        (["--deep", "--llama-cpp", "b1"], "b1"),
    ],
)
def test_rejects_inconsistent_options(released, options, expected_text):
    outcome = run_samebits(
        "verify", released.output_directory, *(str(option).format(out=released.output_directory) for option in options)
    )
    assert (outcome.exit_code, expected_text in outcome.stderr) == (2, True)
