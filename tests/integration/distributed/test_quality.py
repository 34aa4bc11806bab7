from pydoc_data.topics import topics

import pytest

from tests.support.in_process import create_step_context
from tests.support.rounds import ScriptedWorkerPool, make_inputs, run_live

# isort: split

from samebits._reproduce.data.splits import Splits
from samebits._reproduce.engine.step import INPUT_DIRECTORY
from samebits._reproduce.steps.export import ExportStep
from samebits._reproduce.training.arithmetic import use_arithmetic
from samebits._reproduce.training.distillation_targets import NextTokenTargets
from samebits._reproduce.training.loss import evaluate_batch
from samebits._reproduce.training.network import load_network

TEXT = "\n".join(" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))


def compute_held_out_loss(directory, inputs, checkpoint):
    with create_step_context(directory / "export", model=inputs["model"], checkpoint=checkpoint) as context:
        ExportStep(kind="export", model="blank", checkpoint="rounds", type="F32").run(context)
    all_inputs = inputs | {"model": directory / "export" / "out"}
    with create_step_context(directory / "score", **all_inputs), use_arithmetic(exact=False) as native:
        batch = NextTokenTargets(Splits(INPUT_DIRECTORY / "corpus")).build_batch("held-out", range(64))
        return evaluate_batch(load_network(INPUT_DIRECTORY / "model", native), batch)["loss"]


@pytest.mark.slow
def test_three_heterogeneous_workers_match_single_worker_loss(tmp_path):
    """Trains on the text of Python's help topics. Rounds this short need a lower outer momentum."""
    keys = {"num_batches": 2000, "batch_size": 2, "epochs": 1, "learning_rate": 0.002, "outer_momentum": 0.6}
    step, inputs = make_inputs(tmp_path, text=TEXT, arithmetic="native", checkpoint_interval=1000, **keys)
    with create_step_context(tmp_path / "single", **inputs) as context:
        step.single_machine_step.run(context)
    trained = tmp_path / "single" / "out" / "checkpoint-02000.safetensors"

    def train_and_evaluate(name, step, inputs, speeds):
        last = run_live(tmp_path / name, step, inputs, ScriptedWorkerPool(speeds)) / "last.safetensors"
        return compute_held_out_loss(tmp_path, inputs, last)

    continued_step = step.model_copy(
        update={"start": "single", "num_batches": 600, "warmup_steps": 30, "cooldown_steps": 200}
    )
    three_speeds = {"ash": 10, "elm": 6, "fir": 4}
    losses = {
        "train": compute_held_out_loss(tmp_path, inputs, trained),
        "one, continued": train_and_evaluate("a", continued_step, inputs | {"start": trained}, {"ash": 20}),
        "three, continued": train_and_evaluate("b", continued_step, inputs | {"start": trained}, three_speeds),
    }
    print(losses)
    assert losses["three, continued"] <= 1.03 * losses["one, continued"] < 1.03 * losses["train"]
    assert train_and_evaluate("c", step, inputs, three_speeds) <= 1.03 * losses["train"]


@pytest.mark.slow
def test_long_run_from_scratch_matches_single_worker_with_default_momentum(tmp_path):
    keys = {"num_batches": 16_000, "batch_size": 2, "epochs": 8, "learning_rate": 0.002, "checkpoint_interval": 10_000}
    step, inputs = make_inputs(tmp_path, text=TEXT, arithmetic="native", **keys)
    one_worker_loss, three_worker_loss = (
        compute_held_out_loss(
            tmp_path, inputs, run_live(tmp_path / name, step, inputs, ScriptedWorkerPool(speeds)) / "last.safetensors"
        )
        for name, speeds in (("one", {"ash": 100}), ("three", {"ash": 50, "elm": 30, "fir": 20}))
    )
    assert three_worker_loss <= 1.03 * one_worker_loss
