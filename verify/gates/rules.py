"""Gate rules: comparisons of a metric with a threshold, joined by `and`. A rule is parsed, never executed."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from samebits._pinned.common.validation import suggest_choice
from samebits._verify.core.checks import RuleComparison

Metrics = Mapping[str, float]
_Names = Collection[str]

_MAX_RULE_LENGTH = 2000
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_UNICODE_REPLACEMENTS = str.maketrans(
    {"≤": "<=", "≥": ">=", "\N{MULTIPLICATION SIGN}": "*", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
)
# A parenthesized comment contains no operator, so no comparison can be mistaken for one and dropped.
_COMMENT = re.compile(r"\([^()<>=]*\)(?= and |$)")
_COMPARISON = re.compile(r"([a-z]\w*)? ?(<=|>=|<|>) ?([^<>=]+)", re.ASCII)
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?"
_AMOUNT = re.compile(rf"({_NUMBER}) ?(%|points?)?", re.ASCII)
_FACTOR = re.compile(rf"(?:({_NUMBER}) ?(?:x |\* ?|(%) of )|(half of ))?(.+)", re.ASCII)
# A hyphen inside a word is part of a name, and a sign after `1e` is part of a number.
_SIGN = re.compile(r" ([-+]) ?|(?<!\de)(\+)(?=[ \d.]) ?")


class _Term(NamedTuple):
    """A constant `factor`, or `factor` times `metric` of `gate`, by default the rule's own gate."""

    factor: Fraction
    metric: str | None = None
    gate: str | None = None


class _Comparison(NamedTuple):
    metric: str
    operator: str
    terms: list[_Term]

    def evaluate(self, metrics: Metrics, gates: Mapping[str, Metrics]) -> RuleComparison:
        total = sum(
            factor * (_recover_fraction((gates[gate] if gate else metrics)[metric]) if metric else 1)
            for factor, metric, gate in self.terms
        )
        try:
            threshold, value = float(total), metrics[self.metric]
        except OverflowError:
            raise ValueError(f"the threshold for {self.metric} is too large") from None
        return RuleComparison(self.metric, self.operator, threshold, value, _OPERATORS[self.operator](value, threshold))


class Rule(NamedTuple):
    """A parsed rule. It passes if all of its comparisons do."""

    comparisons: list[_Comparison]

    @classmethod
    def parse(cls, text: str, metrics: _Names, rates: _Names = (), gates: Mapping[str, _Names] | None = None) -> Rule:
        """Parse `text`. Raises ValueError if it is invalid.

        `rates` are the `metrics` between 0 and 1. `gates` has the metric names of each other gate.
        """
        if len(text) > _MAX_RULE_LENGTH:
            raise ValueError(f"the rule exceeds {_MAX_RULE_LENGTH:,} characters")
        normalized = _COMMENT.sub("", " ".join(text.lower().translate(_UNICODE_REPLACEMENTS).split()))
        comparisons: list[_Comparison] = []
        for clause in map(str.strip, normalized.split(" and ")):
            if not (match := _COMPARISON.fullmatch(clause)) or not (match[1] or comparisons):
                raise ValueError(f"{clause!r} is not a comparison such as 'mean_kld <= 0.05' or 'top1 >= 97%'")
            metric = match[1] or comparisons[-1].metric
            if metric not in metrics:
                raise ValueError(f"{metric!r} is not a metric; {suggest_choice(metric, metrics)}")
            terms = list(_parse_terms(match[3], metric, metrics, gates or {}))
            if metric in rates and any(abs(term.factor) > 1 for term in terms if not term.metric):
                raise ValueError(
                    f"{metric} is between 0 and 1, so the threshold in {clause!r} is out of range; is a % missing?"
                )
            comparisons.append(_Comparison(metric, match[2], terms))
        return cls(comparisons)

    def get_referenced_gates(self) -> set[str]:
        """Return the names of the other gates that the rule refers to."""
        return {term.gate for comparison in self.comparisons for term in comparison.terms if term.gate}

    def evaluate(self, metrics: Metrics, gates: Mapping[str, Metrics] | None = None) -> list[RuleComparison]:
        """Evaluate each comparison on `metrics`. `gates` has the metrics of the other gates."""
        return [comparison.evaluate(metrics, gates or {}) for comparison in self.comparisons]

    def compute_verdict(self, metrics: Metrics, gates: Mapping[str, Metrics] | None = None) -> str:
        """Return PASS or FAIL for `metrics`. `gates` has the metrics of the other gates."""
        return aggregate_verdict(self.evaluate(metrics, gates))


def aggregate_verdict(comparisons: Iterable[RuleComparison]) -> str:
    """Return PASS if every comparison passed, otherwise FAIL."""
    return "PASS" if all(comparison.is_satisfied for comparison in comparisons) else "FAIL"


def _parse_terms(threshold: str, compared_metric: str, metrics: _Names, gates: Mapping[str, _Names]) -> Iterable[_Term]:
    tokens = ["+", *(token for token in _SIGN.split(threshold) if token is not None)]
    for sign, text in zip(tokens[::2], tokens[1::2], strict=True):
        direction = -1 if sign == "-" else 1
        if amount := _AMOUNT.fullmatch(text):
            yield _Term(direction * Fraction(amount[1]) / (100 if amount[2] else 1))
        elif scaled := _FACTOR.fullmatch(text):
            factor = Fraction(scaled[1] or 1) / (100 if scaled[2] else 2 if scaled[3] else 1)
            yield _Term(direction * factor, *_resolve_metric(scaled[4], compared_metric, metrics, gates))
        else:
            raise ValueError(f"the {sign} in {threshold!r} lacks an operand")


def _resolve_metric(
    text: str, compared_metric: str, metrics: _Names, gates: Mapping[str, _Names]
) -> tuple[str, str | None]:
    """Resolve `METRIC`, `GATE.METRIC`, or `GATE` for its `compared_metric`, to a metric and a gate."""
    name = text.removesuffix("'s").replace("'s ", ".")
    if name in metrics and name != compared_metric:
        return name, None
    gates_by_lowercase = {gate.lower(): gate for gate in gates}
    gate, _, metric = (name, "", compared_metric) if name in gates_by_lowercase else name.rpartition(".")
    if gate not in gates_by_lowercase:
        choices = [*(other for other in metrics if other != compared_metric), *gates]
        raise ValueError(f"{text!r} is not a number, another metric or another gate; {suggest_choice(name, choices)}")
    gate = gates_by_lowercase[gate]
    if metric not in gates[gate]:
        raise ValueError(f"gate {gate} has no metric {metric!r}; {suggest_choice(metric, gates[gate])}")
    return metric, gate


def _recover_fraction(value: float) -> Fraction:
    """Return the exact ratio behind the rate `value`, so that 9/60 + 15 points is exactly 24/60."""
    ratio = Fraction(value).limit_denominator(10**7)
    return ratio if float(ratio) == value else Fraction(value)
