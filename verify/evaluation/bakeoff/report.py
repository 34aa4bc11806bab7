"""The report of a run: whether the model qualified, and why each check failed."""

from collections.abc import Iterator

from samebits._verify.core.checks import Check, Report, Status, Table, create_check, create_note
from samebits._verify.core.codes.evaluation import BakeoffCode
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.evaluation.bakeoff import thinking
from samebits._verify.evaluation.bakeoff.charts import build_latency_charts, build_pass_grid
from samebits._verify.evaluation.bakeoff.grading import TRUNCATION_CLASSES
from samebits._verify.evaluation.bakeoff.record_builder import Fields
from samebits._verify.records.bakeoff import FAILED, PASSED, SAMEBITS_SECTION, TOP_LEVEL_SUITES, BakeoffRecord

_STATUSES: dict[str, Status] = {PASSED: "ok", FAILED: "mismatch"}
_CONTROL_RESULTS: dict[str, tuple[Status, str]] = {
    thinking.VERIFIED: ("ok", "it took effect"),
    thinking.UNVERIFIED: ("note", "the probe was inconclusive"),
    thinking.IGNORED: ("mismatch", "the probe shows that it had no effect"),
}


def _get_nonempty_suites(record: Fields) -> dict[str, Fields]:
    """Return the suites of `record` that have checks, sorted by name."""
    suites = record["suites"] | {name: record[name] for name in TOP_LEVEL_SUITES}
    return {name: suites[name] for name in sorted(suites) if suites[name]["checks"]}


def collect_outcomes(record: Fields) -> dict[tuple[str, str], list[Fields]]:
    """Return each check or context row, followed by its answers, keyed by suite and name."""
    rows = {("context", f"{row['target_tokens']:,} tokens"): [row, row] for row in record["context"]["targets"]}
    return rows | {
        (name, check["id"]): [check, *check["attempts"]]
        for name, suite in _get_nonempty_suites(record).items()
        for check in suite["checks"]
    }


def build_bakeoff_report(record: Fields) -> Report:
    """Return the report of `record`, as `build_record` returns it."""
    title = record["identity"]["model"]
    records = {title: BakeoffRecord.model_validate(record)}
    checks = [_build_check(*key, result, answers) for key, (result, *answers) in collect_outcomes(record).items()]
    return Report(
        title,
        [*checks, *_iter_notes(record)],
        tables=[build_pass_grid(records), _build_rate_table(record), _build_context_table(record)],
        charts=list(build_latency_charts(records)),
        success_label="qualified",
        failure_label="FAILED",
        value_labels=("expected", "got"),
    )


def _build_check(suite: str, name: str, result: Fields, answers: list[Fields]) -> Check:
    claim, status, expected, actual = name, _STATUSES.get(result["status"], "unchecked"), None, result["status"]
    if status == "mismatch":
        answer = next(answer for answer in answers if answer["status"] == FAILED)
        claim += f": {answer['failure_class']}" + (f" ({fault})" if (fault := answer.get("fault")) else "")
        if not (actual := answer.get("error")):
            question = result.get("question") or {"contains": result["planted"]}
            criteria = [text_check["name"] for text_check in answer["text_checks"] if not text_check["passed"]]
            expected = {key: question[key] for key in (*criteria, "call") if key in question}
            expected = expected or {"finish_reason": "stop"}
            actual = {key: answer[key] for key in ("finish_reason", "tool_calls", "content") if answer.get(key)}
    return create_check(status, BakeoffCode.QUESTION, suite, claim, expected, actual, target=name)


def _iter_notes(record: Fields) -> Iterator[Check]:
    if sandbox := (record[SAMEBITS_SECTION]["served"] or {}).get("sandbox"):
        yield create_note(VerifyCode.SANDBOX, "sandbox", "mechanism", sandbox)
    if control := _CONTROL_RESULTS.get(record["thinking"]["control_status"]):
        status, message = control
        yield create_check(status, BakeoffCode.THINKING_CONTROL, "thinking", "control", None, message)
    if any(name in TRUNCATION_CLASSES for failure in record["failures"] for name in failure["failure_classes"]):
        message = "some answers were truncated; see --visible-answer-tokens and --reasoning-headroom-tokens"
        yield create_note(BakeoffCode.TOKEN_BUDGET, "budget", "length", message)
    if record["context"]["targets"]:
        if record["context"]["max_model_len"] is None:
            message = "the server does not report its context length; see --max-model-len"
            yield create_note(BakeoffCode.CONTEXT_LIMIT, "context", "limit", message)
        token_count = record["score_inputs"]["longest_passed_prompt_tokens"]
        message = f"{token_count:,} tokens, as counted by the server" if token_count else "none"
        yield create_note(BakeoffCode.LONGEST_PROMPT, "context", "longest prompt that passed", message)
    if (latency_ms := record["voice"]["total_turn_latency_ms"]) is not None:
        message = f"{latency_ms:,g} ms, as supplied and not measured"
        yield create_note(BakeoffCode.VOICE_LATENCY, "voice", "turn", message)


def _build_rate_table(record: Fields) -> Table:
    rows = [
        [name, f"{suite['pass_rate']:.0%}", " to ".join(f"{bound:.0%}" for bound in suite["pass_rate_interval"])]
        for name, suite in _get_nonempty_suites(record).items()
    ]
    return Table("Checks passed", ["suite", "rate", "95% interval"], rows)


def _build_context_table(record: Fields) -> Table:
    columns = {
        "target_tokens": "target",
        "prompt_tokens": "prompt tokens",
        "ttft_ms": "first token, ms",
        "e2e_ms": "end to end, ms",
        "effective_prefill_tok_s": "prefill, tokens/s",
        "decode_tok_s": "decode, tokens/s",
    }
    targets = record["context"]["targets"]
    rows = [["-" if row.get(key) is None else f"{row[key]:,.0f}" for key in columns] for row in targets]
    return Table("Context", list(columns.values()), rows)
