"""Parse a cluster log. An unrecognized line or metric is retained, and is never an error."""

import re
from collections.abc import Callable, Iterator
from sys import intern

from samebits._verify.importers.cluster_log.model import (
    CheckpointSaved,
    ClusterLog,
    Corpus,
    Event,
    InfoLine,
    Line,
    Resume,
    Round,
    Unknown,
    Validation,
    WorkerJoined,
    WorkerLeft,
    WorkerRound,
    WorkerStats,
    iter_events,
)
from samebits._verify.records.round_schedule import RoundSchedule

_INT = r"\d{1,18}(?!\d)"
_REAL = rf"{_INT}(?:\.{_INT})?"
_VALUE = rf"-?(?:{_REAL}(?:e[-+]?\d\d?)?|nan|inf)"
_MAX_LINE_LENGTH = 1 << 20
_MAX_UNKNOWN_TEXT_LENGTH = 200
# After this many entries, consecutive unknown lines share one: a progress bar can redraw millions of times.
_MAX_UNMERGED_LINES = 1000
# The line boundaries of str.splitlines.
_LINE = re.compile(r"([^\n-\r\x1c-\x1e\x85\u2028\u2029]*+)(?:\r\n|.|\Z)", re.DOTALL)


def _compile_pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)


_ANSI_COLOR = _compile_pattern(r"\x1b\[[\d;]*m")
# With the digit first, the search skips all other characters quickly.
_NUMBER = _compile_pattern(r"\d(?<![\w.]\d)\d*(?:\.\d+)?")
_ROUND = _compile_pattern(rf"round ({_INT}): ({_INT})/({_INT})")
_RATE = _compile_pattern(rf"\blr[^\d|]{{0,4}}({_REAL})")
_TIMING = _compile_pattern(rf"(?<![\d.])({_REAL})s, closed (-?{_REAL})s past the deadline")
_ENTRY = _compile_pattern(rf"(\S+) ({_INT}) steps?\b(.*)")
_SPEED = _compile_pattern(rf"(?<!\S)({_VALUE}) tok/s")
_METRIC = _compile_pattern(rf"(?<!\S)([a-z][\w.@-]*)[ =]({_VALUE})(?!\w)")
_COMMON_STATS = re.compile(r" (\d{1,18}) tok/s ([a-z]+) (\d{1,18}\.\d{1,18}) ?", re.ASCII)
_PARENTHESIZED = _compile_pattern(r"\([^()]*\)")
_WORKER_ROUND = _compile_pattern(rf"worker ({_INT})(?: \(\S+\))? round ({_INT}): ({_INT}) steps?\b([^|]*)")
_WAITED = _compile_pattern(rf"waited ({_REAL})s")
_SCORE = _compile_pattern(rf"(?<!\S)(\S+) ({_REAL})/({_VALUE})")
_COUNT = _compile_pattern(rf"(?<!\d)({_INT}) (epoch|batche|warmup|cooldown)s?\b")
_JOINED = _compile_pattern(rf"cluster: (\S+) (?:\(\S*\) )?(?:re)?joins .{{0,60}}?as worker ({_INT})")
_LEFT = _compile_pattern(rf"cluster: (\S+) left\b(?:.{{0,200}}?requeued ({_INT}) batch)?")
_RESUME = _compile_pattern(rf"resume: round ({_INT}), ({_INT}) of ({_INT}) batch")
_SUITES = _compile_pattern(r"suites \[([^][]*)\]")
_QUOTED = _compile_pattern(r'"([^"]*)"')


def parse_log(text: str) -> ClusterLog | None:
    """Parse `text`, or return None if it is not a cluster log."""
    log, last_text = ClusterLog(), ""
    for line_text, line in _parse_lines(text):
        if log.lines or not isinstance(line.event, Unknown):
            # The new line stays separate, since it is dropped if it is the last and is truncated.
            _merge_unknown_lines(log.lines)
            log.lines.append(line)
            last_text = line_text
    if not any(iter_events(log.lines, RoundSchedule, Resume, Round, WorkerRound)):
        return None
    if _is_truncated(last_text, log):
        log.truncated_line = log.lines.pop().number
    return log


def _parse_lines(text: str) -> Iterator[tuple[str, Line]]:
    """Yield each non-blank line, with its normalized text. One over _MAX_LINE_LENGTH is unknown."""
    for line_number, match in enumerate(_LINE.finditer(text), 1):
        start, end = match.span(1)
        if end - start > _MAX_LINE_LENGTH:
            line_text = _normalize_line(text[start : start + _MAX_UNKNOWN_TEXT_LENGTH]) or "..."
            number_count = sum(1 for _ in _NUMBER.finditer(text, start, end))
            yield line_text, Line(line_number, _build_unknown(line_text), number_count)
        elif line_text := _normalize_line(match[1]):
            yield line_text, Line(line_number, _parse_event(line_text), len(_NUMBER.findall(line_text)))


def _normalize_line(text: str) -> str:
    return " ".join(_ANSI_COLOR.sub("", text).split())


def _merge_unknown_lines(lines: list[Line]) -> None:
    """Replace the last two entries of a long list with one, if both are unknown."""
    if len(lines) <= _MAX_UNMERGED_LINES:
        return
    (line_number, first, first_count), (_, second, second_count) = lines[-2:]
    if isinstance(first, Unknown) and isinstance(second, Unknown):
        hides_batch_count = first.hides_batch_count or second.hides_batch_count
        merged = Unknown(first.text, first.line_count + second.line_count, hides_batch_count)
        lines[-2:] = [Line(line_number, merged, first_count + second_count)]


