import json
import logging
import os
import pickle
import subprocess
import sys

import pytest

import samebits
from tests.support.cli import ROOT, run_samebits
from tests.support.models import flip_bit

FUNCTIONS = ["verify", "audit", "diff", "derives", "reproduce"]


def build_calls(release):
    q8_0, bf16, output_directory = (
        release.output_directory / name for name in ("tiny-Q8_0.gguf", "tiny-BF16.gguf", "../again")
    )
    return {
        "verify": (lambda: samebits.verify(release.output_directory), [release.output_directory]),
        "audit": (lambda: samebits.audit(release.manifest), [release.manifest]),
        "diff": (lambda: samebits.diff(q8_0, bf16), [q8_0, bf16]),
        "derives": (lambda: samebits.derives(q8_0, bf16), [q8_0, "--from", bf16]),
        "reproduce": (
            lambda: samebits.reproduce(release.recipe, out=output_directory),
            [release.recipe, "--out", output_directory],
        ),
    }


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_command_and_prints_nothing(released, name, capfd):
    call, arguments = build_calls(released)[name]
    report = call()
    assert capfd.readouterr() == ("", "")
    outcome = run_samebits(name, *arguments, "--json")
    assert json.loads(samebits.render(report, "json")) == outcome.json
    assert report.exit_code == outcome.exit_code == (name == "diff")
    assert samebits.render(report) == run_samebits(name, *arguments).stdout


def test_report_is_truthy_only_if_ok(released):
    assert samebits.verify(released.output_directory)
    flip_bit(released.output_directory / "tiny-Q8_0.gguf", 500_000)
    corrupt_report = samebits.verify(released.output_directory)
    (released.output_directory / "tiny-Q8_0.gguf").unlink()
    missing_report = samebits.verify(released.output_directory)
    assert [(bool(report), report.verdict) for report in (corrupt_report, missing_report)] == [
        (False, "mismatch"),
        (False, "incomplete"),
    ]
    assert {check.subject for check in corrupt_report.checks if check.status == "mismatch"} == {"tiny-Q8_0.gguf"}


def test_error_is_picklable_and_releases_cache_lock(released, tmp_path):
    released.recipe.with_name("corpus.txt").write_text("edited")
    with pytest.raises(samebits.SamebitsError, match=r"corpus\.txt") as raised:
        samebits.reproduce(released.recipe, out=tmp_path / "again")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.exit_code) == (type(raised.value), str(raised.value), 2)
    assert run_samebits("cache", "prune").exit_code == 0


def test_render_matches_report_files(released_once, tmp_path):
    report = samebits.verify(released_once.output_directory)
    for report_format in ("junit", "markdown", "html"):
        run_samebits("verify", released_once.output_directory, f"--{report_format}", tmp_path / report_format)
        assert (tmp_path / report_format).read_text().startswith(samebits.render(report, report_format))
    with pytest.raises(samebits.SamebitsError, match="'pdf'"):
        samebits.render(report, "pdf")


def test_progress_is_logged(released, tmp_path, caplog):
    for entry in (released.cache / "store/steps").iterdir():
        if "evidence.json" in entry.read_text():
            entry.unlink()
    with caplog.at_level(logging.INFO, "samebits"):
        assert samebits.reproduce(released.recipe, out=tmp_path / "again")
    assert any("score-mix" in message for message in caplog.messages)


def test_user_modules_named_like_source_directories_do_not_conflict(released_once, tmp_path):
    for name in ("pinned", "reproduce"):
        (tmp_path / f"{name}.py").write_text("IS_USER_MODULE = True")
    (script := tmp_path / "verify.py").write_text(
        "import pinned, reproduce, samebits, sys\n"
        "print(samebits.verify(sys.argv[1]).verdict, pinned.IS_USER_MODULE, reproduce.IS_USER_MODULE)"
    )
    command = [sys.executable, script, released_once.output_directory]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("ok True True\n", "")
