import json
import shutil
import threading
from itertools import count

import pytest
from safetensors.numpy import load_file, save_file

from samebits._pinned.common.errors import Mismatch, SamebitsError
from samebits._verify.core.codes.training import ReplayCode
from samebits._verify.records.ledger import LedgerMismatch, list_failures
from samebits._verify.records.round_ledger import RoundLedger
from tests.support.cli import run_samebits
from tests.support.in_process import create_step_context
from tests.support.rounds import (
    ScriptedWorkerPool,
    SimulatedCrash,
    open_run,
    read_files,
    read_output_ledger,
    rebuild_run,
    replay_run,
    run_live,
)

# isort: split

from samebits._reproduce.engine.store import StepResult, Store
from samebits._reproduce.release.second_build import require_within_tolerance
from samebits._reproduce.steps.export import ExportStep
from samebits._reproduce.training.distributed import inner_trainer
from samebits._reproduce.training.distributed.scheduler import BatchAssignment

SPEEDS = {"ash": 3, "elm": 2, "fir": 1}


def inject_infinity(delta):
    delta.flat[0] = 0x7F80


def flip_delta_bit(delta):
    delta.flat[5] ^= 1


def list_failed_targets(checks):
    return [(check.subject, check.target) for check in list_failures(checks)]


@pytest.fixture(scope="module")
def faulty_run(small_run, tmp_path_factory):
    """elm is lost and rejoins, fir joins late and overflows, and the coordinator crashes in round 5."""
    directory = tmp_path_factory.mktemp("faulty")
    joins, tamper = {"elm": [0, 3], "fir": [1, 4]}, {("fir", 3): inject_infinity}
    with pytest.raises(SimulatedCrash):
        run_live(
            directory,
            *small_run,
            ScriptedWorkerPool(SPEEDS, joins=joins, lost=[("elm", 2)], tamper=tamper, crash_round=5),
        )
    return run_live(directory, *small_run, ScriptedWorkerPool(SPEEDS))


def test_each_batch_is_merged_once_despite_faults(faulty_run):
    events = [json.loads(line) for line in (faulty_run / "ledger.jsonl").read_text().splitlines()[1:]]
    contributions = [contribution for event in events for contribution in event.get("shares", ())]
    assert sorted(batch for contribution in contributions for batch in contribution["batches"]) == list(range(30))
    assert [(event["worker"], event["why"]) for event in events if event["event"] == "leave"] == [
        ("elm", "it was lost"),
        ("fir", "its delta is not finite"),
    ]
    assert run_samebits("audit", faulty_run / "train.log").exit_code == 0


def test_coordinator_resumes_with_worker_states(faulty_run):
    log = (faulty_run / "train.log").read_text()
    # The four rounds merged 3 + 2, 3 + 2 + 1, 3 + 1 and 3 + 2.
    assert 'resume: round 4, 20 of 30 batches merged, optimizer states of ["ash", "elm", "fir"]' in log
    assert "ash joins round 4 as worker 0 (a script), optimizer state at step 12" in log
    state = (faulty_run / "round-00004-ash.safetensors").read_bytes()
    assert b'"updates":"12"' in state[:200]


def test_single_process_rebuild_is_identical(small_run, faulty_run, tmp_path):
    assert read_files(rebuild_run(tmp_path, *small_run, faulty_run)) == read_files(faulty_run)


def test_replays_one_contribution_from_checkpoint(small_run, faulty_run, tmp_path):
    checks = replay_run(tmp_path, *small_run, faulty_run, (4, 4, "elm"))
    assert {check.status for check in checks} == {"ok"}
    assert [check.subject for check in checks if check.target == "delta"] == ["round 4, worker elm"]


def test_corrupt_delta_is_attributed_to_worker_and_round(small_run, tmp_path):
    output_directory = run_live(
        tmp_path / "live", *small_run, ScriptedWorkerPool(SPEEDS, tamper={("elm", 2): flip_delta_bit})
    )
    with pytest.raises(LedgerMismatch) as raised:
        rebuild_run(tmp_path / "rebuild", *small_run, output_directory)
    assert list_failed_targets(raised.value.failures) == [("round 2, worker elm", "delta")]
    for name, expected_failures in {"ash": [], "elm": [("round 2, worker elm", "delta")]}.items():
        checks = replay_run(tmp_path / name, *small_run, output_directory, (2, 2, name))
        assert list_failed_targets(checks) == expected_failures


def test_rebuild_rejects_ledger_with_different_settings(small_run, faulty_run, tmp_path):
    step, inputs = small_run
    with pytest.raises(LedgerMismatch) as raised:
        rebuild_run(tmp_path, step.model_copy(update={"outer_learning_rate": 0.5}), inputs, faulty_run)
    assert list_failed_targets(raised.value.failures) == [("round 0", "weights")]


def test_does_not_resume_from_corrupt_checkpoint(small_run, tmp_path):
    with pytest.raises(SimulatedCrash):
        run_live(tmp_path, *small_run, ScriptedWorkerPool(SPEEDS, crash_round=2))
    state = tmp_path / "unfinished" / "round-00002-elm.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + b"oops")
    assert "resume" not in (run_live(tmp_path, *small_run, ScriptedWorkerPool(SPEEDS)) / "train.log").read_text()


