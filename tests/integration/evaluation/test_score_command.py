import json
import math
import shutil

import gguf
import pytest

from samebits._reproduce.engine.store import Store
from tests.support.cli import run_samebits
from tests.support.models import write_gguf, write_text


@pytest.fixture
def run_score(released_once, tmp_path):
    def run_command(*models, text=None, options=()):
        text = text or write_text(tmp_path / "text.txt")
        reference = released_once.output_directory / "tiny-BF16.gguf"
        paths = [released_once.output_directory / model for model in models]
        return run_samebits("score", *paths, "--reference", reference, "--text", text, "--json", *options)

    return run_command


def get_metrics(outcome):
    return [gate["metrics"] for gate in outcome.json["gates"]]


def test_reference_matches_itself_over_several_windows(run_score):
    outcome = run_score("tiny-BF16.gguf", options=["--positions", 700, "--context", 300])
    assert get_metrics(outcome) == [{"positions": 700, "mean_kld": 0, "top1": 1, "margin_q": 1, "top8": 1}]


def test_reports_sandbox_without_changing_metrics(run_score, monkeypatch):
    outcomes = []
    for sandbox in ("auto", "landlock", "none"):
        monkeypatch.setenv("SAMEBITS_SANDBOX", sandbox)
        outcomes.append(run_score("tiny-Q8_0.gguf"))
    notes = [check for outcome in outcomes for check in outcome.get_checks("note") if check["code"] == "verify.sandbox"]
    assert [note["actual"].split()[0] for note in notes] == ["bubblewrap", "Landlock", "none,"]
    assert get_metrics(outcomes[0]) == get_metrics(outcomes[1]) == get_metrics(outcomes[2])


@pytest.mark.parametrize("jobs", [1, 2, 3])
def test_matches_release_metrics_with_bom_and_crlf(run_score, released, cache, tmp_path, jobs):
    manifest = json.loads(released.manifest.read_text())
    text = Store(cache).get_path(manifest["steps"]["text"]["outputs"]["held-out.txt"]).read_text()
    (windows_text := tmp_path / "windows.txt").write_bytes(("\ufeff\n" + text).replace("\n", "\r\n").encode())
    outcome = run_score("tiny-Q8_0.gguf", "tiny-IQ4_NL-mix.gguf", text=windows_text, options=["--jobs", jobs])
    assert (outcome.exit_code, get_metrics(outcome)) == (0, [gate["metrics"] for gate in manifest["gates"].values()])


@pytest.mark.parametrize(("content", "cause"), [(b"short", "512 positions"), (b"caf\xe9" * 999, "UTF-8")])
def test_rejects_unusable_text(run_score, tmp_path, content, cause):
    (text := tmp_path / "bad.txt").write_bytes(content)
    outcome = run_score("tiny-Q8_0.gguf", text=text)
    assert (outcome.exit_code, f"{text}: " in outcome.stderr, cause in outcome.stderr) == (2, True, True)


def test_rejects_different_vocabulary(run_score, tmp_path):
    outcome = run_score(write_gguf(tmp_path / "other.gguf", {}, {"tokenizer.ggml.tokens": ["a", "b"]}))
    assert (outcome.exit_code, "other.gguf: " in outcome.stderr) == (2, True)


def test_reports_model_load_failure(run_score, released_once, tmp_path):
    content = (released_once.output_directory / "tiny-Q8_0.gguf").read_bytes()
    (broken := tmp_path / "broken.gguf").write_bytes(content.replace(b"attn_q.weight", b"attn_x.weight"))
    outcome = run_score(broken, options=["--jobs", 2])
    assert (outcome.exit_code, "broken.gguf" in outcome.stderr, "cannot load the model" in outcome.stderr) == (
        2,
        True,
        True,
    )


def test_report_uses_shortest_unique_paths(run_score, released_once, tmp_path):
    (tmp_path / "other").mkdir()
    copy = shutil.copy(released_once.output_directory / "tiny-Q8_0.gguf", tmp_path / "other")
    subjects = {subject for subject, _ in run_score("tiny-Q8_0.gguf", copy).get_codes("ok")}
    assert subjects == {f"{released_once.output_directory.name}/tiny-Q8_0.gguf", "other/tiny-Q8_0.gguf"}


def test_reports_nan_logits(run_score, released_once, tmp_path):
    broken = shutil.copyfile(released_once.output_directory / "tiny-Q8_0.gguf", tmp_path / "broken.gguf")
    (norm,) = (tensor for tensor in gguf.GGUFReader(broken, "r+").tensors if tensor.name == "output_norm.weight")
    norm.data[:] = math.nan
    outcome = run_score(broken, options=["--jobs", 2, "--positions", 2000])
    assert (outcome.exit_code, "broken.gguf: " in outcome.stderr, "NaN" in outcome.stderr) == (2, True, True)
