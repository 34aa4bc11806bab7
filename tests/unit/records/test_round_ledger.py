import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.importers.cluster_log.writer import LogWriter
from samebits._verify.records.ledger import Ledger
from samebits._verify.records.round_ledger import (
    JoinEvent,
    LeaveEvent,
    RefusalEvent,
    ResumeEvent,
    RoundEvent,
    RoundLedger,
    RoundLedgerHeader,
    ValidationEvent,
    WorkerContribution,
)
from tests.support.cli import run_samebits

DIGEST = "0" * 64
HEADER = RoundLedgerHeader(
    arithmetic="exact/1",
    objective="nll",
    epochs=2,
    batches=10,
    warmup=5,
    cooldown=4,
    round_seconds=60,
    train_rows=20,
    suites={"dev": 3},
    names=["a", "b"],
    fresh=["b"],
    weights=DIGEST,
)


def make_round(number, *, saved=False, **batches):
    contributions = [
        WorkerContribution(
            worker=name, batches=indices, pace=2, tokens=590 * len(indices), loss=2.5, delta=DIGEST, seconds=59
        )
        for name, indices in batches.items()
    ]
    return RoundEvent(number=number, shares=contributions, weights=DIGEST, saved=saved, seconds=61, outer_seconds=0.5)


def make_join(name):
    return JoinEvent(worker=name, platform="a Mac")


def make_validation(rounds, loss):
    return ValidationEvent(rounds=rounds, suites={"dev": {"accuracy": 0.5, "loss": loss}})


EVENTS = [
    *(make_join("ash"), make_join("elm"), make_round(0, ash=[0, 2], elm=[1], saved=True)),
    *(ResumeEvent(), make_join("ash"), make_join("elm"), RefusalEvent(worker="yew", why="its corpus is another")),
    *(LeaveEvent(worker="elm", why="it was lost", requeued=2), make_round(1, ash=[3, 5, 6]), make_validation(1, 2.0)),
    *(make_round(2, ash=[4, 7, 8, 9], saved=True), make_validation(3, 2.25)),
]


def read_content(tmp_path, content, **options):
    (path := tmp_path / "ledger.jsonl").write_bytes(content)
    return RoundLedger.load(path, **options)


def render_log(events):
    writer = LogWriter(HEADER)
    for event in events:
        writer.add_event(event)
    return writer.drain_text()


def test_log_has_published_format_and_passes_audit(tmp_path):
    lines = render_log(EVENTS).splitlines()
    assert lines[1] == 'init: 1 tensors carried, fresh: ["b"]'
    # 7 batches remain, at 3 per 61 s. The learning rate factor is (3 + 1) / 5.
    assert lines[5] == (
        "round 0: 3/10 lr\u00d70.800 eta 2m | ash 2 steps 20 tok/s nll 2.5000"
        " | elm 1 steps 10 tok/s nll 2.5000 | 61.000s, closed 1.000s past the deadline, outer step 0.500s"
    )
    assert lines[6] == "worker 0 round 0: 2 steps 20 tok/s nll 2.5000 | waited 2.000s, state kept"
    assert 'resume: round 1, 3 of 10 batches merged, optimizer states of ["ash", "elm"]' in lines
    assert "cluster: ash joins round 1 as worker 0 (a Mac), optimizer state at step 2" in lines
    assert lines[-1] == "saved last.safetensors at 10 batches, 2 epochs"
    (tmp_path / "train.log").write_text(render_log(EVENTS))
    outcome = run_samebits("audit", tmp_path / "train.log", "--json")
    assert outcome.exit_code == 0
    assert {code for _, code in outcome.get_codes("note")} == {
        AuditCode.COVERAGE,
        AuditCode.WORKER_WAIT,
        AuditCode.WORKER_LOST,
    }


def test_late_validation_is_logged_after_its_round():
    assert render_log(EVENTS[:9]).splitlines()[-1].startswith("worker 1 round 0")
    assert render_log(EVENTS[:10]).splitlines()[8:10] == [
        "val @3: dev 0.500/2.000",
        "saved round-00001.safetensors at 3 batches, 0 epochs, the best so far",
    ]


@pytest.mark.parametrize(
    "transform", [lambda text: text, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n")]
)
def test_round_trip(tmp_path, transform):
    ledger = read_content(tmp_path, transform(RoundLedger(HEADER, EVENTS).to_bytes()))
    assert ledger.entries == EVENTS
    assert (ledger.best_validation.rounds, ledger.get_facts()["tokens"]) == (1, 5900)
    assert ledger.worker_state_files == {"ash": "round-00001-ash.safetensors", "elm": "round-00001-elm.safetensors"}


def test_requeued_batches_are_first_and_lr_follows_merged_count():
    ledger = RoundLedger(HEADER, EVENTS[:9])
    assert ledger.list_pending_batches(3) == [4, 7, 8]
    assert ledger.compute_lr_factors(4, 2) == pytest.approx([1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize(
    "event",
    [
        pytest.param(make_round(1, ash=[2]), id="batch merged in an earlier round"),
        pytest.param(make_round(1, ash=[3], elm=[3]), id="batch merged twice in one round"),
        pytest.param(make_round(1, ash=[10]), id="batch out of range"),
        pytest.param(make_round(1, oak=[3]), id="contribution of a non-member"),
        pytest.param(make_round(2, ash=[3]), id="skipped round"),
        pytest.param(make_round(1, ash=list(range(3, 10))), id="last round without checkpoint"),
        pytest.param(make_join("ash"), id="member joins"),
        pytest.param(LeaveEvent(worker="oak", why="", requeued=0), id="non-member leaves"),
        pytest.param(make_validation(2, 1), id="validation without checkpoint"),
    ],
)
def test_rejects_invalid_event_with_valid_chain(tmp_path, event):
    ledger = RoundLedger(HEADER, EVENTS[:3])
    # The base class extends the hash chain without validating the event.
    Ledger.append(ledger, event)
    with pytest.raises(SamebitsError, match=r"ledger\.jsonl, line 5:"):
        read_content(tmp_path, ledger.to_bytes(), unfinished=True)


@pytest.mark.parametrize(
    ("corrupt", "location"),
    [
        pytest.param(lambda text: text.replace(b'"tokens": 1770', b'"tokens": 1771'), ", line 10:", id="broken chain"),
        pytest.param(lambda text: b"\n".join(text.split(b"\n")[:11]), ":", id="unmerged batches"),
        pytest.param(lambda text: b"\n".join(text.split(b"\n")[:12]), ":", id="missing validation"),
        pytest.param(lambda text: text.replace(b'"elm"', b'"../elm"'), ", line 3:.*worker", id="path in a worker name"),
        pytest.param(lambda text: text + b"[]", ", line 14:", id="not an object"),
        pytest.param(lambda text: b"", ":", id="empty"),
    ],
)
def test_rejects_corrupt_ledger(tmp_path, corrupt, location):
    with pytest.raises(SamebitsError, match=rf"ledger\.jsonl{location}"):
        read_content(tmp_path, corrupt(RoundLedger(HEADER, EVENTS).to_bytes()))


def test_unfinished_ledger_allows_truncated_line(tmp_path):
    assert read_content(tmp_path, RoundLedger(HEADER, EVENTS).to_bytes()[:-30], unfinished=True).entries == EVENTS[:-1]
