"""Mutation tests of the reported coverage: changing any checked number must violate a rule that uses it."""

import json
import re
from collections import defaultdict
from unittest.mock import patch

import pytest

from samebits._verify.audit.auditor import audit_record
from samebits._verify.audit.cluster_log.line_findings import LineFindings, format_location
from samebits._verify.audit.cluster_log.rules import audit_session
from samebits._verify.audit.coverage import iter_numbers
from samebits._verify.core.findings import Findings
from samebits._verify.importers.cluster_log.parser import parse_log
from samebits._verify.storage.base import MemorySource
from tests.support.prerequisites import require_published_record
from tests.support.records import (
    SHIPPED_MANIFEST,
    get_targets,
    make_bakeoff,
    make_cluster_log,
    make_legacy_bakeoff,
    run_audit,
    set_path,
)

PUBLISHED_RECORDS = [
    "kvist-14b-manifest.json",
    "bakeoff-gemma4-e2b.json",
    "bakeoffs/candidate-gemma4-e4b-llamacpp-udq4kxl-64k.bakeoff.json",
    "bakeoffs/candidate-nemotron-text-vllm-nvfp4-131k-enginehang.failure.json",
    "bakeoffs/candidate-quality.json",
    "bakeoffs/context-ladder-low.json",
    "bakeoffs/nvfp4-text-quality-protocol-v3-r3-full-fixed.json",
    "bakeoffs/vllm-31b-qat-128k-c1-longgen-warm.json",
]


def partition_paths(text):
    """Return the paths of the checked numbers, and of the numbers that no rule covers."""
    findings = audit_record(MemorySource("record", text.encode())).findings
    paths = [path for path, _ in iter_numbers(json.loads(text))]
    checked = [path for path in paths if path in findings.checked]
    return checked, [path for path in paths if path not in findings.bounded]


def perturb_number(value):
    if isinstance(value, str):
        return re.sub(r"\d+", lambda digits: str(int(digits[0]) + 1), value, count=1)
    return value + 1 if isinstance(value, int) or value > 10 else value + 0.011


def find_suspect_paths(record):
    """Audit `record`, and return the target of each mismatch with the other inputs of the rule that it violates."""
    inputs_by_target, check_condition = defaultdict(set), Findings.check_condition

    def record_inputs(findings, path, recorded, is_valid, expected, rule, dependencies=()):
        is_applied = check_condition(findings, path, recorded, is_valid, expected, rule, dependencies)
        if is_applied and not is_valid:
            inputs_by_target[path].update(dependencies)
        return is_applied

    with patch.object(Findings, "check_condition", record_inputs):
        targets = get_targets(run_audit(record))
    return {path for target in targets for path in (target, *inputs_by_target[target])}


def mutate_numbers(text, stride=1):
    checked, uncovered = partition_paths(text)
    for path in checked[::stride]:
        assert path in find_suspect_paths(set_path(json.loads(text), path, perturb_number))
    # Tool arguments are compared as text, so their digits are not counted as covered.
    for path in [path for path in uncovered if "arguments" not in path][::stride]:
        assert not get_targets(run_audit(set_path(json.loads(text), path, perturb_number))), path
    return checked


def test_mismatch_shows_inputs_of_its_rule():
    findings = Findings("record")
    findings.check_equal("total", 4, 3, "is the sum", ["parts.0"], ["limits.0"])
    (mismatch,) = findings.build_checks()
    assert mismatch.target == "total"
    assert "parts.0" in mismatch.claim and "limits.0" in mismatch.claim


def test_detects_mutations_in_kvist_manifest(kvist_text):
    assert set(mutate_numbers(kvist_text)) >= {
        "artifact_files.gguf.Twig-IQ4_NL-mix.gguf.bytes",
        "artifact_files.gguf.Twig-IQ4_NL-mix.gguf.share_by_type.IQ3_S",
        "artifact_files.gguf.Twig-IQ4_NL-mix.gguf.types.F32",
        "envelope.general_tokens",
        "envelope.segments.1.steps.0",
        "envelope.segments.2.wall_seconds",
        "general_kd.corpus.fraction_used",
        "measured.envelope_gate.E3_closed_loop.min_required_n",
        "parent.parameters_vision",
        "pruning.fraction_of_language_model_kept",
        "pruning.widths.kv_heads.0",
    }


@pytest.mark.parametrize("make_record", [make_bakeoff, make_legacy_bakeoff])
def test_detects_mutations_in_bakeoff(make_record):
    assert set(mutate_numbers(json.dumps(make_record()))) >= {
        "context.targets.4.clamped_tokens",
        "failures.0.target_tokens",
        "score_inputs.intelligence_pass_rate",
        "score_inputs.usable_context_tokens",
        "timing.chat.e2e_p95_ms",
    }


def test_detects_mutations_in_shipped_manifest():
    assert len(mutate_numbers(SHIPPED_MANIFEST.read_text(encoding="utf-8"), stride=97)) > 100


@pytest.mark.parametrize("name", PUBLISHED_RECORDS)
def test_detects_mutations_in_published_record(name):
    assert len(mutate_numbers(require_published_record(name).read_text(encoding="utf-8"))) >= 7


def list_checked_locations(text):
    log, findings = parse_log(text), LineFindings(Findings("log"))
    for session in log.sessions:
        audit_session(session, findings)
    paths = {format_location((line, name)) for line in log.lines for name in findings.checked[line.number]}
    assert len(paths) == audit_record(MemorySource("log", text.encode())).coverage.checked
    return sorted(paths)


def mutate_log_numbers(text, stride=1):
    checked, lines = list_checked_locations(text), text.splitlines()
    for index in range(0, len(lines), stride):
        paths = [path for path in checked if f"(line {index + 1})" in path]
        detected = []
        for digits in list(re.finditer(r"(?<![\w.])\d+", lines[index]))[:30] if paths else ():
            line = f"{lines[index][: digits.start()]}{int(digits[0]) + 1}{lines[index][digits.end() :]}"
            mutated_text = "\n".join([*lines[:index], line, *lines[index + 1 :], "end"])
            detected.append(find_suspect_paths(mutated_text).intersection(paths))
        assert set().union(*detected) == set(paths)
        assert sum(map(bool, detected)) >= len(paths)
    return {path.partition("): ")[2] for path in checked}


@pytest.mark.parametrize("options", [{}, {"start": 2}, {"worker_first": True, "extra_fields": True}])
def test_detects_mutations_in_log(options):
    kinds = mutate_log_numbers(make_cluster_log(**options))
    assert kinds >= {"batches merged", "oak steps", "nll", "tok/s", "seconds past the deadline", "seconds"}
    assert "lr\N{MULTIPLICATION SIGN}" in kinds


def test_detects_mutations_in_published_log():
    text = require_published_record("cluster-training.log").read_text(encoding="utf-8")
    assert "dgx steps" in mutate_log_numbers(text, stride=13)
