"""Reports for the renderer tests."""

from samebits._verify.core.checks import (
    Chart,
    GateResult,
    Report,
    RuleComparison,
    Table,
    create_mismatch,
    create_note,
    create_unchecked,
)
from samebits._verify.core.codes.files import FileCode
from samebits._verify.records.manifest import FORMAT, Manifest

HOSTILE_TEXT = (
    "<script>alert(1)</script><img src=x onerror=alert(1)>\"'&amp; ]]> --> | [a](b) ![c](d) **e** _f_ "
    "`g` ``` [bold]h[/bold] {{ 7*7 }} "
    "www.example.org https://example.org \x1b[2J\x00\u202e\ud800\n# ok forged"
)
ESCAPED_TEXT = HOSTILE_TEXT.encode("unicode_escape").decode()


def build_hostile_report():
    """Return a report with HOSTILE_TEXT in every field that a file can control."""
    text, digest = HOSTILE_TEXT, "0" * 64
    name = text.replace("\ud800", "")
    step = {"kind": name, "key": digest, "inputs": {}, "parameters": {}, "hermetic": True, "outputs": {}}
    return Report(
        text,
        [
            create_mismatch(FileCode.KEY, text, f"kv {text}", {text: text}, text, target=text),
            create_mismatch(FileCode.KEY, text, "kv template", f"a\n{text}", "a\n```\nb", target="template"),
            create_mismatch(
                FileCode.TENSOR, text, f"tensor blk.0.{text}", {"type": text}, {"type": "F32"}, target=f"blk.0.{text}"
            ),
            create_unchecked(FileCode.TENSOR, text, f"tensor {text}", None, text, target=text),
            create_note(FileCode.STRUCTURE, text, text, text),
        ],
        [GateResult(text, text, text, {text: 1.0}, text, comparisons=[RuleComparison(text, text, 0.5, 1.0, False)])],
        Manifest.model_validate({"format": FORMAT, "name": name, "samebits": name, "steps": {name: step}}),
        [Table(text, [text], [[text]])],
        [Chart(text, text, text, {text: [(0, 0), (1, 1)]})],
    )
