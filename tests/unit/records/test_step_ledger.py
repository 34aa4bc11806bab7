import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.codes.training import LedgerCode, ReplayCode
from samebits._verify.records.ledger import list_failures
from samebits._verify.records.step_ledger import LedgerEntry, LedgerHeader, StepLedger
from tests.support.cli import ROOT

DIGESTS = StepLedger.combine_digests(["a" * 64, "b" * 64])
HEADER = LedgerHeader(step=0, arithmetic="exact/1", names=["embedding", "norm"], **DIGESTS)


def make_entry(step, **overrides):
    return LedgerEntry(
        **{"step": step, "batch": "0" * 64, "positions": 8, "rate": 0.1, "loss": 2.5, **DIGESTS} | overrides
    )


def load_content(tmp_path, content, **options):
    (path := tmp_path / "ledger.jsonl").write_bytes(content)
    return StepLedger.load(path, **options)


def test_frozen_ledger_is_serialized_to_its_stored_bytes():
    path = ROOT / "tests/compatibility/0.3.0/tiny-muse/pretrain/ledger.jsonl"
    ledger = StepLedger.load(path)
    assert ledger.check_chain("").status == "ok"
    assert StepLedger(ledger.header, ledger.entries).to_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        StepLedger(HEADER, [make_entry(1), make_entry(2, loss=2.25)]).to_bytes().replace(b"2.25", b"2.75"),
        StepLedger(HEADER, [make_entry(1), make_entry(3)]).to_bytes(),
    ],
    ids=["edited value", "skipped step"],
)
def test_broken_chain_fails_check_and_prevents_resume(tmp_path, content):
    check = load_content(tmp_path, content).check_chain("ledger.jsonl")
    assert (check.code, check.status, check.actual[0]) == (LedgerCode.CHAIN, "mismatch", 2)
    with pytest.raises(SamebitsError):
        load_content(tmp_path, content, unfinished=True)


def test_compare_line_reports_field_and_first_tensor():
    recomputed = make_entry(1, loss=3.0, **StepLedger.combine_digests(["a" * 64, "c" * 64]))
    failures = list_failures(StepLedger(HEADER, [make_entry(1)]).compare_line(recomputed))
    assert [(check.code, check.target) for check in failures] == [
        (ReplayCode.FIELD, "loss"),
        (ReplayCode.WEIGHTS, "norm"),
    ]


def test_compare_line_rejects_step_beyond_ledger():
    failures = list_failures(StepLedger(HEADER).compare_line(make_entry(1)))
    assert [check.code for check in failures] == [ReplayCode.LAST_STEP]
