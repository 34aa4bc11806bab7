"""Runs distributed training in this process, with a scripted worker pool instead of Ray and real timing."""

from contextlib import contextmanager

import tests.support.pinned_torch  # noqa: F401 - isort: skip

from samebits._reproduce.engine.step import INPUT_DIRECTORY
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.steps._training_base import create_run_store
from samebits._reproduce.training.arithmetic import use_arithmetic
from samebits._reproduce.training.distributed.coordinator import Coordinator
from samebits._reproduce.training.distributed.inner_trainer import InnerTrainer
from samebits._reproduce.training.distributed.ledger_replay import LedgerReplayer
from samebits._reproduce.training.distributed.run import DistributedRun
from samebits._verify.records.round_ledger import JoinEvent, RoundLedger
from tests.drill.recipe import write_recipe
from tests.support.in_process import create_step_context


def make_inputs(directory, **keys):
    """Return the cluster step of the drill's recipe, and its input directories."""
    steps = RecipeFile.load(write_recipe(directory, **keys)).recipe.steps
    for name in ("corpus", "blank"):
        with create_step_context(
            directory / name, tokenizer=directory / "tokenizer", documents=directory / "text"
        ) as context:
            steps[name].run(context)
    return steps["rounds"], {"model": directory / "blank" / "out", "corpus": directory / "corpus" / "out"}


class SimulatedCrash(Exception):
    pass


class ScriptedWorkerPool:
    """`speeds` maps each worker to its steps per round. The other arguments use this pool's round numbers."""

    def __init__(self, speeds, *, joins=None, lost=(), tamper=None, crash_round=None):
        self.speeds, self._joins, self._lost = speeds, joins or {}, lost
        self._tamper, self._crash_round = tamper or {}, crash_round
        self.states, self.round_number = {}, 0

    def attach_run(self, run, trainer):
        self.run, self._trainer = run, trainer
        return self

    def poll_membership_events(self):
        for name in self.speeds:
            if name not in self.states and self.round_number in self._joins.get(name, [0]):
                self.states[name] = self.run.load_worker_state(name)
                yield JoinEvent(worker=name, platform="a script")

    def get_step_seconds(self, worker):
        return self.run.config.round_seconds / self.speeds[worker]

    def train_round(self, weights, assignments, *, include_state):
        if self.round_number == self._crash_round:
            self.run.recorder.flush()
            raise SimulatedCrash
        results = [self._train_worker(weights, assignment, include_state) for assignment in assignments]
        self.round_number += 1
        return results

    def _train_worker(self, weights, assignment, include_state):
        name, speed = assignment.worker, self.speeds[assignment.worker]
        if (name, self.round_number) in self._lost:
            return "it was lost"
        assignment = assignment._replace(batches=assignment.batches[:speed], lr_factors=assignment.lr_factors[:speed])
        result = self._trainer.replay_round(weights, assignment, self.states[name])
        self.states[name] = result.state
        if corrupt_delta := self._tamper.get((name, self.round_number)):
            corrupt_delta(next(iter(result.delta.values())))
        seconds = self.run.config.round_seconds * result.step_count / speed
        return result._replace(seconds=seconds, state=result.state if include_state else None)

    def remove_worker(self, worker, reason):
        del self.states[worker]

    def reset_failures(self, worker):
        pass


@contextmanager
def open_run(directory, step, inputs):
    """Yield the run of `step` in `directory`, and its active arithmetic."""
    with create_step_context(directory, **inputs) as context, use_arithmetic(exact=step.exact) as arithmetic:
        yield (
            DistributedRun(step.build_config(context), INPUT_DIRECTORY, arithmetic, create_run_store(context)),
            arithmetic,
        )


def run_live(directory, step, inputs, pool):
    """Train on the scripted `pool`, and return the output directory."""
    with open_run(directory, step, inputs) as (run, arithmetic):
        Coordinator(run, pool.attach_run(run, InnerTrainer(run.config, INPUT_DIRECTORY, arithmetic))).train()
    return directory / "out"


def rebuild_run(directory, step, inputs, published_directory):
    """Rebuild from the ledger in `published_directory`, and return the output directory."""
    with open_run(directory, step, inputs | {"ledger": published_directory / "ledger.jsonl"}) as (run, _):
        LedgerReplayer(run).rebuild()
    return directory / "out"


def replay_run(directory, step, inputs, published_directory, span):
    """Replay `span` from the ledger and checkpoints in `published_directory`, and return the checks."""
    published_inputs = {"ledger": published_directory / "ledger.jsonl", "checkpoint": published_directory}
    with open_run(directory, step, inputs | published_inputs) as (run, _):
        return LedgerReplayer(run).replay(*span)


def read_output_ledger(output_directory):
    return RoundLedger.load(output_directory / "ledger.jsonl")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
