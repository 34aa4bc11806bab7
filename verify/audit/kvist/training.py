"""Audit token counts, and the sequence of post-training segments in the `envelope` section."""

import re

from samebits._verify.audit.kvist.prose import extract_number, extract_numbers
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, divide_optional, join_paths, multiply_optional, sum_optional
from samebits._verify.formats.external_schema import get_rounding_error
from samebits._verify.importers.kvist.schema import Corpus, Envelope, GeneralKd, KvistManifest, Segment

_SEGMENTS_PATH = "envelope.segments"
_CHECKPOINT = re.compile(r"([\w.-]+)/checkpoint-(\d{1,12})")
_STEP_TIME_RELATIVE_TOLERANCE = 0.02
_TOKEN_COUNT_RULE = "is steps times windows times positions"


def audit_training(record: KvistManifest, findings: Findings) -> None:
    """Audit the `general_kd` and `envelope` sections of `record`."""
    general, envelope = record.general_kd, record.envelope
    _audit_distillation(general, findings)
    _audit_corpus(general.corpus, "general_kd.corpus", findings)
    _audit_corpus(envelope.corpus, "envelope.corpus", findings)
    for index, segment in enumerate(envelope.segments):
        _audit_segment(segment, f"{_SEGMENTS_PATH}.{index}", envelope, findings)
    _audit_segment_chain(record, findings)
    if envelope.segments and _SEGMENTS_PATH not in findings.truncated_paths:
        _audit_segment_totals(envelope, findings)
        _audit_released_checkpoint(envelope, findings)
    _report_step_time(envelope, findings)


def _report_step_time(envelope: Envelope, findings: Findings) -> None:
    recorded, computed = envelope.mean_step_seconds, divide_optional(envelope.wall_seconds, envelope.steps_run)
    if recorded is None or not computed:
        return
    if abs(recorded - computed) > _STEP_TIME_RELATIVE_TOLERANCE * computed + get_rounding_error(recorded):
        message = f"it is {recorded:g}, but wall_seconds / steps_run is {computed:.1f}"
        findings.add_note(AuditCode.STEP_TIME, "mean_step_seconds", message)


def _audit_corpus(corpus: Corpus, path: str, findings: Findings) -> None:
    tokens = multiply_optional(corpus.sequences, corpus.seq_len)
    factor_paths = join_paths(path, "sequences", "seq_len")
    findings.check_equal(f"{path}.tokens", corpus.tokens, tokens, "is sequences times their length", factor_paths)


def _audit_distillation(general: GeneralKd, findings: Findings) -> None:
    corpus, positions = general.corpus, general.predicted_positions_per_window
    tokens = multiply_optional(general.steps, general.windows_per_step, positions)
    factor_paths = join_paths("general_kd", "steps", "windows_per_step", "predicted_positions_per_window")
    findings.check_equal("general_kd.tokens", general.tokens, tokens, _TOKEN_COUNT_RULE, factor_paths)
    expected, operands = sum_optional(corpus.seq_len, -1), ["general_kd.corpus.seq_len"]
    findings.check_equal(factor_paths[2], positions, expected, "is one less than a window", operands)

    path, *dependencies = join_paths("general_kd", "corpus.fraction_used", "tokens", "corpus.tokens")
    fraction, rule = divide_optional(general.tokens, corpus.tokens), "is the tokens trained over all"
    tolerance = get_rounding_error(corpus.fraction_used or 0, 2)
    findings.check_equal(path, corpus.fraction_used, fraction, rule, (), dependencies, tolerance)
    last_step, rule = _parse_checkpoint(general.resume_chain)[1], "ends with the last step"
    findings.check_equal("general_kd.resume_chain", last_step, general.steps, rule, factor_paths[:1])


def _parse_checkpoint(text: str | None) -> tuple[str | None, int | None]:
    """Return the normalized name and the step of the last checkpoint that `text` mentions."""
    if not (matches := _CHECKPOINT.findall((text or "")[:1000])):
        return None, None
    run, step = matches[-1]
    return _format_checkpoint(run, int(step)), int(step)


