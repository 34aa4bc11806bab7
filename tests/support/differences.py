"""Run `diff`, and read its JSON report."""

from samebits._verify.core.codes.diff import CauseCode, DiffCode
from tests.support.cli import run_samebits


def run_diff(*arguments):
    return run_samebits("diff", *arguments, "--json")


def get_mismatches(outcome):
    """Return the (expected, actual) of each mismatch, by (code, target)."""
    return {
        (check["code"], check["target"]): (check["expected"], check["actual"])
        for check in outcome.get_checks("mismatch")
    }


def get_causes(outcome):
    """Return the message of each likely cause, by (code, target)."""
    notes = outcome.get_checks("note")
    return {(note["code"], note["target"]): note["actual"] for note in notes if note["code"] in CauseCode}


def get_cause_codes(outcome):
    """Return the codes of the likely causes."""
    return [code for code, _ in get_causes(outcome)]


def get_content_code(outcome):
    """Return the code of the note that the weights or all contents are identical, or None."""
    codes = (code for _, code in outcome.get_codes("note"))
    return next((code for code in codes if code in (DiffCode.IDENTICAL_WEIGHTS, DiffCode.IDENTICAL_CONTENT)), None)
