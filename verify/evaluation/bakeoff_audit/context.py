"""Audit the context length sweep: its cap, the size of each prompt, and the claimed usable context."""

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, divide_optional, join_paths, sum_optional
from samebits._verify.records.bakeoff import (
    CHARS_PER_TOKEN_RANGE,
    CONTEXT_MARGIN,
    FAILED,
    INITIAL_CHARS_PER_TOKEN,
    PASSED,
    BakeoffRecord,
    Context,
    ContextRow,
    Usage,
)

ROWS_PATH = "context.targets"
_CAP_PATH = "context.cap_tokens"
_TYPICAL_COMPLETION_ALLOWANCES = range(64, 5632 + 1)
_RATIO_TOLERANCE = 0.0005
_MAX_RATIO_ERROR = _RATIO_TOLERANCE * 1.2
_MIN_PROMPT_FRACTION = 0.9


def audit_context(record: BakeoffRecord, findings: Findings) -> None:
    """Audit the `context` section of `record`, if it has one."""
    if not (context := record.context):
        return
    _audit_cap(context, findings)
    _audit_calibration(context.targets, findings)
    for index, row in enumerate(context.targets):
        path = f"{ROWS_PATH}.{index}"
        _audit_prompt_size(row, path, context, findings)
        _audit_throughput(row, path, findings)
    if record.selection and len(targets := record.selection.context_targets) == len(context.targets):
        for index, row in enumerate(context.targets):
            path, dependencies = f"{ROWS_PATH}.{index}.target_tokens", [f"selection.context_targets.{index}"]
            findings.check_convention(path, row.target_tokens, targets[index], "is the selected target", dependencies)
    _audit_usable_context(record, context, findings)
    if empty_rows := [row for row in record.get_passed_rows().values() if 0 in (row.output_tokens, row.content_chunks)]:
        names = " and ".join(f"the row for {row.target_tokens or 0:,}" for row in empty_rows)
        findings.add_note(AuditCode.EMPTY_OUTPUT, "context", f"{names} passed with no output")


def audit_usage(usage: Usage | None, path: str, findings: Findings) -> None:
    """Compare the total token count with its parts. Servers define the total differently, so this is a note."""
    if usage:
        total_path, *part_paths = join_paths(f"{path}.usage", "total_tokens", "prompt_tokens", "completion_tokens")
        total = sum_optional(usage.prompt_tokens, usage.completion_tokens)
        findings.check_convention(total_path, usage.total_tokens, total, "is prompt plus completion", part_paths)


def _audit_cap(context: Context, findings: Findings) -> None:
    if (cap := context.cap_tokens) is None or context.max_model_len is None:
        return
    max_cap = context.max_model_len - CONTEXT_MARGIN
    allowance = max_cap - cap
    # The format does not define the cap if `max_model_len` is too small for the margin.
    is_valid = allowance >= 0 or max_cap < CONTEXT_MARGIN
    rule = "is max_model_len less 1,024 less a completion allowance"
    findings.check_condition(_CAP_PATH, cap, is_valid, f"at most {max_cap}", rule, ["context.max_model_len"])
    if is_valid and allowance not in _TYPICAL_COMPLETION_ALLOWANCES:
        message = f"it reserves {allowance:,} tokens for the completion; 64 to 5,632 is typical"
        findings.add_note(AuditCode.COMPLETION_ALLOWANCE, _CAP_PATH, message)


def _audit_prompt_size(row: ContextRow, path: str, context: Context, findings: Findings) -> None:
    clamped, target = row.clamped_tokens, row.target_tokens
    if target is not None and "cap_tokens" in context.model_fields_set:
        expected = target if context.cap_tokens is None else min(target, context.cap_tokens)
        rule, dependencies = "is the smaller of target and cap", [f"{path}.target_tokens", _CAP_PATH]
        findings.check_equal(f"{path}.clamped_tokens", clamped, expected, rule, dependencies=dependencies)
    attempted_path = f"{path}.attempted_context_tokens"
    findings.check_convention(attempted_path, row.attempted_context_tokens, clamped, "is clamped_tokens")
    audit_usage(row.usage, path, findings)
    server_token_count = row.usage and row.usage.prompt_tokens
    findings.check_convention(f"{path}.prompt_tokens", row.prompt_tokens, server_token_count, "is usage.prompt_tokens")


