"""The `score` command: the fidelity of models against a reference, without a recipe or a manifest."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from samebits._pinned.toolchain.provider import Toolchain, require_reader_sandbox
from samebits._verify.core.checks import GateResult, Report, check_equal, create_note
from samebits._verify.core.codes.evaluation import ScoreCode
from samebits._verify.core.sandbox_note import build_sandbox_note
from samebits._verify.evaluation.fidelity import evaluator as fidelity
from samebits._verify.gates.rules import Rule
from samebits._verify.inference.llama_cpp import TOOL_REQUIREMENTS
from samebits._verify.records.fidelity import compute_fidelity_metrics

_KVIST_RULE = "mean_kld <= 0.05 and margin_q >= 97%"


def score_models(
    models: Sequence[Path],
    reference: Path,
    text: Path,
    toolchain: Toolchain,
    *,
    threads: int,
    positions: int = fidelity.DEFAULT_POSITIONS,
    context: int = fidelity.DEFAULT_CONTEXT_LENGTH,
) -> Report:
    """Score each of `models` against `reference` on `text`, and apply Kvist's fidelity rule."""
    # Validate the inputs before providing the toolchain, which may take minutes to build.
    text.stat()
    vocabulary = fidelity.read_vocabulary(reference)
    for model in models:
        fidelity.require_vocabulary(model, vocabulary)
    sandbox = require_reader_sandbox()
    evaluator = fidelity.FidelityEvaluator(toolchain.provide(TOOL_REQUIREMENTS), threads)
    tokens = evaluator.tokenize(reference, text, positions, context)
    with toolchain.cache.create_scratch_directory() as scratch, tempfile.TemporaryFile(dir=scratch) as logits_file:
        scores = evaluator.score_models(models, reference, tokens, context, logits_file)

    checks, gates = [], []
    for model, name in zip(models, _shorten_paths(models), strict=True):
        metrics = compute_fidelity_metrics(scores[model])
        position_count = metrics["positions"]
        checks.append(check_equal(ScoreCode.POSITIONS, name, "positions scored", positions, position_count, "deep"))
        for metric, value in metrics.items():
            checks.append(create_note(ScoreCode.METRIC, name, f"metric {metric}", value, "deep", target=metric))
        verdict = Rule.parse(_KVIST_RULE, metrics).compute_verdict(metrics)
        gates.append(GateResult(name, name, _KVIST_RULE, metrics, verdict))
    checks.append(build_sandbox_note("deep", sandbox))
    return Report(evaluator.description, checks, gates, success_label="measured")


def _shorten_paths(models: Sequence[Path]) -> list[str]:
    """Shorten absolute paths to the shortest suffix that is unique, since a report may be published."""
    depth = 1
    while len({model.parts[-depth:] for model in models}) < len(set(models)):
        depth += 1
    return [str(Path(*model.parts[-depth:]) if model.is_absolute() else model) for model in models]
