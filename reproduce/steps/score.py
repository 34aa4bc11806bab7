"""The steps that score a safetensors model on held-out text: `score` and `choose`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, PositiveFloat

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    Drift,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
    find_upstream_steps,
)
from samebits._reproduce.steps._model_base import ComputeStep, ExactInferenceStep, require_train_sequences
from samebits._reproduce.steps._training_base import TrainingStep
from samebits._verify.gates.evidence import EVIDENCE_NAME
from samebits._verify.records.fidelity import (
    MAX_TOLERANCE,
    FidelityRecord,
    compute_fidelity_drift,
    hash_weights,
    read_fidelity_record,
)
from samebits._verify.records.manifest import get_reference_origin
from samebits._verify.records.step_ledger import parse_checkpoint_step
from samebits._verify.storage.local import read_local_file

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic


class ScoreStep(ComputeStep):
    """Score a safetensors model against a reference model on the held-out split, with the metrics of
    `fidelity`.
    """

    model: Reference
    """The safetensors model to score."""
    reference: Reference
    """The safetensors model to compare with."""
    corpus: Reference
    """The `corpus` step whose held-out split is scored."""

    native_tolerance = MAX_TOLERANCE

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        require_train_sequences(0, self.corpus, steps)
        for name in sorted(find_upstream_steps(get_reference_origin(self.model), steps)):
            upstream_corpus = getattr(steps[name], "corpus", None)
            if not upstream_corpus or upstream_corpus == self.corpus or steps[name].kind == "text":
                continue
            if self.corpus not in map(get_reference_origin, getattr(steps.get(upstream_corpus), "exclude", ())):
                raise ValueError(
                    f"the held-out split may overlap with {upstream_corpus}, which the upstream step {name} reads; "
                    f'score on that corpus, or set exclude = "{self.corpus}" on it'
                )

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.scoring import HeldOutScorer

        with convert_validation_errors(self.model):
            scorer = HeldOutScorer(INPUT_DIRECTORY, arithmetic)
            positions = scorer.score_positions()
        model_sha256, reference_sha256 = (
            hash_weights({name: compute_file_sha256(INPUT_DIRECTORY / role / name) for name in context.inputs[role]})
            for role in ("model", "reference")
        )
        evidence = FidelityRecord(
            instrument=f"transformers, in {arithmetic.name} arithmetic",
            model_sha256=model_sha256,
            reference_sha256=reference_sha256,
            context=scorer.sequences.shape[1],
            batch=scorer.sequences.shape[1],
            positions=positions,
        )
        (OUTPUT_DIRECTORY / EVIDENCE_NAME).write_bytes(evidence.to_bytes())
        return {}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        return compute_fidelity_drift(published[EVIDENCE_NAME], rebuilt[EVIDENCE_NAME])


class ChooseStep(ExactInferenceStep):
    """Select the latest checkpoint whose mean KL divergence from a reference model is within a limit.

    If none is within the limit, the checkpoint with the lowest divergence is selected.
    """

    model: Reference
    """The model that the training step started from."""
    checkpoints: Reference
    """The training step whose checkpoints are scored."""
    reference: Reference
    """The safetensors model from which the KL divergence is measured."""
    corpus: Reference
    """The `corpus` step whose held-out split is scored."""
    max_kld: PositiveFloat = Field(serialization_alias="cap")
    """The limit on the mean KL divergence. With `baseline`, it is a multiple of the baseline's."""
    baseline: OptionalReference = None
    """A `score` step with the same `reference` and `corpus`."""

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        if not isinstance(producer := steps.get(self.checkpoints), TrainingStep) or producer.model != self.model:
            raise ValueError(f"`checkpoints` must name a step that trains {self.model!r}")
        roles = steps[self.baseline].get_references() if self.baseline and self.baseline in steps else {}
        if self.baseline and (roles.get("reference"), roles.get("corpus")) != (self.reference, self.corpus):
            raise ValueError("`baseline` must name a `score` step with the same `reference` and `corpus`")

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.scoring import HeldOutScorer

        max_kld, scorer, klds = self.max_kld, HeldOutScorer(INPUT_DIRECTORY, arithmetic), {}
        if self.baseline:
            baseline = read_local_file(read_fidelity_record, context.get_input_path("baseline"))
            max_kld *= baseline.compute_metrics()["mean_kld"]
        files = context.get_input_paths("checkpoints")
        paths = {step: path for path in files if (step := parse_checkpoint_step(path.name))}
        for step in sorted(paths, reverse=True):
            klds[step] = scorer.compute_mean_kld(paths[step])
            if klds[step] <= max_kld:
                break
        best_step = min(klds, key=klds.__getitem__)
        if klds[best_step] > max_kld:
            progress.log_info(f"No checkpoint has a mean KLD within {max_kld:.4g}; step {best_step} has the lowest.")
        shutil.copyfile(paths[best_step], OUTPUT_DIRECTORY / "checkpoint.safetensors")
        klds_by_step = {str(step): kld for step, kld in klds.items()}
        return {"step": best_step, "cap": max_kld, "inside_cap": klds[best_step] <= max_kld, "mean_kld": klds_by_step}