def test_validation_is_asynchronous_and_best_checkpoint_is_saved(small_run, tmp_path, monkeypatch):
    """Validations block until the last round starts, and the first one gets the lowest loss."""
    released, losses = threading.Event(), count(1)

    def evaluate_after_release(network, batch):
        assert released.wait(60)
        return {"top1": 0.5, "loss": next(losses)}

    monkeypatch.setattr(inner_trainer, "evaluate_batch", evaluate_after_release)
    output_directory = run_live(
        tmp_path, *small_run, ScriptedWorkerPool(SPEEDS, tamper={("ash", 4): lambda delta: released.set()})
    )
    best, second, last = (
        load_file(output_directory / f"{name}.safetensors") for name in ("best", "round-00002", "last")
    )
    assert all((best[name] == second[name]).all() and (best[name] != last[name]).any() for name in last)
    assert read_output_ledger(output_directory).get_facts()["best"]["rounds"] == 2
    assert run_samebits("audit", output_directory / "train.log").exit_code == 0


def test_skips_step_that_would_exceed_deadline(small_run, tmp_path, monkeypatch):
    clock = count(0, 10)
    with open_run(tmp_path, *small_run) as (run, _):
        trainer, assignment = run.trainer, BatchAssignment("ash", list(range(9)), 1, [1] * 9)
        trainer.restore_state(None)
        monkeypatch.setattr(inner_trainer, "time", type("Clock", (), {"monotonic": clock.__next__}))
        # Loading the weights ends at 10, and steps end at 20, 30 and 40. The next would end at 50.
        assert trainer.train_round(trainer.copy_weights(), assignment, seconds=49).step_count == 3


def test_partial_start_checkpoint_with_teacher_and_extra_suite(small_run, faulty_run, tmp_path):
    step, inputs = small_run
    tensors = load_file(faulty_run / "last.safetensors")
    tensors["weights/model.norm.weight"] = tensors["weights/model.norm.weight"][:5]
    save_file(tensors, tmp_path / "start.safetensors")
    keys = {"start": "earlier", "teacher": "blank", "suites": {"Other": "corpus"}, "num_batches": 6}
    step = type(step).model_validate(step.model_dump(exclude={"frozen"}) | keys)
    extra_inputs = {
        "start": tmp_path / "start.safetensors",
        "teacher": inputs["model"],
        "suite-other": inputs["corpus"],
    }
    output_directory = run_live(tmp_path / "live", step, inputs | extra_inputs, ScriptedWorkerPool(SPEEDS))
    log = (output_directory / "train.log").read_text().splitlines()
    # One block has 9 tensors. Embedding and head are frozen.
    assert log[1] == 'init: 9 tensors carried, fresh: ["model.norm.weight"]'
    assert " kld " in log[6]
    scores = read_output_ledger(output_directory).best_validation.suites
    assert 0 < scores["dev"].loss < 1 < scores["other"].loss
    assert read_files(rebuild_run(tmp_path / "rebuild", step, inputs | extra_inputs, output_directory)) == read_files(
        output_directory
    )
    save_file({"other": tensors["weights/model.norm.weight"]}, tmp_path / "start.safetensors")
    with pytest.raises(SamebitsError, match="`start`"):
        run_live(tmp_path / "none", step, inputs | extra_inputs, ScriptedWorkerPool(SPEEDS))


def test_native_rebuild_is_checked_against_tolerance(small_run, tmp_path, cache):
    """A one-bit difference in a delta simulates another device, and a large difference simulates a fault."""

    def corrupt_delta(delta):
        delta[...] = 0x4100
        delta[..., 1:] = 0

    step, store = small_run[0].model_copy(update={"arithmetic": "native", "num_batches": 12}), Store(cache)

    def run_second_build(name, change):
        output_directory = run_live(
            tmp_path / name, step, small_run[1], ScriptedWorkerPool(SPEEDS, tamper={("ash", 1): change})
        )
        platform = step.get_worker_platform(read_output_ledger(output_directory).get_facts())
        rebuilt_outputs = store.move_outputs(
            rebuild_run(tmp_path / f"{name}-rebuild", step, small_run[1], output_directory)
        )
        first = StepResult("", store.move_outputs(output_directory), {}, False, platform)
        assert rebuilt_outputs != first.outputs and platform == "workers with a script"
        require_within_tolerance("rounds", step, first, StepResult("", rebuilt_outputs, {}, True, "here"), store)

    run_second_build("near", flip_delta_bit)
    with pytest.raises(Mismatch, match="last validation loss"):
        run_second_build("far", corrupt_delta)


def test_partial_replay_checks_validation_recorded_later(small_run, faulty_run, tmp_path):
    ledger = read_output_ledger(faulty_run)
    reordered_events = sorted(ledger.entries, key=lambda event: event.event == "validation")
    shutil.copytree(faulty_run, tmp_path / "late")
    (tmp_path / "late" / "ledger.jsonl").write_bytes(RoundLedger(ledger.header, reordered_events).to_bytes())
    checks = replay_run(tmp_path / "rebuild", *small_run, tmp_path / "late", (0, 1, None))
    assert [(check.subject, check.status) for check in checks if check.code == ReplayCode.VALIDATION] == [
        ("round 1", "ok")
    ]


def test_exports_best_checkpoint(small_run, faulty_run, tmp_path):
    with create_step_context(
        tmp_path, model=small_run[1]["model"], checkpoint=faulty_run / "best.safetensors"
    ) as context:
        ExportStep(kind="export", model="blank", checkpoint="rounds", type="F32").run(context)
    best, model = (load_file(faulty_run / "best.safetensors"), load_file(tmp_path / "out" / "model.safetensors"))
    assert len(model) == 12 and all((best[f"weights/{name}"] == tensor).all() for name, tensor in model.items())
