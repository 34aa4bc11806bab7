"""Audit a samebits manifest: gates, the step graph and tensor tables. The gate rules also apply to a Kvist manifest."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from samebits._verify.core.checks import GateResult
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, join_paths
from samebits._verify.formats.block_order import sort_in_block_order
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.formats.ggml_types import BY_NAME
from samebits._verify.gates.checks import build_gate_results, evaluate_gate_rule
from samebits._verify.gates.rules import aggregate_verdict
from samebits._verify.records.fidelity import RATES, TOP_K
from samebits._verify.records.file_record import Contents, compute_type_shares
from samebits._verify.records.manifest import Manifest, get_reference_origin

_DEFAULT_ALIGNMENT = 32
_MetricPaths = Mapping[str, str]
"""The path of each metric in the record."""


def audit_manifest(manifest: Manifest, findings: Findings) -> None:
    """Apply all manifest rules to `manifest`."""
    for name, gate in manifest.gates.items():
        metric_paths = {metric: f"gates.{name}.metrics.{metric}" for metric in gate.metrics}
        audit_rates(gate.metrics, metric_paths, findings)
        audit_verdict(name, manifest, f"gates.{name}.verdict", metric_paths, findings)
        for part in ("file", "reference", "evidence"):
            if file := getattr(gate, part):
                path = f"gates.{name}.{part}"
                findings.check_condition(path, file, file in manifest.files, "a listed file", "is listed", ["files"])
    report_marginal_passes(manifest, findings)
    _audit_steps(manifest, findings)
    for name, record in manifest.files.items():
        if record.contents:
            path = f"files.{name}.contents"
            _audit_tensor_table(record.contents, path, findings)
            _audit_layout(record.contents, path, record.size, f"files.{name}.size", findings)
            _audit_type_summaries(record.contents, path, findings)


def _audit_steps(manifest: Manifest, findings: Findings) -> None:
    for name, step in manifest.steps.items():
        for role, reference in step.inputs.items():
            origin, path = get_reference_origin(reference), f"steps.{name}.inputs.{role}"
            is_known = origin in manifest.steps or origin in manifest.inputs
            findings.check_condition(path, reference, is_known, "an input or a step", "is recorded")
        for output, file in step.published.items():
            recorded = manifest.files[file].sha256 if file in manifest.files else "(absent)"
            expected, operands = step.outputs.get(output, "(absent)"), [f"steps.{name}.outputs.{output}"]
            findings.check_equal(
                f"files.{file}.sha256", recorded, expected, "is what its step made", operands, ["files"]
            )


def _audit_tensor_table(contents: Contents, path: str, findings: Findings) -> None:
    if contents.format != "gguf":
        return
    for index, tensor in enumerate(contents.tensors):
        if ggml_type := BY_NAME.get(tensor.type):
            tensor_path = f"{path}.tensors.{index}"
            size, remainder = divmod(math.prod(tensor.shape) * ggml_type.block_bytes, ggml_type.block_weights)
            shape_paths = [f"{tensor_path}.shape.{axis}" for axis in range(len(tensor.shape))] * bool(size)
            rule = "follows from shape and type"
            findings.check_equal(f"{tensor_path}.size", tensor.size, size + bool(remainder), rule, shape_paths)
    names = [tensor.name for tensor in contents.tensors]
    is_block_order = names == sort_in_block_order(names)
    findings.check_equal(f"{path}.block_order", contents.block_order, is_block_order, "is true of the names")


def _audit_layout(contents: Contents, path: str, size: int | None, size_path: str, findings: Findings) -> None:
    """Check tensor offsets and the file `size`. Gaps are valid, but standard writers leave only padding."""
    alignment = 1
    if contents.format == "gguf":
        value = contents.get_value("general.alignment")
        alignment = value if type(value) is int and value > 0 else _DEFAULT_ALIGNMENT
    end, dependencies = 0, list[str]()
    for index, tensor in sorted(enumerate(contents.tensors), key=lambda entry: (entry[1].offset, entry[1].size)):
        tensor_paths = join_paths(f"{path}.tensors.{index}", "offset", "size")
        if dependencies:
            offset, offset_path, rule = tensor.offset, tensor_paths[0], "is past the tensor before"
            findings.check_condition(offset_path, offset, offset >= end, f"at least {end}", rule, dependencies)
            findings.check_convention(offset_path, offset, end + -end % alignment, "leaves only padding", dependencies)
        end, dependencies = tensor.offset + tensor.size, tensor_paths
    if contents.tensors and size is not None:
        end, dependencies = contents.data_offset + end, [f"{path}.data_offset"]
        findings.check_condition(size_path, size, size >= end, f"at least {end}", "holds all tensors", dependencies)
        findings.check_convention(size_path, size, end, "ends with the last tensor", dependencies, alignment - 1)


def _audit_type_summaries(contents: Contents, path: str, findings: Findings) -> None:
    summaries = {summary.type: summary for summary in compute_type_shares(contents.tensors)}
    check_equal = partial(findings.check_equal, dependencies=[f"{path}.tensors"])
    recorded = sorted(summary.type for summary in contents.types)
    check_equal(f"{path}.types", recorded, sorted(summaries), "are those of the tensors")
    for index, summary in enumerate(contents.types):
        for part in ("tensors", "bytes", "share") if summary.type in summaries else ():
            expected = getattr(summaries[summary.type], part)
            check_equal(f"{path}.types.{index}.{part}", getattr(summary, part), expected, "adds up from the tensors")


def collect_gate_results(manifests: list[Manifest]) -> list[GateResult]:
    """Return the gate results of `manifests`, prefixed with the manifest's name if there are several."""
    return [
        replace(result, name=f"{manifest.name} {result.name}") if len(manifests) > 1 else result
        for manifest in manifests
        for result in build_gate_results(manifest)
    ]


