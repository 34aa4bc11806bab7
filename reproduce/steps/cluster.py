"""The `cluster` step: distributed training in deadline-bounded rounds."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from samebits._pinned.common.errors import Mismatch
from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.live import LiveStep
from samebits._reproduce.engine.preregistered import PreregisteredStep
from samebits._reproduce.engine.step import (
    INPUT_DIRECTORY,
    Drift,
    Facts,
    OptionalReference,
    Reference,
    Step,
    StepContext,
)
from samebits._reproduce.steps._model_base import require_train_sequences
from samebits._reproduce.steps._training_base import CorpusTrainingStep, OptimizerStep, create_run_store
from samebits._reproduce.steps.distillation import DistilStep
from samebits._reproduce.steps.pretraining import TrainStep
from samebits._reproduce.training.config import OptimizerConfig
from samebits._reproduce.training.distributed.config import (
    DEV_SUITE,
    DistributedConfig,
    PoolConfig,
    get_access_variables,
)
from samebits._verify.records.manifest import LEDGER_NAME, Tolerance, get_reference_origin
from samebits._verify.records.round_ledger import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME, PlainName, RoundLedger
from samebits._verify.records.round_schedule import MIN_LR_RATIO

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic

_WORKER_ROLES = ("model", "corpus", "teacher", "targets")


class ClusterStep(OptimizerStep, LiveStep, PreregisteredStep):
    """Train  on several machines with DiLoCo. Workers train independently until each round's deadline, then an outer
    optimizer merges their weight deltas. The ledger records the batch assignment, so that a rebuild can repeat it.

    `learning_rate` is constant between `warmup_steps` and `cooldown_steps`, which count the batches of all workers.
    `min_lr_ratio` is fixed at 0.1.
    """

    start: OptionalReference = None
    """A checkpoint or model whose tensors replace those of `model` that have the same name and shape."""
    corpus: Reference
    """The `corpus` step to train on. It needs `dev_sequences`, which form the validation suite `dev`."""
    teacher: OptionalReference = None
    """The model to distill from, instead of training on the next token. With it, `frozen` defaults to `embedding`
    and `head`."""
    targets: OptionalReference = None
    """A `targets` step with the top-k probabilities of `teacher`. Without it, each worker runs the teacher."""
    top_k: PositiveInt = Field(64, serialization_alias="top")
    """The number of teacher tokens per position in the distillation loss."""
    suites: dict[PlainName, str] = Field(default_factory=dict)
    """Additional validation suites: a table from a suite name to the `corpus` step whose dev split it uses."""
    seed: int
    """The seed of the data order."""
    num_batches: int = Field(gt=0, le=10**8, serialization_alias="batches")
    """The total number of batches, over all workers and epochs."""
    batch_size: PositiveInt = Field(serialization_alias="windows_per_step")
    """The number of corpus sequences per batch."""
    epochs: PositiveInt = 1
    """The number of passes over the data. The run uses the first `num_batches` x `batch_size` / `epochs` training
    sequences."""
    cooldown_steps: NonNegativeInt = Field(0, serialization_alias="cooldown")
    """The number of final batches over which the learning rate decays linearly to `min_lr_ratio`."""
    round_seconds: float = Field(300, ge=0.01, le=1e6)
    """The deadline of each round. A worker starts no further batch that it would finish after it."""
    grace_seconds: float = Field(300, gt=0, le=1e6)
    """The timeout after a round's deadline. A worker that exceeds it is removed, and its batches are requeued."""
    checkpoint_interval: PositiveInt = Field(10, serialization_alias="checkpoint_every")
    """Save and validate a checkpoint every this many rounds, in addition to the last."""
    outer_learning_rate: PositiveFloat = Field(0.7, serialization_alias="outer_rate")
    """The learning rate of the outer optimizer, which applies the token-weighted mean of the workers' deltas."""
    outer_momentum: float = Field(0.9, ge=0, lt=1)
    """The Nesterov momentum of the outer optimizer."""

    native_tolerance: ClassVar[Mapping[str, Tolerance]] = {
        "last validation loss": Tolerance(absolute=0.005, relative=0.05)
    }

    @model_validator(mode="before")
    @classmethod
    def _apply_distillation_defaults(cls, data: Any) -> Any:
        has_teacher = isinstance(data, dict) and data.get("teacher")
        return {"frozen": ["embedding", "head"], **data} if has_teacher else data

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.min_lr_ratio != MIN_LR_RATIO:
            raise ValueError(f"`min_lr_ratio` must be {MIN_LR_RATIO} in a cluster step, not {self.min_lr_ratio}")
        if self.targets and not self.teacher:
            raise ValueError(f"`teacher` is required when `targets` is set (targets={self.targets!r})")
        if DEV_SUITE in self.suites:
            raise ValueError(f"`suites` cannot use the name {DEV_SUITE!r}: it is the dev split of `corpus`")
        return self

    @property
    def single_machine_step(self) -> CorpusTrainingStep:
        """The equivalent step on one machine, in which batch n is step n + 1."""
        step_type = DistilStep if self.teacher else TrainStep
        shared_fields = step_type.model_fields.keys() - {"checkpoint_interval"}
        return step_type.model_validate(self.model_dump(include=shared_fields) | {"max_steps": self.num_batches})

    def get_references(self) -> dict[str, str]:
        return super().get_references() | {f"suite-{name}": corpus for name, corpus in self.suites.items()}

    def get_parameters(self) -> dict[str, Any]:
        return {key: value for key, value in super().get_parameters().items() if key != "suites"}

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        self.single_machine_step.validate_in_graph(steps, inputs)
        for corpus in (self.corpus, *self.suites.values()):
            require_train_sequences(0, corpus, steps)
            if getattr(steps.get(corpus), "dev_sequences", None) == 0:
                raise ValueError(f"validation requires `dev_sequences` > 0 in the corpus step {corpus!r}")
        for name, other in steps.items():
            reference = getattr(other, "checkpoint", None)
            if other.kind == "export" and reference and steps.get(origin := get_reference_origin(reference)) is self:
                choices = [f"{origin}/{BEST_CHECKPOINT_NAME}", f"{origin}/{LAST_CHECKPOINT_NAME}"]
                if reference not in choices:
                    raise ValueError(f"`checkpoint` of step {name!r} must be {' or '.join(choices)}, not {reference}")
                if other.get_references()["model"] != self.model:
                    raise ValueError(f"`model` of step {name!r} must be {self.model!r}, which has the frozen tensors")

    def prepare_for_replay(self, steps: Mapping[str, Step]) -> Self:
        step = self.single_machine_step.prepare_for_replay(steps)
        return self.model_copy(update={"targets": getattr(step, "targets", None)})

    def build_config(self, context: StepContext) -> DistributedConfig:
        """Return the configuration of the distributed training library."""
        return DistributedConfig(
            optimizer=OptimizerConfig(**self.model_dump(include=set(OptimizerConfig.model_fields))),
            data=self.single_machine_step.data_config,
            exact=self.exact,
            suites=list(self.suites),
            start_files=context.get_input_paths("start") if self.start else None,
            rules=self.rules,
            num_batches=self.num_batches,
            epochs=self.epochs,
            cooldown_steps=self.cooldown_steps,
            round_seconds=self.round_seconds,
            grace_seconds=self.grace_seconds,
            checkpoint_interval=self.checkpoint_interval,
            outer_learning_rate=self.outer_learning_rate,
            outer_momentum=self.outer_momentum,
        )

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.training.distributed.run import DistributedRun
        from samebits._reproduce.training.distributed.runner import run_distributed_training

        pool_config = None
        if placement := context.options.get("placement"):
            pool_config = PoolConfig(
                **placement,
                backend=context.tools.backend,
                threads=context.threads,
                input_directory=INPUT_DIRECTORY,
                input_names=[f"{role}/{name}" for role in _WORKER_ROLES for name in context.inputs.get(role, ())],
            )
        run = DistributedRun(self.build_config(context), INPUT_DIRECTORY, arithmetic, create_run_store(context))
        return run_distributed_training(run, pool_config, context.options.get("replay"))

    def get_cluster_variables(self) -> dict[str, str]:
        return get_access_variables()

    def get_worker_platform(self, facts: Facts) -> str:
        return f"workers with {' and '.join(sorted(set(facts['workers'].values())))}"

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        ledgers = [RoundLedger.load(files[LEDGER_NAME]) for files in (published, rebuilt)]
        assignments = [[contribution.batches for contribution in ledger.contributions] for ledger in ledgers]
        if assignments[0] != assignments[1]:
            raise Mismatch("the rebuilt ledger has a different batch assignment than the published one")
        published_loss, rebuilt_loss = (ledger.last_validation.loss for ledger in ledgers)
        return {"last validation loss": (published_loss, rebuilt_loss)}
