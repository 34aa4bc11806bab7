"""Detect each record's format from its content, audit it, and merge the findings into one report."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.audit.coverage import Coverage
from samebits._verify.core.checks import Report, create_note
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.findings import Findings
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.file_kinds import FileKind, explain_wrong_kind
from samebits._verify.formats.lenient_json import JsonDocument, contains_json_object, parse_lenient_json
from samebits._verify.storage.base import ByteSource

if TYPE_CHECKING:
    from samebits._verify.evaluation.bakeoff_audit.comparison import RunSummary
    from samebits._verify.records.manifest import Manifest

_MAX_PLOTTED_RUNS = 12
_RECORD_KINDS = (FileKind.MANIFEST, FileKind.BAKEOFF_RECORD, FileKind.TRAINING_LOG)
_UNKNOWN_FORMAT_MESSAGE = (
    "unknown record format. The known formats are: a samebits manifest, a Kvist manifest, "
    "a bakeoff record (anvil-serving.fast-tier-bakeoff/v1) and a cluster training log"
)


@dataclass
class AuditResult:
    """The outcome of auditing one record. `manifest` and `run` are set for records of those kinds."""

    findings: Findings
    coverage: Coverage = field(default_factory=Coverage)
    manifest: Manifest | None = None
    run: RunSummary | None = None


def audit_records(sources: Iterable[ByteSource]) -> Report:
    """Audit `sources` and return one report. Each source is closed before the next is opened."""
    report, coverage = Report("", []), Coverage()
    names, manifests = [], []
    runs: list[RunSummary] = []
    for source in sources:
        with source:
            result = audit_record(source)
        findings = result.findings
        coverage.add(result.coverage)
        report.checks.extend(findings.build_checks())
        report.tables.extend(findings.tables)
        report.charts.extend(findings.charts)
        names.append(findings.name)
        if run := result.run:
            runs.append(run if len(runs) < _MAX_PLOTTED_RUNS else run._replace(record=None))
        if result.manifest:
            manifests.append(result.manifest)
    title = names[0] if len(names) == 1 else f"{len(names):,} records"
    report.checks.append(create_note(AuditCode.COVERAGE, title, "numbers", coverage.format_summary(), "audit"))
    if len(runs) > 1:
        from samebits._verify.evaluation.bakeoff_audit.comparison import add_comparison

        add_comparison(runs, report)
    if coverage.uncovered:
        report.tables.append(coverage.build_table())
    if manifests:
        from samebits._verify.audit.manifest import collect_gate_results

        report.gates.extend(collect_gate_results(manifests))
    return replace(report, title=title, manifest=result.manifest if len(names) == 1 else None)


def audit_record(source: ByteSource) -> AuditResult:
    """Audit one record. A format's rules are imported on demand, to keep start-up short."""
    with explain_wrong_kind(source, *_RECORD_KINDS), convert_validation_errors(source.name):
        # Reject a binary file by its first bytes, so that a model is never read in full.
        if "\0" in decode_text(source.read(0, min(source.size, 64)), "replace"):
            raise ValueError(_UNKNOWN_FORMAT_MESSAGE)
        text = decode_text(source.read_all(LIMITS.manifest_bytes), "replace")
        result = AuditResult(Findings(source.name))
        (_audit_json if text.lstrip().startswith("{") else _audit_text)(text, result)
    if all(check.status == "note" for check in result.findings.build_checks()):
        reason = "no rule applies to any field of the record"
        result.findings.add_check(AuditCode.EMPTY, "contents", "unchecked", "at least one checkable field", reason)
    return result


def _audit_text(text: str, result: AuditResult) -> None:
    """Audit a cluster log, or a JSON record that follows a title or a code fence."""
    from samebits._verify.audit.cluster_log.rules import audit_log
    from samebits._verify.importers.cluster_log.parser import parse_log

    if log := parse_log(text):
        result.coverage = audit_log(log, result.findings)
    elif contains_json_object(text):
        _audit_json(text, result)
    else:
        raise ValueError(_UNKNOWN_FORMAT_MESSAGE)


def _audit_json(text: str, result: AuditResult) -> None:
    document, findings = parse_lenient_json(text), result.findings
    if not isinstance(data := document.data, dict):
        raise ValueError(_UNKNOWN_FORMAT_MESSAGE)
    findings.truncated_paths = document.unclosed_paths
    if document.unclosed_paths:
        message = f"the file is truncated {document.describe_truncation()}; the preceding content was audited"
        findings.add_note(AuditCode.TRUNCATED, "cut off", message)
    if str(data.get("format")).startswith("samebits-manifest/"):
        result.manifest = _audit_samebits_manifest(document, findings)
    elif "artifact_files" in data and "run_id" not in data:
        from samebits._verify.audit.kvist.rules import audit_kvist

        result.manifest = audit_kvist(data, findings)
    else:
        result.run = _audit_bakeoff_record(document, findings)
    result.coverage = Coverage.from_json(data, findings)


def _audit_samebits_manifest(document: JsonDocument, findings: Findings) -> Manifest:
    from samebits._verify.audit.manifest import audit_manifest
    from samebits._verify.importers.manifest_loader import parse_manifest

    data = document.data
    if document.unclosed_paths and "files" not in data:
        raise ValueError(f"the manifest is truncated {document.describe_truncation()}, before its `files` section")
    if "files" in document.unclosed_paths[:-1] and isinstance(data["files"], dict) and data["files"]:
        data["files"].popitem()
    manifest = parse_manifest(data)
    audit_manifest(manifest, findings)
    if document.unclosed_paths:
        findings.add_check(AuditCode.TRUNCATED, "claims after the cut", "unchecked", "a complete manifest", "truncated")
    return manifest


def _audit_bakeoff_record(document: JsonDocument, findings: Findings) -> RunSummary:
    from samebits._verify.evaluation.bakeoff_audit.rules import audit_bakeoff
    from samebits._verify.records.bakeoff import BakeoffRecord, is_bakeoff

    if not is_bakeoff(document.data):
        prefix = f"truncated {document.describe_truncation()}, or " if document.unclosed_paths else ""
        raise ValueError(prefix + _UNKNOWN_FORMAT_MESSAGE)
    return audit_bakeoff(BakeoffRecord.model_validate(document.data), findings)
