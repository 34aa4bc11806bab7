"""The distillation step: its ledger, checkpoints, fault handling and downstream steps."""

import json
import shutil

import numpy as np
import pytest

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import safetensors.torch
import torch

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.steps import get_step_class
from samebits._reproduce.training import run
from samebits._reproduce.training.optimizer import AdamW, NonFiniteError
from samebits._reproduce.training.run_store import RunStore
from samebits._reproduce.training.trainer import Trainer
from samebits._verify.core.codes.training import ReplayCode
from samebits._verify.records.ledger import LedgerMismatch
from tests.support.in_process import run_step
from tests.support.models import flip_bit
from tests.support.recipes import replace_in_file
from tests.support.training import load_model, write_model, write_tokenizer

TRAINING_KEYS = {
    "seed": 5,
    "max_steps": 6,
    "batch_size": 2,
    "learning_rate": 0.01,
    "checkpoint_steps": [3],
    "eval_interval": 2,
}


@pytest.fixture(scope="module")
def step_keys(tmp_path_factory, llama, corpus):
    student = write_model(tmp_path_factory.mktemp("student"), seed=1, intermediate_size=32)
    return {"model": student, "teacher": llama, "corpus": corpus, **TRAINING_KEYS}


@pytest.fixture(scope="module")
def distilled_run(tmp_path_factory, step_keys):
    return run_step(tmp_path_factory.mktemp("distilled"), "distil", **step_keys)


def read_ledger_lines(result):
    return [json.loads(line) for line in (result / "ledger.jsonl").read_text().splitlines()]


class SimulatedCrash(BaseException):
    pass


def intercept_call(monkeypatch, owner, name, call_number, action):
    """Patch `owner.name` to run `action` before call number `call_number`. Returns the list of calls."""
    original, calls = getattr(owner, name), []

    def count_call(*arguments):
        calls.append(None)
        if len(calls) == call_number:
            action(*arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, count_call)
    return calls


def raise_crash(*_):
    raise SimulatedCrash


def test_dev_loss_decreases_and_batches_are_distinct(distilled_run):
    dev = [line["dev"]["loss"] for line in read_ledger_lines(distilled_run) if line["dev"]]
    assert len(dev) == 4 and dev[-1] < dev[0]
    assert len({line["batch"] for line in read_ledger_lines(distilled_run)[1:]}) == 6
    assert distilled_run.facts["positions"] == 6 * 2 * 71
    assert sorted(distilled_run.read_files()) == [
        "checkpoint-00003.safetensors",
        "checkpoint-00006.safetensors",
        "ledger.jsonl",
    ]


def test_stored_targets_match_live_teacher(step, step_keys, distilled_run):
    targets = step("targets", model=step_keys["teacher"], corpus=step_keys["corpus"], num_sequences=20)
    assert (
        step("distil", **step_keys, targets=targets, activation_checkpointing=True, cpu_offload=True).read_files()
        == distilled_run.read_files()
    )
    assert np.load(targets / "train.npy")["ids"].shape == (20, 71, 64)


@pytest.mark.parametrize(
    ("owner", "name", "call_number", "steps_left"),
    [
        (Trainer, "train_step", 2, 6),
        (AdamW, "apply_gradients", 14, 3),
        (run, "save_checkpoint", 2, 3),
        (RunStore, "publish", 1, 0),
    ],
)
def test_interrupted_run_resumes_to_identical_bytes(
    step, step_keys, distilled_run, tmp_path, monkeypatch, owner, name, call_number, steps_left
):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        intercept_call(patch, owner, name, call_number, raise_crash)
        step("distil", work=tmp_path, **step_keys)
    with (tmp_path / "unfinished/ledger.jsonl").open("a") as stream:
        stream.write('{"step": 9, "lo')
    steps = intercept_call(monkeypatch, Trainer, "train_step", 0, None)
    assert (
        step("distil", work=tmp_path, **step_keys).read_files() == distilled_run.read_files()
        and len(steps) == steps_left
    )


