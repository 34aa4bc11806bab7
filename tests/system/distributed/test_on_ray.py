"""Tests with real Ray, always in a network namespace with no external route."""

import json
import os
import re
import shutil

import pytest

from samebits._verify.core.codes.training import LedgerCode, ReplayCode
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.records.round_ledger import RoundLedger
from tests.drill.recipe import write_recipe
from tests.support.cli import run_samebits
from tests.support.local_ray import provide_ray, run_in_namespace
from tests.support.models import compute_sha256
from tests.support.prerequisites import require_program


@pytest.fixture(scope="module", autouse=True)
def ray_tools(toolchain):
    """The Ray toolchain, installed first because the namespace has no network access."""
    return provide_ray(toolchain)


def read_step_record(directory):
    return json.loads((directory / "manifest.json").read_text())["steps"]["rounds"]


def test_local_ray_uses_only_loopback(local_run):
    listening = set(re.findall(r"(?m)^(?:tcp|udp) +\S+ +\d+ +\d+ +(\S+):\d+ ", local_run[1]))
    assert listening and listening <= {"127.0.0.1", "[::ffff:127.0.0.1]"}
    # Only loopback has a route, so the kernel counts every attempt to reach another address.
    names, counts = (line.split() for line in re.findall(r"(?m)^Ip: .*", local_run[1]))
    assert counts[names.index("OutNoRoutes")] == "0"
    assert re.findall(r"Ip6OutNoRoutes\s+(\d+)", local_run[1]) in ([], ["0"])


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["auto", "landlock"])
def test_local_ray_runs_in_sandbox(tmp_path, sandbox):
    write_recipe(tmp_path, num_batches=60, round_seconds=0.04)
    exit_code, output = run_in_namespace(
        "$SAMEBITS release $DIR --out $DIR --workers 2", DIR=tmp_path, SAMEBITS_SANDBOX=sandbox
    )
    assert exit_code == 0 and "local-2" in output.partition("a second time")[2], output


def test_second_build_replays_ledger_on_two_workers(local_run):
    second_build_output = local_run[1].partition("a second time")[2]
    assert "local-1" in second_build_output and "local-2" in second_build_output
    assert read_step_record(local_run[0])["facts"]["workers"].keys() == {"local-1", "local-2"}


def test_rebuild_replays_ledger_in_sandbox(local_run, tmp_path):
    release_directory, _, env = local_run
    require_program("bwrap")
    outcome = run_samebits("reproduce", release_directory, "--out", tmp_path / "out", "--json", env=env)
    expected_notes = {("sandbox", VerifyCode.SANDBOX), ("drill", VerifyCode.UNCHECKED_FIELDS)}
    assert (outcome.exit_code, outcome.get_codes("note")) == (0, expected_notes), outcome.stderr
    assert (read_step_record(release_directory)["hermetic"], read_step_record(tmp_path / "out")["hermetic"]) == (
        False,
        True,
    )


def test_rebuild_requires_ledger(local_run, tmp_path):
    shutil.copytree(local_run[0], tmp_path / "release", ignore=shutil.ignore_patterns("ledger.jsonl"))
    outcome = run_samebits("reproduce", tmp_path / "release", "--out", tmp_path / "out")
    assert outcome.exit_code == 3 and "rounds/ledger.jsonl" in outcome.stderr


def forge_release(release_directory, copy, change):
    """Copy a release and modify round 1 of its ledger, with a valid hash chain and a matching manifest."""
    shutil.copytree(release_directory, copy)
    path = copy / "rounds" / "ledger.jsonl"
    ledger, original_sha256 = RoundLedger.load(path), compute_sha256(path)
    events = [change(event) if event is ledger.rounds[1] else event for event in ledger.entries]
    path.write_bytes(RoundLedger(ledger.header, events).to_bytes())
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace(original_sha256, compute_sha256(path)))
    return copy


def test_replay_reports_worker_and_round_of_forged_delta(local_run, tmp_path):
    def corrupt_delta(round_event):
        first, second = round_event.shares
        return round_event.model_copy(update={"shares": [first, second.model_copy(update={"delta": "0" * 64})]})

    release_directory = forge_release(local_run[0], tmp_path / "forged", corrupt_delta)
    # The replay needs no other worker's state.
    (release_directory / "rounds" / "round-00001-local-1.safetensors").unlink()
    outcome = run_samebits(
        "replay", release_directory, "--rounds", 1, "--worker", "Local-2", "--json", env=local_run[2]
    )
    assert (outcome.exit_code, outcome.get_targets()) == (
        1,
        {("rounds: round 1, worker local-2", ReplayCode.FIELD, "delta")},
    )
    assert not any("round 0," in check["subject"] for check in outcome.json["checks"])


def test_verify_reports_checkpoint_that_differs_from_ledger(local_run, tmp_path):
    assert run_samebits("verify", local_run[0] / "manifest.json").exit_code == 0
    release_directory = forge_release(
        local_run[0], tmp_path / "forged", lambda event: event.model_copy(update={"weights": "0" * 64})
    )
    failure = ("rounds/round-00002.safetensors", LedgerCode.CHECKPOINT)
    assert failure in run_samebits("verify", release_directory / "manifest.json", "--json").get_codes()


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        (["--rounds", "5:999"], ["--rounds"]),
        (["--worker", "local-1"], ["--worker", "--rounds"]),
        (["--rounds", "0", "--worker", "locl-1"], ["--worker", "local-1"]),
        (["--rounds", "a"], ["--rounds"]),
        (["--cluster", "ray://host"], ["--cluster", "ray://host"]),
    ],
)
def test_replay_rejects_invalid_options(local_run, options, expected_names):
    outcome = run_samebits("replay", local_run[0], *options, env=local_run[2])
    assert outcome.exit_code == 2 and all(name in outcome.stderr for name in expected_names)