def audit_verdict(name: str, manifest: Manifest, path: str, metric_paths: _MetricPaths, findings: Findings) -> None:
    """Check that the verdict at `path` follows from the rule and metrics of gate `name`."""
    gate = manifest.gates[name]
    try:
        comparisons = evaluate_gate_rule(name, manifest)
    except ValueError as error:
        claim, message = f"{path} follows from its rule", f"the rule cannot be parsed: {error}"
        findings.add_check(AuditCode.GATE_RULE, claim, "unchecked", gate.verdict, message, path)
        return
    dependencies = [metric_path for metric, metric_path in metric_paths.items() if metric in gate.rule.lower()]
    rule = f"of {name} follows from {gate.rule}"
    findings.check_equal(path, gate.verdict, aggregate_verdict(comparisons), rule, dependencies=dependencies)


def audit_rates(metrics: Mapping[str, float], metric_paths: _MetricPaths, findings: Findings) -> None:
    """Check the range of each metric, and that each rate is a rounded integer count over `positions`."""
    positions = metrics.get("positions", 0)
    for name in RATES:
        if (rate := metrics.get(name)) is None:
            continue
        path, is_in_range = metric_paths[name], 0 <= rate <= 1
        findings.check_condition(path, rate, is_in_range, "0 to 1", "is a share")
        if positions > 0 and is_in_range:
            sample_count = positions * (TOP_K if name == "top8" else 1)
            nearest = round(rate * sample_count) / sample_count
            is_valid = abs(rate - nearest) <= get_rounding_error(rate, 2) + 1e-12
            dependencies = [metric_paths["positions"]] if "positions" in metric_paths else []
            findings.check_condition(
                path, rate, is_valid, nearest, "is a whole count out of the positions", dependencies
            )
    if "top1" in metrics and "margin_q" in metrics:
        top1, margin_q, path = metrics["top1"], metrics["margin_q"], metric_paths["margin_q"]
        findings.check_condition(path, margin_q, margin_q >= top1, top1, "is at least top-1", [metric_paths["top1"]])
    if (kld := metrics.get("mean_kld")) is not None:
        findings.check_condition(metric_paths["mean_kld"], kld, kld >= 0, "at least 0", "is not negative")


def report_marginal_passes(manifest: Manifest, findings: Findings) -> None:
    """Add a note for each passed comparison whose 95% Wilson interval crosses its threshold."""
    for result in build_gate_results(manifest):
        gate = manifest.gates[result.name]
        for comparison in result.comparisons if result.verdict == "PASS" else ():
            if not comparison.is_satisfied or comparison.metric not in result.intervals:
                continue
            low, high = result.intervals[comparison.metric]
            side, bound, direction = ("lower", low, "below") if ">" in comparison.operator else ("upper", high, "above")
            if replace(comparison, value=bound).margin < 0:
                sample_count = gate.samples.get(comparison.metric) or int(gate.metrics["positions"])
                pass_count = round(comparison.value * sample_count)
                message = (
                    f"{comparison.metric} ({pass_count}/{sample_count}) passes, but its 95% Wilson {side} bound, "
                    f"{bound:.3f}, is {direction} the threshold of {_format_threshold(comparison.threshold)}"
                )
                findings.add_note(AuditCode.MARGINAL_PASS, f"thin pass of {result.name}", message, result.name)


def _format_threshold(value: float) -> str:
    return f"{value:.2f}" if round(value, 2) == value else f"{value:.4g}"