@pytest.mark.parametrize(
    "damaged", ["checkpoint-00003.safetensors", "checkpoint-00004.safetensors", "ledger.jsonl", None]
)
def test_resumes_from_periodic_checkpoint_unless_corrupt(
    step, step_keys, distilled_run, tmp_path, monkeypatch, damaged
):
    monkeypatch.setattr(run, "_MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(run, "_MIN_TRAIN_TO_SAVE_TIME_RATIO", 0)
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        intercept_call(patch, Trainer, "train_step", 5, raise_crash)
        step("distil", work=tmp_path, **step_keys)
    if damaged:
        flip_bit(path := tmp_path / "unfinished" / damaged, path.stat().st_size - 20)
    steps = intercept_call(monkeypatch, Trainer, "train_step", 0, None)
    assert step("distil", work=tmp_path, **step_keys).read_files() == distilled_run.read_files()
    assert len(steps) == (6 if damaged else 2)


def test_diverging_run_reports_first_step_and_tensor(step, step_keys, distilled_run, monkeypatch):
    def perturb_weight(optimizer, gradients, _rate):
        assert "model.layers.1.mlp.up_proj.weight" in gradients
        optimizer.weights["model.layers.1.mlp.up_proj.weight"][0, 0] += 1e-3

    intercept_call(monkeypatch, AdamW, "apply_gradients", 7, perturb_weight)
    steps = intercept_call(monkeypatch, Trainer, "train_step", 0, None)
    with pytest.raises(LedgerMismatch) as raised:
        step("distil", ledger=distilled_run / "ledger.jsonl", **step_keys)
    failures = [(check.subject, check.code, check.target) for check in raised.value.failures]
    assert failures == [("step 3", ReplayCode.WEIGHTS, "model.layers.1.mlp.up_proj.weight")]
    assert len(steps) == 3


def test_non_finite_loss_stops_run_and_keeps_checkpoint(step, step_keys, distilled_run, tmp_path, monkeypatch):
    intercept_call(
        monkeypatch,
        Trainer,
        "train_step",
        5,
        lambda trainer, *_: trainer.network.loaded_weights["model.norm.weight"].fill_(3e38),
    )
    with pytest.raises(NonFiniteError, match=r"step 5\b.*checkpoint-00003"):
        step("distil", work=tmp_path, **step_keys)
    name = "checkpoint-00003.safetensors"
    assert (tmp_path / "unfinished" / name).read_bytes() == (distilled_run / name).read_bytes()


def test_split_run_matches_single_run(step, step_keys, distilled_run):
    first = step("distil", **step_keys | {"max_steps": 3}, lr_decay_steps=6)
    rest = step(
        "distil", **step_keys | {"checkpoint_steps": []}, resume=first / "checkpoint-00003.safetensors", first_step=4
    )
    assert (
        rest.read_files()["checkpoint-00006.safetensors"] == distilled_run.read_files()["checkpoint-00006.safetensors"]
    )


def test_non_finite_dev_loss_stops_run(step, llama, corpus):
    with pytest.raises(NonFiniteError, match=r"step 1\b.*dev"):
        step("train", model=llama, corpus=corpus, **TRAINING_KEYS | {"learning_rate": 1e30, "eval_interval": 1})


def test_accepts_equivalent_tokenizer_serialization(step, step_keys, tmp_path):
    path = shutil.copytree(step_keys["model"], tmp_path / "older") / "tokenizer.json"
    table = json.loads(path.read_text())
    table["model"]["merges"] = ["z z"]
    del table["model"]["ignore_merges"]
    path.write_text(json.dumps(table))
    assert step("capture", model=path.parent, corpus=step_keys["corpus"], num_sequences=1).facts["tokens"] == 72


def test_rejects_incompatible_inputs_before_training(step, step_keys, distilled_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", raise_crash)
    other_tokens = write_tokenizer(shutil.copytree(step_keys["model"], tmp_path / "other"), end="<|stop|>")
    deeper = shutil.copytree(step_keys["model"], tmp_path / "deeper")
    (deeper / "config.json").write_text(
        json.dumps(json.loads((deeper / "config.json").read_text()) | {"num_hidden_layers": 3})
    )
    tied = shutil.copytree(step_keys["model"], tmp_path / "tied")
    replace_in_file(tied / "config.json", '"tie_word_embeddings": false', '"tie_word_embeddings": true')
    small = write_model(tmp_path / "small", vocab_size=200, eos_token_id=0)
    for changes, parameter_pattern in [
        ({"model": tied}, "tie_word_embeddings"),
        ({"model": small, "teacher": small}, "vocab_size = 200"),
        ({"model": other_tokens}, "`model` and `corpus`"),
        ({"teacher": other_tokens}, "`teacher` and `corpus`"),
        ({"teacher": write_model(tmp_path / "larger", vocab_size=384)}, "model.*320.*teacher.*384"),
        ({"max_steps": 13}, r"(?=.*\b24\b).*\b26\b"),
        ({"model": deeper}, r"config\.json.*model\.layers\.2\."),
        ({"resume": distilled_run / "checkpoint-00003.safetensors", "frozen": []}, "`frozen`"),
        ({"resume": step_keys["model"] / "model.safetensors"}, r"model\.safetensors.*format"),
    ]:
        with pytest.raises(SamebitsError, match=parameter_pattern):
            step("distil", **step_keys | changes)


def test_sharded_export_loads_in_transformers_and_scores_match_torch(step, step_keys, distilled_run):
    checkpoint = distilled_run / "checkpoint-00006.safetensors"
    result = step("export", model=step_keys["model"], checkpoint=checkpoint, max_shard_bytes=60_000)
    student, trained = load_model(result.directory), safetensors.torch.load_file(checkpoint)
    assert len(list(result.directory.glob("model-*-of-00003.safetensors"))) == 3
    for name, before in load_model(step_keys["model"]).state_dict().items():
        assert torch.equal(student.state_dict()[name], trained.get(f"weights/{name}", before).bfloat16().float())

    evidence = json.loads(
        (
            step("score", model=result, reference=step_keys["teacher"], corpus=step_keys["corpus"]) / "evidence.json"
        ).read_text()
    )
    tokens = torch.from_numpy(np.fromfile(step_keys["corpus"] / "held-out.u32", "<u4").astype(int)).view(2, 72)
    with torch.no_grad():
        p, q = (
            model(tokens).logits.flatten(0, 1).double().log_softmax(-1)
            for model in (student, load_model(step_keys["teacher"]))
        )
    _, kld, reference_pick, variant_pick, *_ = map(list, zip(*evidence["positions"], strict=True))
    assert kld == pytest.approx((p.exp() * (p - q)).sum(-1).tolist(), abs=2e-5)
    assert (reference_pick, variant_pick) == (q.argmax(-1).tolist(), p.argmax(-1).tolist())


@pytest.mark.parametrize("kind", ["capture", "targets", "distil", "score"])
def test_native_tolerance_accepts_native_and_rejects_other_model(step, step_keys, kind):
    shared = {"model": step_keys["teacher"], "corpus": step_keys["corpus"]}
    base_keys = {"distil": step_keys, "score": shared | {"reference": step_keys["teacher"]}}.get(
        kind, shared | {"num_sequences": 4}
    )
    other = (
        {"model": step_keys["teacher"]}
        if kind == "distil"
        else {"model": write_model(step_keys["model"].with_name(f"other-{kind}"), seed=9)}
    )
    exact, native, wrong = (step(kind, **base_keys | overrides) for overrides in ({}, {"arithmetic": "native"}, other))
    assert (exact.facts["arithmetic"], native.facts["arithmetic"]) == ("exact/1", "native float32")
    native_step = get_step_class(kind).model_construct(arithmetic="native")

    def is_within_tolerance(rebuilt):
        drift = native_step.measure_drift(
            *({path.name: path for path in result.directory.iterdir()} for result in (exact, rebuilt))
        )
        return all(
            native_step.tolerance[name].check_metric("", name, *values, "deep").status == "ok"
            for name, values in drift.items()
        )

    assert not native_step.exact and is_within_tolerance(native) and not is_within_tolerance(wrong)
