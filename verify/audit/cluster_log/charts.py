"""Charts of a cluster training log."""

import math

from samebits._verify.core.checks import Chart
from samebits._verify.importers.cluster_log.model import ClusterLog, Round, Validation, WorkerRound

_BATCHES_LABEL = "batches merged"
_AXIS_LABELS = {
    "Training loss": (_BATCHES_LABEL, "nll"),
    "Learning rate": (_BATCHES_LABEL, "factor on the peak rate"),
    "Throughput": ("round", "tokens a second"),
    "Time lost to waiting": ("round", "seconds"),
    "Validation accuracy": (_BATCHES_LABEL, "accuracy"),
    "Validation accuracy by suite": (_BATCHES_LABEL, "accuracy"),
    "Validation loss by suite": (_BATCHES_LABEL, "loss"),
}


def build_charts(log: ClusterLog, name: str) -> list[Chart]:
    """Return the loss, learning rate, throughput, wait time and validation charts that have data."""
    charts = {title: Chart(f"{title}: {name}", *labels, {}) for title, labels in _AXIS_LABELS.items()}

    def add_point(title: str, series: str, x: int, y: float | str | None) -> None:
        if y is not None and math.isfinite(value := float(y)):
            charts[title].lines.setdefault(series, []).append((x, value))

    for _, event, _ in log.lines:
        match event:
            case Round():
                add_point("Learning rate", "factor", event.merged, event.rate)
                add_point("Time lost to waiting", "past the deadline", event.number, event.past_deadline)
                for worker, (_, metrics) in event.workers:
                    add_point("Training loss", worker, event.merged, metrics.get("nll", metrics.get("loss")))
                    add_point("Throughput", worker, event.number, metrics.get("tok/s"))
            case WorkerRound():
                add_point("Time lost to waiting", f"worker {event.worker} waited", event.round, event.waited)
            case Validation() if event.suites:
                add_point("Validation accuracy", "mean of all suites", event.merged, event.mean_accuracy)
                for suite, (accuracy, loss) in event.suites.items():
                    add_point("Validation accuracy by suite", suite, event.merged, accuracy)
                    add_point("Validation loss by suite", suite, event.merged, loss)
    return [chart for chart in charts.values() if chart.lines]