def test_rejects_workers_with_different_inputs_or_packages(local_run, ray_tools, tmp_path):
    shutil.copytree(
        local_run[0], release_directory := tmp_path / "release", ignore=shutil.ignore_patterns("manifest.json")
    )
    recipe = release_directory / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("seed = 3", "seed = 4"))
    for name, text in {"copies/corpus/train.u32": "other", "old/torch-1.0.dist-info/METADATA": "Version: 1.0"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    script = """
        export RAY_AUTH_TOKEN_PATH=$DIR/token
        $SAMEBITS node --port 7000 --name ash --inputs $DIR/copies 2>$DIR/node.log &
        until grep -qs "is up" $DIR/node.log; do sleep 0.2; done
        PYTHONPATH=$DIR/old:$LOCKED:$PYTHONPATH RAY_AUTH_MODE=token $RAY_PYTHON -c "$PLAIN_NODE" &
        $SAMEBITS release $DIR/release --out $DIR/out --cluster 127.0.0.1:7000 --workers 2 --no-sandbox
    """
    plain_node = (
        "import signal; from samebits._reproduce.training.distributed.ray_nodes import *\n"
        "with start_node('elm', 1, WorkerSettings(), head='127.0.0.1:7000'): signal.pause()"
    )
    locked = os.pathsep.join(map(str, ray_tools.environments.values()))
    exit_code, output = run_in_namespace(
        script, DIR=tmp_path, LOCKED=locked, RAY_PYTHON=ray_tools.python, PLAIN_NODE=plain_node, **local_run[2]
    )
    assert exit_code == 2, output
    assert re.search(r"\n  ash: .*corpus/train\.u32", output), output
    assert re.search(r"\n  elm: .*torch 1\.0", output), output
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600


def test_node_requires_token(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    exit_code, output = run_in_namespace("timeout 60 $SAMEBITS node")
    assert exit_code == 2 and "RAY_AUTH_TOKEN_PATH" in output


@pytest.mark.parametrize(
    "options", ["--namespaces --batches 550", pytest.param("", marks=pytest.mark.slow)], ids=["short", "whole"]
)
def test_fault_injection_drill(tmp_path, options):
    exit_code, output = run_in_namespace(f"$PYTHON -m tests.drill --out $DIR {options}", DIR=tmp_path / "out")
    assert exit_code == 0, output
    log = (tmp_path / "out" / "rounds" / "train.log").read_text()
    expected_messages = ["fir left; requeued", "oak joins", *["elm left", "elm joins"] * bool(options), "resume: round"]
    assert [message for message in expected_messages if message not in log] == []
    assert "ash left" not in log and "oak left" not in log
    assert re.search(r"resume: .*optimizer states of \[.*\"ash\"", log)
    assert len(set(re.findall(r"(\w+) kernels", log))) > 1
    assert read_step_record(tmp_path / "out")["hermetic"] is False


def add_extra_tensor(manifest):
    tensors = manifest["files"]["rounds/best.safetensors"]["contents"]["tensors"]
    tensors.append(tensors[0] | {"name": "weights/extra"})


@pytest.mark.parametrize(
    ("change", "code", "target"),
    [
        (lambda step: step["outputs"].update({"round-00099.safetensors": "0" * 64}), LedgerCode.OUTPUTS, None),
        (lambda step: step["outputs"].update({"train.log": "0" * 64}), LedgerCode.LOG, None),
        (lambda step: step["parameters"].update(checkpoint_every=2), LedgerCode.PARAMETER, "checkpoint_every"),
        (lambda step: step["parameters"].update(warmup=1), LedgerCode.PARAMETER, "warmup"),
        (lambda step: step["facts"].update(tokens=1), LedgerCode.FACT, "tokens"),
        (lambda step: step["published"].pop("ledger.jsonl"), LedgerCode.PRESENCE, None),
        (add_extra_tensor, LedgerCode.CHECKPOINT, None),
    ],
)
def test_verify_checks_manifest_against_ledger(local_run, tmp_path, change, code, target):
    manifest = json.loads((local_run[0] / "manifest.json").read_text())
    change(manifest if change is add_extra_tensor else manifest["steps"]["rounds"])
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    outcome = run_samebits("verify", tmp_path / "manifest.json", "--files", local_run[0], "--json")
    assert (code, target) in {failure[1:] for failure in outcome.get_targets()}, outcome.stdout


def test_loopback_node_rejects_remote_head():
    exit_code, output = run_in_namespace(
        "ip address add 10.99.0.1 dev lo; $SAMEBITS node --cluster 10.99.0.1:7000 --name ash"
    )
    assert exit_code == 2 and "--listen" in output


def test_ray_exits_when_node_is_killed(tmp_path):
    script = """
        RAY_AUTH_TOKEN_PATH=$DIR/token $SAMEBITS node 2>$DIR/node.log &
        until grep -qs "is up" $DIR/node.log || ! kill -0 $!; do sleep 0.2; done
        pgrep -x raylet && kill -9 $(pgrep -P $!) || exit 9
        for _ in $(seq 100); do
            ps -A -o stat=,comm= | grep -E "^[^Z].* (raylet|gcs_server)" || exit 0
            sleep 0.2
        done
        exit 1
    """
    exit_code, output = run_in_namespace(script, DIR=tmp_path)
    assert exit_code == 0, output