def _audit_calibration(rows: list[ContextRow], findings: Findings) -> None:
    """Check each row's `chars_per_token` against the previous row.

    A prompt's character count is not recorded, but equals its estimated tokens times its own ratio.
    """
    intervals = [(INITIAL_CHARS_PER_TOKEN, INITIAL_CHARS_PER_TOKEN)]
    dependencies: list[str] = []
    for index, row in enumerate(rows):
        path, recorded = f"{ROWS_PATH}.{index}", row.chars_per_token
        if recorded is not None and intervals:
            candidates = (min(max(recorded, low), high) for low, high in intervals)
            nearest = round(min(candidates, key=lambda value: abs(value - recorded)), 4)
            rule = "is the previous prompt's characters over its tokens" if dependencies else "starts at 3.0"
            findings.check_equal(f"{path}.chars_per_token", recorded, nearest, rule, (), dependencies, _MAX_RATIO_ERROR)
        if recorded is not None:
            intervals = _get_fallback_intervals(recorded)
        if token_count := row.counted_prompt_tokens:
            intervals = _compute_next_intervals(row, token_count)
            dependencies = join_paths(path, "chars_per_token", "estimated_prompt_tokens", "usage.prompt_tokens")
        elif row.status != FAILED:
            intervals = []


def _get_fallback_intervals(row_ratio: float) -> list[tuple[float, float]]:
    """Return the valid ratios after a prompt that yields none: the format allows the last or the initial one."""
    return [(row_ratio, row_ratio), (INITIAL_CHARS_PER_TOKEN, INITIAL_CHARS_PER_TOKEN)]


def _compute_next_intervals(row: ContextRow, token_count: int) -> list[tuple[float, float]]:
    if (row_ratio := row.chars_per_token) is None:
        return []
    min_ratio, max_ratio = CHARS_PER_TOKEN_RANGE
    intervals = []
    for size in {row.estimated_prompt_tokens, row.clamped_tokens}:
        if size:
            low = (size - 1) * (row_ratio - _RATIO_TOLERANCE) / token_count
            high = (size + 1) * (row_ratio + _RATIO_TOLERANCE) / token_count
            if high >= min_ratio and low <= max_ratio:
                intervals.append((low, high))
            if low < min_ratio or high > max_ratio or row.status != PASSED:
                intervals += _get_fallback_intervals(row_ratio)
    return intervals


def _audit_throughput(row: ContextRow, path: str, findings: Findings) -> None:
    first_output_ms, end_ms, generation_ms = row.time_to_first_output_ms, row.e2e_ms, row.generation_ms
    if first_output_ms is None or end_ms is None:
        return
    interval_count = row.output_tokens - 1 if row.output_tokens and row.output_tokens > 1 else None
    visible_ms = None if row.ttft_ms is None else end_ms - row.ttft_ms
    prefill_rate = divide_optional(row.prompt_tokens, first_output_ms / 1000)
    decode_rate = divide_optional(interval_count, generation_ms and generation_ms / 1000)
    inter_token_ms = divide_optional(generation_ms, interval_count)
    for name, expected, rule, dependency in (
        ("generation_ms", end_ms - first_output_ms, "runs from the first output to the end", "time_to_first_output_ms"),
        ("visible_generation_ms", visible_ms, "runs from the first visible token to the end", "ttft_ms"),
        ("effective_prefill_tok_s", prefill_rate, "is prompt tokens over time to first output", "prompt_tokens"),
        ("decode_tok_s", decode_rate, "is the tokens after the first over generation time", "output_tokens"),
        ("mean_inter_token_latency_ms", inter_token_ms, "is the inverse of that", "generation_ms"),
    ):
        findings.check_convention(f"{path}.{name}", getattr(row, name), expected, rule, [f"{path}.{dependency}"], 0.01)


def _audit_usable_context(record: BakeoffRecord, context: Context, findings: Findings) -> None:
    scores, path = record.score_inputs, "score_inputs.usable_context_tokens"
    if not scores or "usable_context_tokens" not in scores.model_fields_set:
        return
    if not context.is_graded() or any(row.target_tokens is None for row in context.targets):
        return
    targets = {index: row.target_tokens for index, row in record.get_passed_rows().items() if row.target_tokens}
    best_index, usable_tokens = max(targets, key=targets.__getitem__, default=None), scores.usable_context_tokens
    expected, rule = max(targets.values(), default="none"), "is the largest passed target"
    dependencies = [ROWS_PATH] if best_index is None else [ROWS_PATH, f"{ROWS_PATH}.{best_index}.target_tokens"]
    findings.check_equal(path, usable_tokens or "none", expected, rule, dependencies=dependencies)
    if not usable_tokens or best_index is None:
        return
    server_token_count = context.targets[best_index].counted_prompt_tokens
    suffix = f"; the server counted {server_token_count:,} tokens in that prompt" if server_token_count else ""
    if context.cap_tokens is not None and usable_tokens > context.cap_tokens:
        message = f"{usable_tokens:,} is above the cap of {context.cap_tokens:,}, so it was never sent{suffix}"
        findings.add_note(AuditCode.USABLE_CONTEXT, "usable context", message)
    elif server_token_count and server_token_count < _MIN_PROMPT_FRACTION * usable_tokens:
        findings.add_note(AuditCode.USABLE_CONTEXT, "short prompt", f"the target of {usable_tokens:,} passed{suffix}")