def _build_unknown(text: str) -> Unknown:
    prefix = text[:6].lower()
    hides_batch_count = prefix == "resume" or (prefix.startswith("round") and "steps" in text)
    return Unknown(text[:_MAX_UNKNOWN_TEXT_LENGTH], 1, hides_batch_count)


def _is_truncated(text: str, log: ClusterLog) -> bool:
    """Return whether the last line lacks the ending of a complete line of its kind."""
    match event := log.lines[-1].event:
        case Round():
            return event.seconds is None
        case WorkerRound():
            return "|" not in text
        case Validation():
            decimals = {len(score[3].partition(".")[2]) for score in _SCORE.finditer(text)}
            previous = (log.get_validations()[-2:] or [event])[0]
            return len(event.suites) < len(previous.suites) or len(decimals) > 1 or not text[-1].isdigit()
        case Unknown():
            first = text.lower().split()[0]
            return any(word.startswith(first) for word in _PARSERS_BY_KEYWORD)
    return False


def _parse_event(line: str) -> Event:
    for pattern, parse_match in _PARSERS_BY_KEYWORD.get(line.partition(" ")[0].lower(), ()):
        if (match := pattern.match(line)) and (event := parse_match(match)) is not None:
            return event
    return _build_unknown(line)


def _parse_worker_stats(steps: str, text: str) -> WorkerStats:
    if common_match := _COMMON_STATS.fullmatch(text):
        tokens_per_second, name, value = map(intern, common_match.groups())
        return WorkerStats(int(steps), {"tok/s": tokens_per_second, name: value})
    text = _PARENTHESIZED.sub("", text)
    metrics = {}
    if speed := _SPEED.search(text):
        metrics["tok/s"], text = intern(speed[1]), f"{text[: speed.start()]};{text[speed.end() :]}"
    for name, value in _METRIC.findall(text):
        metrics.setdefault(intern(name.lower()), intern(value))
    return WorkerStats(int(steps), metrics)


def _parse_round(match: re.Match[str]) -> Round:
    head, *sections = map(str.strip, match.string.split("|"))
    workers, other_sections, timing = [], [], None
    for section in sections:
        if (entry := _ENTRY.match(section)) and _is_worker_section(entry):
            workers.append((intern(entry[1]), _parse_worker_stats(entry[2], entry[3])))
        elif timing or not (timing := _TIMING.search(section)):
            other_sections.append(section)
    rate = _RATE.search(head)
    seconds, overrun = (float(timing[1]), float(timing[2])) if timing else (None, None)
    number, merged, batches = map(int, match.groups())
    return Round(number, merged, batches, rate[1] if rate else None, workers, seconds, overrun, other_sections)


def _is_worker_section(entry: re.Match[str]) -> bool:
    """Return whether the section is a worker's. Other sections may also have a step count."""
    return ("tok/s" in entry[3].lower() or " nll " in entry[3].lower()) and entry[1].lower() != "total"


def _parse_worker_round(match: re.Match[str]) -> WorkerRound:
    waited = _WAITED.search(match.string)
    work = _parse_worker_stats(match[3], match[4])
    return WorkerRound(int(match[1]), int(match[2]), work, float(waited[1]) if waited else None)


def _parse_plan(match: re.Match[str]) -> RoundSchedule | None:
    counts = {word.lower(): int(count) for count, word in reversed(_COUNT.findall(match.string))}
    if not {"batche", "warmup", "cooldown"} <= counts.keys():
        return None
    return RoundSchedule(counts["batche"], counts["warmup"], counts["cooldown"], counts.get("epoch"))


def _parse_corpus(match: re.Match[str]) -> Corpus:
    return Corpus(_QUOTED.findall(suites_match[1]) if (suites_match := _SUITES.search(match.string)) else [])


def _parse_validation(match: re.Match[str]) -> Validation:
    scores = _SCORE.findall(match.string)
    return Validation(int(match[1]), {name: (float(accuracy), float(loss)) for name, accuracy, loss in scores})


_LineParser = tuple[re.Pattern[str], Callable[[re.Match[str]], Event | None]]
_INFO_PARSER: _LineParser = (_compile_pattern(r"\w+"), lambda match: InfoLine(match[0].lower()))
_PARSERS_BY_KEYWORD: dict[str, list[_LineParser]] = {
    "round": [(_ROUND, _parse_round)],
    "worker": [
        (_WORKER_ROUND, _parse_worker_round),
        (_compile_pattern(rf"worker ({_INT}) \((\S+)\):"), lambda match: WorkerJoined(int(match[1]), match[2])),
    ],
    "cluster:": [
        (_JOINED, lambda match: WorkerJoined(int(match[2]), match[1])),
        (_LEFT, lambda match: WorkerLeft(match[1], int(match[2]) if match[2] else None)),
        _INFO_PARSER,
    ],
    "plan:": [(_compile_pattern("plan:"), _parse_plan)],
    "corpus:": [(_compile_pattern("corpus:"), _parse_corpus)],
    "resume:": [(_RESUME, lambda match: Resume(*map(int, match.groups())))],
    "val": [(_compile_pattern(rf"val @({_INT})[: ]"), _parse_validation)],
    "saved": [(_compile_pattern(rf"saved .*? at ({_INT}) batch"), lambda match: CheckpointSaved(int(match[1])))],
    "val:": [_INFO_PARSER],
    "init:": [_INFO_PARSER],
}
