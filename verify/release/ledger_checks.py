"""Checks a release's ledgers for consistency, and against the parameters, facts and files in its manifest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pydantic import BaseModel, ValidationError

from samebits._pinned.common.digests import compute_bytes_sha256, compute_json_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.core.checks import Check, check_equal, create_mismatch
from samebits._verify.core.codes.training import LedgerCode
from samebits._verify.gates.registration import check_registered_rules
from samebits._verify.importers.cluster_log.writer import LogWriter
from samebits._verify.records.file_record import TensorRecord
from samebits._verify.records.ledger import WEIGHTS_PREFIX
from samebits._verify.records.manifest import LEDGER_NAME, Manifest, StepRecord
from samebits._verify.records.round_ledger import BEST_CHECKPOINT_NAME, CLUSTER_STEP_KIND, LOG_NAME, RoundLedger
from samebits._verify.records.step_ledger import (
    StepLedger,
    format_checkpoint_name,
    is_checkpoint_step,
    parse_checkpoint_step,
)
from samebits._verify.storage.base import Directory


def check_ledgers(manifest: Manifest, directory: Directory) -> Iterator[Check]:
    """Yield the checks of all ledgers. A missing or unreachable one is already reported by the file checks."""
    for step_name, step in manifest.steps.items():
        is_cluster = step.kind == CLUSTER_STEP_KIND
        if not (name := step.published.get(LEDGER_NAME)):
            # Every single-machine training step records `first_step`. An imported release has no ledger.
            if is_cluster or ("first_step" in step.parameters and not manifest.imported_from):
                yield create_mismatch(LedgerCode.PRESENCE, f"step {step_name}", "ledger", "published", "none", "audit")
            continue
        try:
            if (source := directory.open(name)) is None:
                continue
            with source:
                ledger = RoundLedger.read(source) if is_cluster else StepLedger.read(source)
        except Unavailable:
            continue
        except SamebitsError as error:
            yield create_mismatch(LedgerCode.FORMAT, name, "ledger", "a readable ledger", str(error))
        else:
            yield from LedgerChecker(name, step, manifest).check_ledger(ledger)
            yield from check_registered_rules(step_name, ledger.header.rules, manifest)


class _TrainingParameters(BaseModel):
    first_step: int
    steps: int
    checkpoints: list[int]
    checkpoint_every: int | None = None
    early_stop: bool = False


@dataclass(frozen=True)
class LedgerChecker:
    """Checks the ledger that is published as `name` against the record `step` in `manifest`."""

    name: str
    step: StepRecord
    manifest: Manifest

    def check_ledger(self, ledger: StepLedger | RoundLedger) -> Iterator[Check]:
        """Yield the checks of the parsed `ledger`."""
        if isinstance(ledger, RoundLedger):
            yield from self._check_round_header(ledger)
            yield from self._check_facts(ledger)
            yield from self._check_round_files(ledger)
        else:
            yield ledger.check_chain(self.name)
            yield from self._check_facts(ledger)
            yield from self._check_step_parameters(ledger)
            yield from self._check_step_checkpoints(ledger)

    def _check_facts(self, ledger: StepLedger | RoundLedger) -> Iterator[Check]:
        for fact, value in {"arithmetic": ledger.header.arithmetic, **ledger.get_facts()}.items():
            yield self._check_equal(LedgerCode.FACT, fact, self.step.facts.get(fact), value, fact)

    def _check_step_parameters(self, ledger: StepLedger) -> Iterator[Check]:
        """Check the step range and outputs. Missing steps or an extra checkpoint could introduce other weights."""
        try:
            parameters = _TrainingParameters.model_validate(self.step.parameters)
        except ValidationError:
            yield self._check_equal(LedgerCode.PARAMETER, "plan", "a training step's parameters", self.step.parameters)
            return
        last_step = min(parameters.steps, ledger.last_step) if parameters.early_stop else parameters.steps
        expected_range, actual_range = (parameters.first_step, last_step), (ledger.header.step + 1, ledger.last_step)
        yield self._check_equal(LedgerCode.PARAMETER, "steps, as planned", expected_range, actual_range, "steps")
        expected_names = [LEDGER_NAME] + [
            format_checkpoint_name(entry.step)
            for entry in ledger.entries
            if is_checkpoint_step(entry.step, last_step, parameters.checkpoints, parameters.checkpoint_every)
        ]
        outputs, published = sorted(self.step.outputs), sorted(self.step.published)
        yield self._check_equal(LedgerCode.OUTPUTS, "outputs, as planned", sorted(expected_names), outputs)
        yield self._check_equal(LedgerCode.PUBLISHED_OUTPUTS, "outputs, all published", outputs, published)

    def _check_step_checkpoints(self, ledger: StepLedger) -> Iterator[Check]:
        for output, file_name in self.step.published.items():
            if step_number := parse_checkpoint_step(output):
                digests = _list_digests(self._get_weight_records(file_name), ledger.header.names)
                check = ledger.compare_weights(step_number, **StepLedger.combine_digests(digests))
                claim = f"{check.claim}, as in {self.name}"
                yield replace(check, subject=file_name, claim=claim, depth="audit", code=LedgerCode.CHECKPOINT)

    def _check_round_header(self, ledger: RoundLedger) -> Iterator[Check]:
        """Check the run's configuration. Parsing has verified that each batch is merged exactly once."""
        for key in ("batches", "epochs", "warmup", "cooldown", "round_seconds"):
            claim = "batches, each merged once" if key == "batches" else key
            expected = self.step.parameters.get(key)
            yield self._check_equal(LedgerCode.PARAMETER, claim, expected, getattr(ledger.header, key), key)

    def _check_round_files(self, ledger: RoundLedger) -> Iterator[Check]:
        interval, last = self.step.parameters.get(key := "checkpoint_every"), len(ledger.rounds)
        expected = [*range(interval, last, interval), last] if isinstance(interval, int) and interval > 0 else None
        yield self._check_equal(LedgerCode.PARAMETER, "checkpoints", expected, list(ledger.checkpoints), key)
        outputs, published = self.step.outputs, self.step.published
        expected_names = {LEDGER_NAME, LOG_NAME, BEST_CHECKPOINT_NAME, *ledger.checkpoint_files}
        mismatched_names = sorted((expected_names ^ outputs.keys()) | (expected_names ^ published.keys()))
        yield self._check_equal(LedgerCode.OUTPUTS, "files that only it or only the manifest has", [], mismatched_names)
        log_sha256 = compute_bytes_sha256(LogWriter(ledger.header, ledger.entries).drain_text().encode())
        log_name, claim = published.get(LOG_NAME, LOG_NAME), f"text, generated from {self.name}"
        yield check_equal(LedgerCode.LOG, log_name, claim, log_sha256, outputs.get(LOG_NAME), "audit")
        for round_count, output in [*ledger.checkpoints.items(), (ledger.best_validation.rounds, BEST_CHECKPOINT_NAME)]:
            tensors = self._get_weight_records(file_name := published.get(output, output))
            actual = compute_json_sha256(_list_digests(tensors, ledger.header.names))
            # `export` would load an extra tensor too.
            non_f32_names = {name for name, tensor in tensors.items() if tensor.type != "F32"}
            if unexpected_names := tensors.keys() ^ ledger.header.names or non_f32_names:
                actual = f"other tensors, such as {WEIGHTS_PREFIX}{min(unexpected_names)}"
            claim, weights = f"weights, as in {self.name}", ledger.rounds[round_count - 1].weights
            yield check_equal(LedgerCode.CHECKPOINT, file_name, claim, weights, actual, "audit")

    def _get_weight_records(self, file_name: str) -> dict[str, TensorRecord]:
        """Return the manifest's records of the weights in the checkpoint `file_name`, by name without prefix."""
        contents = self.manifest.files[file_name].contents if file_name in self.manifest.files else None
        return {
            tensor.name.removeprefix(WEIGHTS_PREFIX): tensor
            for tensor in (contents.tensors if contents else ())
            if tensor.name.startswith(WEIGHTS_PREFIX)
        }

    def _check_equal(
        self, code: LedgerCode, claim: str, expected: object, actual: object, target: str | None = None
    ) -> Check:
        return check_equal(code, self.name, claim, expected, actual, "audit", target=target)


def _list_digests(tensors: dict[str, TensorRecord], names: list[str]) -> list[str]:
    return [(tensors[name].blake3 or "") if name in tensors else "" for name in names]
