"""Extract the measurements of a Kvist manifest, and translate its free-text rules into gate rules."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from samebits._verify.importers.kvist.quants import QuantSpec
from samebits._verify.importers.kvist.schema import ARMS, ClosedLoop, KvistManifest, Score, Turns

ENVELOPE_GATE_PATH = "measured.envelope_gate"
_QUANTS_PATH = "measured.gguf_fidelity_vs_own_bf16"
BY_CONSTRUCTION = re.compile(r"(?:;| and) ([^;()]+) \(holds by construction[^()]*\)")
_METRIC_KEYS = {
    "mean_kld": ("mean_kld",),
    "top1": ("top1", "top1_pct", "top1_agreement_pct"),
    "margin_q": ("margin_q", "margin_q_pct", "top1_margin_qualified_pct"),
    "top8": ("top8", "mean_top8_overlap"),
}
_RULE_SUBSTITUTIONS = {
    r"\bkld\b": "mean_kld",
    r"\bmargin-q\b": "margin_q",
    r"\btop-(?=[18]\b)": "top",
    r"\b(?:well.formed|valid|loop rate)\b": "treated",
    r"\b(?:strictly )?above\b": ">",
    r"\b(?:strictly )?below\b": "<",
    r"\bat least\b": ">=",
    r"\bat most\b": "<=",
    r"\bthe (?=control|reference)": "",
    r" of (?:scored|calls)\b| for a model release$": "",
    r"\s?;": " and",
}


@dataclass
class Measurement:
    """A set of metrics, with a rule and a verdict if it is a gate."""

    name: str
    path: str
    verdict_path: str
    verdict: str | None
    rule_text: str | None
    metrics: dict[str, float] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    metric_paths: dict[str, str] = field(default_factory=dict)
    """The path of each metric in the record."""
    file: str | None = None

    @property
    def rule(self) -> str:
        """`rule_text` in gate rule syntax. Unknown words are retained, so that such a rule fails to parse."""
        rule = BY_CONSTRUCTION.sub("", " ".join((self.rule_text or "(none is stated)").split()))
        for pattern, replacement in _RULE_SUBSTITUTIONS.items():
            rule = re.sub(pattern, replacement, rule, flags=re.IGNORECASE)
        return rule

    def add_rate(self, arm: str, path: str, success_count: int | None, sample_count: int | None) -> None:
        """Record `success_count / sample_count` as the metric `arm`, if both counts are present."""
        if success_count is not None and sample_count and sample_count > 0:
            self.metrics[arm] = success_count / sample_count
            self.samples[arm], self.metric_paths[arm] = sample_count, path


def iter_measurements(record: KvistManifest) -> Iterator[Measurement]:
    """Yield the measurements of the K gates, the envelope gates and the quants."""
    k_gates, envelope = record.measured.k_gates, record.measured.envelope_gate
    positions_match = re.search(r"(\d[\d,]{0,15}) positions", k_gates.instrument)
    positions = k_gates.positions or (int(positions_match[1].replace(",", "")) if positions_match else None)
    for name, score in k_gates.scores.items():
        yield _build_fidelity_measurement(name, f"measured.k_gates.{name}", score, positions)
    if envelope.E1_E2_E5:
        yield from _iter_turn_measurements(envelope.E1_E2_E5)
    if envelope.E3_closed_loop:
        yield _build_closed_loop_measurement(envelope.E3_closed_loop)
    if envelope.E4_retention:
        # E4 uses the same evaluator as the K gates, but the record omits its position count.
        yield _build_fidelity_measurement("E4", f"{ENVELOPE_GATE_PATH}.E4_retention", envelope.E4_retention, None)
    yield from _iter_quant_measurements(record)


def _iter_quant_measurements(record: KvistManifest) -> Iterator[Measurement]:
    table, files = record.measured.gguf_fidelity_vs_own_bf16, record.artifact_files.gguf
    default_rule = match[1] if (match := re.search(r"\bbar:? (.+)", table.instrument)) else None
    labels = {name: QuantSpec.from_listing(name, gguf).label for name, gguf in files.items()}
    for label, score in table.scores.items():
        measurement = _build_fidelity_measurement(
            label, f"{_QUANTS_PATH}.{label}", score, table.positions, default_rule
        )
        if table.positions and not score.positions_scored:
            measurement.metric_paths["positions"] = f"{_QUANTS_PATH}.positions"
        measurement.file = next((name for name in files if labels[name].lower() == label.lower()), None)
        yield measurement
    for name, gguf in files.items():
        if gguf.fidelity_vs_bf16:
            label = labels[name]
            is_unique_label = label and label not in table.scores and [*labels.values()].count(label) == 1
            path = f"artifact_files.gguf.{name}.fidelity_vs_bf16"
            measurement = _build_fidelity_measurement(
                label if is_unique_label else name, path, gguf.fidelity_vs_bf16, None, default_rule
            )
            measurement.file = name
            yield measurement


def _build_fidelity_measurement(
    name: str, path: str, score: Score, positions: int | None, default_rule: str | None = None
) -> Measurement:
    measurement = Measurement(name, path, f"{path}.verdict", score.verdict, score.rule or default_rule)
    if positions := score.positions_scored or positions:
        measurement.metrics["positions"] = positions
    if score.positions_scored:
        measurement.metric_paths["positions"] = f"{path}.positions_scored"
    for metric, keys in _METRIC_KEYS.items():
        for key in keys:
            if (value := getattr(score, key)) is not None:
                measurement.metrics[metric] = float(Decimal(str(value)) / 100) if key.endswith("_pct") else value
                measurement.metric_paths[metric] = f"{path}.{key}"
    return measurement


def _build_closed_loop_measurement(gate: ClosedLoop) -> Measurement:
    path = f"{ENVELOPE_GATE_PATH}.E3_closed_loop"
    measurement = Measurement("E3", path, f"{path}.verdict", gate.verdict, gate.rule)
    for arm in ARMS:
        if arm_result := getattr(gate, arm):
            measurement.add_rate(arm, f"{path}.{arm}.success_n", arm_result.success_n, gate.n_tasks)
    return measurement


def _iter_turn_measurements(turns: Turns) -> Iterator[Measurement]:
    path = f"{ENVELOPE_GATE_PATH}.E1_E2_E5"
    for name in dict.fromkeys(["E1", "E2", "E5", *turns.verdicts]):
        verdict = turns.verdicts.get(name)
        measurement = Measurement(name, path, f"{path}.verdicts.{name}", verdict, turns.rules.get(name))
        for arm in ARMS:
            if name in ("E1", "E2", "E5") and (pair := getattr(getattr(turns, arm), name, None)):
                measurement.add_rate(arm, f"{path}.{arm}.{name}.0", *pair)
        yield measurement
