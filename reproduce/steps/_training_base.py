"""Base classes of the steps that train on one machine. Recipe loading imports this module, so torch imports
are deferred.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, PositiveInt

from samebits._pinned.common.errors import Mismatch
from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    RESUME_DIRECTORY,
    Drift,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
)
from samebits._reproduce.steps._model_base import ComputeStep, require_train_sequences
from samebits._reproduce.training.config import CorpusDataConfig, OptimizerConfig, RunConfig
from samebits._verify.records.manifest import LEDGER_NAME, Tolerance
from samebits._verify.records.step_ledger import StepLedger, format_checkpoint_name, parse_checkpoint_step

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic
    from samebits._reproduce.training.network import Network
    from samebits._reproduce.training.run import BatchSource
    from samebits._reproduce.training.run_store import RunStore


class OptimizerStep(ComputeStep, OptimizerConfig):
    """A step that has the optimizer's keys."""

    model: Reference
    """The safetensors model to train."""


class TrainingStep(RunConfig, OptimizerStep):
    """A step with a ledger, checkpoints, resumption and `replay`. A subclass provides the batches."""

    resume: OptionalReference = None
    """A checkpoint that provides the initial weights and optimizer state, such as
    `STEP/checkpoint-00200.safetensors`."""

    ledger = LEDGER_NAME
    native_tolerance: ClassVar[Mapping[str, Tolerance]] = {"late loss": Tolerance(absolute=0.005, relative=0.05)}

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        if not self.publish:
            raise ValueError("`publish` is required: it is the directory for the ledger and the checkpoints")
        require_checkpoint(self.resume, steps)

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.network import load_network
        from samebits._reproduce.training.run import TrainingRun

        checkpoint = context.get_input_path("resume") if self.resume else None
        network = load_network(INPUT_DIRECTORY / "model", arithmetic)
        run = TrainingRun(
            self, network, self.create_batch_source(context, network), create_run_store(context), checkpoint
        )
        if "replay" not in context.options:
            return run.train()
        checks, last_step = run.replay(*context.options["replay"])
        return {"checks": list(map(asdict, checks)), "last_step": last_step}

    def create_batch_source(self, context: StepContext, network: Network) -> BatchSource:
        raise NotImplementedError

    def prepare_for_replay(self, steps: Mapping[str, Step]) -> Self:
        """Return this step without the inputs that cost more to build than to recompute for a few training
        steps.
        """
        return self

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        ledgers = [StepLedger.load(files[LEDGER_NAME]) for files in (published, rebuilt)]
        schedules = [[(entry.step, entry.positions, entry.rate) for entry in ledger.entries] for ledger in ledgers]
        if schedules[0] != schedules[1]:
            raise Mismatch("the ledger's steps, batch sizes or learning rates differ from the recipe's")
        published_loss, rebuilt_loss = (ledger.compute_late_loss() for ledger in ledgers)
        return {"late loss": (published_loss, rebuilt_loss)}


def create_run_store(context: StepContext) -> RunStore:
    """Return the store of a training run in the step's working directory."""
    from samebits._reproduce.training.run_store import RunStore

    return RunStore(
        resume_directory=RESUME_DIRECTORY,
        output_directory=OUTPUT_DIRECTORY,
        replay_directory=INPUT_DIRECTORY / "checkpoint",
        reference_ledger=context.get_input_path("ledger") if "ledger" in context.inputs else None,
    )


def require_checkpoint(reference: str | None, steps: Mapping[str, Step]) -> None:
    """Raise ValueError if `reference` names a checkpoint that its training step will not write."""
    origin, _, name = (reference or "").partition("/")
    if isinstance(producer := steps.get(origin), TrainingStep):
        number = parse_checkpoint_step(name)
        if not (number and producer.first_step <= number <= producer.max_steps and producer.is_checkpoint(number)):
            last_checkpoint = f"{origin}/{format_checkpoint_name(producer.max_steps)}"
            raise ValueError(f"{reference} is not a checkpoint that the step writes; the last one is {last_checkpoint}")


class CorpusTrainingStep(TrainingStep):
    """A training step whose batches are sequences of a corpus."""

    corpus: Reference
    """The `corpus` step to train on."""
    batch_size: PositiveInt = Field(serialization_alias="windows_per_step")
    """The number of corpus sequences per batch."""
    epochs: PositiveInt = 1
    """The number of passes over the data. The run uses the first `max_steps` x `batch_size` / `epochs`
    training sequences."""

    @property
    def sequence_count(self) -> int:
        """The number of training sequences used. Sequences are assigned by step number, so segments of one
        run do not overlap.
        """
        return -(-max(self.max_steps, self.lr_decay_steps or 0) * self.batch_size // self.epochs)

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        super().validate_in_graph(steps, inputs)
        require_train_sequences(self.sequence_count, self.corpus, steps)

    @property
    def data_config(self) -> CorpusDataConfig:
        return CorpusDataConfig(self.sequence_count, self.batch_size, self.seed)

    def create_batch_source(self, context: StepContext, network: Network) -> BatchSource:
        from samebits._reproduce.training.distillation_targets import create_corpus_batch_source

        return create_corpus_batch_source(self.data_config, INPUT_DIRECTORY, network)
