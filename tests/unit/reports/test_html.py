"""The order of the HTML report's findings."""

from samebits._verify.core.checks import Report, check_equal, create_note
from samebits._verify.core.codes.diff import CauseCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.reports.html import render_html


def test_findings_are_ordered_by_code():
    checks = [
        create_note(VerifyCode.SCOPE, "m.gguf", "claim-4", ""),
        check_equal(FileCode.SHA256, "m.gguf", "claim-3", 0, 1),
        check_equal(FileCode.TENSOR, "m.gguf", "claim-2", 0, 1, target="output.weight"),
        create_note(CauseCode.BIT_FLIP, "m.gguf", "claim-1", ""),
    ]
    page = render_html(Report("r", checks))
    offsets = [page.index(text) for text in ("claim-1", "claim-2", "claim-3", 'id="notes"', "claim-4")]
    assert offsets == sorted(offsets)
