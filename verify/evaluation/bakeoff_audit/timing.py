"""Audit the percentiles and sums over the passed context rows."""

import re
from collections.abc import Callable, Sequence
from datetime import timedelta

from pydantic import TypeAdapter, ValidationError

from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.findings import Findings, is_close
from samebits._verify.evaluation.bakeoff_audit.context import ROWS_PATH
from samebits._verify.formats.external_schema import MAX_MAGNITUDE, Real
from samebits._verify.records.bakeoff import (
    NEAREST_RANK_SINCE,
    BakeoffRecord,
    ContextRow,
    compute_nearest_rank_percentile,
    compute_rounded_index_percentile,
    to_utc,
)

_PercentileFunction = Callable[[Sequence[float], int], float]
_PERCENTILE_KEY = re.compile(r"(\w+)_p(\d\d?)(_ms)?")
_ROW_FIELDS = frozenset(ContextRow.model_fields)
_SUM_KEYS = ("output_tokens", "prompt_tokens", "content_chunks", "reasoning_chunks")
_SAMPLE_COUNTS = {"ttft_samples": "ttft_ms", "prompt_token_samples": "prompt_tokens"}
_TRANSITION_PERIOD = timedelta(days=5)
_MIN_SAMPLE_COUNT = 5
_REAL_ADAPTER: TypeAdapter[float] = TypeAdapter(Real, config={"defer_build": True})


def audit_timing(record: BakeoffRecord, findings: Findings) -> None:
    """Recompute `timing.chat` and the latency scores from the passed context rows."""
    if not record.context or not record.context.is_graded():
        return
    rows, definitions = record.get_passed_rows(), _select_percentile_definitions(record)
    recorded = {f"timing.chat.{key}": value for key, value in (record.timing.chat if record.timing else {}).items()}
    if scores := record.score_inputs:
        recorded |= {"score_inputs.ttft_p50_ms": scores.ttft_p50_ms, "score_inputs.e2e_p50_ms": scores.e2e_p50_ms}
    sample_sizes = []
    for path, value in recorded.items():
        key = path.rpartition(".")[2]
        match = _PERCENTILE_KEY.fullmatch(key)
        name = match[1] + (match[3] or "") if match else _SAMPLE_COUNTS.get(key, key)
        if value is None or name not in _ROW_FIELDS or not (match or name in _SUM_KEYS or key in _SAMPLE_COUNTS):
            continue
        samples = _collect_samples(rows, name)
        if rows and not samples:
            continue
        number = _parse_number(value, path)
        if match:
            values = sorted(samples.values())
            percentiles = [compute(values, int(match[2])) if values else 0.0 for compute in definitions.values()]
            expected = next((percentile for percentile in percentiles if is_close(number, percentile)), percentiles[0])
            rule = f"is that percentile of the passed context rows, by {' or '.join(definitions)}"
            # The format does not define the value of a row that lacks the field.
            check_value = findings.check_equal if len(samples) == len(rows) else findings.check_convention
            check_value(path, number, expected, rule, dependencies=[ROWS_PATH, *samples])
            sample_sizes.append(len(samples))
        elif key in _SUM_KEYS:
            rule = "is the sum over the passed context rows"
            findings.check_convention(path, number, sum(samples.values()), rule, [ROWS_PATH, *samples])
        else:
            findings.check_convention(path, number, len(samples), "counts the passed context rows", [ROWS_PATH])
    if sample_sizes and (sample_count := min(sample_sizes)) < _MIN_SAMPLE_COUNT:
        message = f"the sample count is {sample_count}, below {_MIN_SAMPLE_COUNT}"
        suffix = "; a percentile of 0 means no measurement" * (not sample_count)
        findings.add_note(AuditCode.SAMPLE_COUNT, "percentiles", message + suffix)


def _select_percentile_definitions(record: BakeoffRecord) -> dict[str, _PercentileFunction]:
    started_at = record.identity and record.identity.started_at
    elapsed = to_utc(started_at) - NEAREST_RANK_SINCE if started_at else timedelta()
    definitions: dict[str, _PercentileFunction] = {}
    if elapsed >= -_TRANSITION_PERIOD:
        definitions["nearest rank"] = compute_nearest_rank_percentile
    if elapsed <= _TRANSITION_PERIOD:
        definitions["rounded index"] = compute_rounded_index_percentile
    return definitions


def _collect_samples(rows: dict[int, ContextRow], name: str) -> dict[str, float]:
    values = {f"{ROWS_PATH}.{index}.{name}": getattr(row, name) for index, row in rows.items()}
    return {path: value for path, value in values.items() if isinstance(value, int | float)}


def _parse_number(value: object, path: str) -> float:
    if (type(value) is int or type(value) is float) and abs(value) < MAX_MAGNITUDE:
        return value
    try:
        return _REAL_ADAPTER.validate_python(value)
    except ValidationError:
        raise ValueError(f"{path}: expected a number, got {value!r}") from None
