"""Invalid, empty and decorated records, and files that are not records."""

import json

import pytest

from samebits._pinned.common.errors import SamebitsError
from tests.support.cli import run_samebits
from tests.support.records import get_targets, make_bakeoff, make_cluster_log, run_audit, set_path


def test_ignores_code_fence_and_ansi_colors():
    assert run_audit(f"```json\n{json.dumps(make_bakeoff())}\n```\n").checks == run_audit(make_bakeoff()).checks
    assert (
        run_audit(make_cluster_log().replace("round", "\x1b[1;32mround\x1b[0m")).checks
        == run_audit(make_cluster_log()).checks
    )


def test_detects_mismatch_before_truncation():
    text = json.dumps(set_path(make_bakeoff(), "context.targets.0.clamped_tokens", 999))
    assert len(get_targets(run_audit(text[: len(text) // 3]))) == 1


@pytest.mark.parametrize(
    ("old", "new", "expected_name"),
    [
        ('"ttft_ms": 420.0', '"ttft_ms": 420.0, "ttft_ms": 1', "context.targets.1.ttft_ms:"),
        ('"wall_ms": 4000.5', '"wall_ms": NaN', "timing.wall_ms:"),
        ('"wall_ms": 4000.5', '"unknown": [1, -Infinity]', "timing.unknown.1:"),
        ('"cap_tokens": 7104', '"cap_tokens": "many"', "context.cap_tokens:"),
        ('"cap_tokens": 7104', '"cap_tokens": true', "context.cap_tokens:"),
        ('"e2e_p95_ms": 990.0', '"e2e_p95_ms": []', "timing.chat.e2e_p95_ms:"),
        ('"e2e_p95_ms": 990.0', '"e2e_p95_ms": 1e999', "timing.chat.e2e_p95_ms:"),
        ('"failures": [', '"failures": [3, ', "failures.0:"),
        ('"run_id":', '"run_id"', "JSON"),
        ("bakeoff/v1", "bakeoff/v2", "bakeoff/v1"),
    ],
)
def test_parse_error_names_path(tmp_path, old, new, expected_name):
    (path := tmp_path / "run.json").write_text(json.dumps(make_bakeoff()).replace(old, new))
    outcome = run_samebits("audit", path)
    assert (outcome.exit_code, outcome.stderr.startswith(f"samebits: {path}: ")) == (2, True)
    assert expected_name in outcome.stderr


@pytest.mark.parametrize("content", [b"", b"{}", b'[\n{"a": 1}\n]', b"Dear reader,\n", b"\xff\xfe\xfd"])
def test_unknown_format_error_lists_known_formats(content):
    with pytest.raises(
        SamebitsError, match=r"a samebits manifest, a Kvist manifest, a bakeoff .* cluster training log"
    ):
        run_audit(content)


@pytest.mark.parametrize(
    ("content", "command"),
    [
        (b"GGUF\3\0\0\0", "samebits manifest"),
        (b'format = "samebits-recipe/2"\n', "samebits reproduce"),
        (b'{"format": "samebits-ledger/1"}\n{"step": 1}\n', "samebits replay"),
        (b'{"format": "samebits-fidelity/1"}', "samebits verify"),
    ],
)
def test_wrong_file_kind_error_names_command(content, command):
    with pytest.raises(SamebitsError, match=command):
        run_audit(content)


def test_rejects_deep_nesting():
    with pytest.raises(SamebitsError):
        run_audit('{"a":' * 100_000)


@pytest.mark.parametrize(
    "record", [{"artifact_files": {}}, {"schema": make_bakeoff()["schema"]}, "plan: 9 batches, 1 warmup, 2 cooldown"]
)
def test_record_without_checks_makes_report_incomplete(tmp_path, record):
    (tmp_path / "empty").write_text(record if isinstance(record, str) else json.dumps(record))
    (tmp_path / "valid").write_text(json.dumps(make_bakeoff()))
    assert run_samebits("audit", tmp_path / "empty", tmp_path / "valid").exit_code == 3