def _audit_segment(segment: Segment, path: str, envelope: Envelope, findings: Findings) -> None:
    general, policy = segment.general_steps, segment.policy_steps
    count_paths = join_paths(path, "general_steps", "policy_steps")
    if segment.steps:
        last, rule = sum_optional(segment.steps[0] - 1, general, policy), "ends after its general and policy steps"
        findings.check_equal(f"{path}.steps.1", segment.steps[1], last, rule, [f"{path}.steps.0", *count_paths])
    if general is not None and policy is not None and path not in findings.truncated_paths:
        steps_per_policy = 1 if segment.general_per_policy is None else segment.general_per_policy
        # A segment may start and end anywhere in the cycle.
        is_valid = abs(general - steps_per_policy * policy) <= steps_per_policy
        expected = f"{steps_per_policy * policy} +/- {steps_per_policy}"
        rule = "is general_per_policy times the policy steps"
        dependencies = join_paths(path, "general_per_policy", "policy_steps")
        findings.check_condition(count_paths[0], general, is_valid, expected, rule, dependencies)
    if shape := extract_numbers("# general windows x # tokens", envelope.general_steps):
        positions, rule = multiply_optional(general, shape[0], shape[1] - 1), _TOKEN_COUNT_RULE
        findings.check_equal(f"{path}.general_positions", segment.general_positions, positions, rule, count_paths[:1])


def _audit_segment_chain(record: KvistManifest, findings: Findings) -> None:
    segments, origin = record.envelope.segments, _parse_checkpoint(record.general_kd.resume_chain)[0]
    rule = "is the checkpoint of the general distillation"
    findings.check_equal("envelope.resume", _parse_checkpoint(record.envelope.resume)[0], origin, rule)
    for index, segment in enumerate(segments):
        path, resumed = f"{_SEGMENTS_PATH}.{index}", _parse_checkpoint(segment.resume)[0]
        first_step = segment.steps[0] if segment.steps else None
        if not index:
            findings.check_equal(f"{path}.resume", resumed, origin, rule)
            findings.check_equal(f"{path}.steps.0", first_step, 1, "is the first step")
        elif (previous := segments[index - 1]).steps:
            last_step, end_paths = previous.steps[1], [f"{_SEGMENTS_PATH}.{index - 1}.steps.1"]
            findings.check_equal(f"{path}.steps.0", first_step, last_step + 1, "follows the segment before", end_paths)
            expected = _format_checkpoint(previous.run, last_step)
            findings.check_equal(f"{path}.resume", resumed, expected, "is where the segment before ends", end_paths)


def _format_checkpoint(run: str | None, step: int) -> str | None:
    return f"{run}/checkpoint-{step:05}" if run else None


def _audit_segment_totals(envelope: Envelope, findings: Findings) -> None:
    segments = envelope.segments
    for part in ("general_positions", "policy_loss_positions", "wall_seconds"):
        key = "general_tokens" if part == "general_positions" else part
        recorded, values = getattr(envelope, key), [getattr(segment, part) for segment in segments]
        tolerance = sum(get_rounding_error(value, 1) for value in (recorded, *values) if isinstance(value, float))
        operands = [f"{_SEGMENTS_PATH}.{index}.{part}" for index in range(len(segments))]
        total, rule = sum_optional(*values), "is the sum of the segments"
        findings.check_equal(f"envelope.{key}", recorded, total, rule, operands, tolerance=tolerance)


def _audit_released_checkpoint(envelope: Envelope, findings: Findings) -> None:
    segments, steps_run = envelope.segments, envelope.steps_run
    last, path = segments[-1], f"{_SEGMENTS_PATH}.{len(segments) - 1}"
    last_step, operands = last.steps[1] if last.steps else None, [f"{path}.steps.1"]
    released_step = extract_number("checkpoint-#", envelope.checkpoint_released)
    for key, step in (("steps_run", steps_run), ("checkpoint_released", released_step)):
        findings.check_equal(f"envelope.{key}", step, last_step, "is where the last segment ends", operands)
    findings.check_equal("envelope.run_released", envelope.run_released, last.run, "is the last segment's run")
    rule, operands = "is the last segment's", [f"{path}.trainer_sha256"]
    findings.check_equal("envelope.trainer_sha256", envelope.trainer_sha256, last.trainer_sha256, rule, operands)
    if steps_run is not None and (budget := envelope.steps_budgeted) is not None:
        rule = "covers the steps that were run"
        findings.check_convention("envelope.steps_budgeted", budget, max(budget, steps_run), rule)
    if len(segments) > 1 and envelope.run_released in (None, last.run):
        message = f"it is from the last of {len(segments)} segments"
        gated_runs = [segment.run or "?" for segment in segments[:-1] if re.search(r"\bgated\b", segment.note.lower())]
        if gated_runs:
            message += f", and earlier ones were evaluated on the same gate ({', '.join(gated_runs)})"
        findings.add_note(AuditCode.CHECKPOINT_SELECTION, "released checkpoint", message)
