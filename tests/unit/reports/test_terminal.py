import io
import re

from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from samebits._verify.core.checks import Check, GateResult, Report, RuleComparison, Table, check_equal, create_note
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.core.codes.diff import CauseCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.reports.findings import collect_findings, compact_names
from samebits._verify.reports.terminal import draw_report
from samebits._verify.reports.text_diff import diff_text
from tests.support.cli import run_samebits, start_samebits, wait_for_result
from tests.support.models import write_gguf
from tests.support.reports import ESCAPED_TEXT, build_hostile_report


def render_screen(report, width=250):
    draw_report(report, Console(file=(screen := io.StringIO()), width=width, color_system=None))
    return screen.getvalue()


def check_tensor(name, expected, actual):
    return check_equal(FileCode.TENSOR, "m.gguf", f"tensor {name}", expected, actual, target=name)


def test_grouping_depends_on_code_and_not_on_claim():
    def count_findings(code):
        checks = [check_equal(code, "m.gguf", "any wording", 0, 1, target=f"name.{index}") for index in range(20)]
        return len(collect_findings(Report("r", checks), "mismatch"))

    assert (count_findings(AuditCode.RULE), count_findings(CauseCode.METADATA)) == (20, 20)
    assert (count_findings(FileCode.TENSOR), count_findings(FileCode.PADDING), count_findings(FileCode.KEY)) == (
        1,
        1,
        20,
    )


def test_summary_counts_checks_by_code():
    codes = [FileCode.SHA256, FileCode.KEY, FileCode.TENSOR, FileCode.TENSOR, FileCode.TENSOR_ORDER]
    checks = [
        Check(code=code, subject="m.gguf", claim=f"claim {index}", status="ok") for index, code in enumerate(codes)
    ]
    screen = render_screen(Report("r", checks))
    assert "claim 0, 1 key, 2 tensors, 1 more" in screen
    assert "(5 passed, 0 failed, 0 unchecked)" in screen


def test_groups_similar_tensors_and_separates_outlier():
    checks = [
        check_tensor(f"blk.{layer}.{role}.weight", {"blake3": "a" * 64}, {"blake3": f"{layer:064x}"})
        for layer in range(200)
        for role in ("attn_q", "ffn_up")
        if layer != 7
    ]
    checks.append(check_tensor("blk.7.ffn_up.weight", {"type": "Q4_K"}, {"type": "Q5_K"}))
    screen = render_screen(Report("r", checks), 80)
    assert "398 tensors" in screen
    assert "blk.{0-6,8-199}.attn_q.weight" in screen
    assert "blk.{0-6,8-199}.ffn_up.weight" in screen
    assert "tensor blk.7.ffn_up.weight\n    expected type Q4_K\n    actual   type Q5_K" in screen
    assert screen.count("\n") < 20


@given(st.sets(st.from_regex(r"(blk\.|a|)[0-9]{0,2}(\.[ab]\.[01]|x|)", fullmatch=True).filter(bool)))
def test_compacted_names_round_trip(names):
    expanded = []
    for name in compact_names(names):
        start, numbers, end = re.fullmatch(r"([^{]*)(?:\{(.*)\}(.*))?", name).groups()
        runs = [run.split("-") for run in numbers.split(",")] if numbers else []
        expanded += [f"{start}{n}{end}" for run in runs for n in range(int(run[0]), int(run[-1]) + 1)] or [name]
    assert sorted(expanded) == sorted(names)


def test_fits_80_columns_without_splitting_values():
    wide = Table("Wide", [f"column_{n}" for n in range(12)], [[f"{n}.123456" for n in range(12)]])
    gate = GateResult(
        "q",
        "m",
        "",
        {"top1": 0.9},
        "FAIL",
        False,
        [RuleComparison("top1", ">=", 0.97, 0.9, False)],
        {"top1": (0.8, 0.95)},
    )
    checks = [
        check_equal(FileCode.SHA256, "a-long-name-" * 4, "sha256", "a" * 64, "b" * 64),
        create_note(FileCode.STRUCTURE, "s", "why", "word " * 90),
    ]
    checks.append(check_tensor("t", {"blake3": "c" * 64}, {"blake3": "d" * 64}))
    screen = render_screen(Report("title " * 20, checks, [gate], tables=[wide]), 80)
    assert max(map(len, screen.splitlines())) <= 80
    assert all(word in screen for word in [*(x * 64 for x in "abcd"), *wide.rows[0], *wide.columns[1:]])
    assert "top1 >= 97.00%  90.00%  80.00% to 95.00%  fails by 7.00%" in screen


def test_verify_prints_template_diff(tmp_path):
    write_gguf(tmp_path / "m.gguf", {}, {"tokenizer.chat_template": "one\ntwo\nthree"})
    run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json")
    write_gguf(tmp_path / "m.gguf", {}, {"tokenizer.chat_template": "one\nTWO\nthree"})
    assert "     one\n    -two\n    +TWO\n     three\n" in run_samebits("verify", tmp_path / "manifest.json").stdout


def test_long_template_line_is_split_at_tags():
    template = "".join(f"{{% if n == {n} %}}" for n in range(100))
    changes = [line for line in diff_text(template, template.replace("== 50", "!= 50")) if line[0] in "+-"]
    assert changes == ["-{% if n == 50 %}", "+{% if n != 50 %}"]


@given(*[st.text("ab\r\n", max_size=30).map("x\ny".__add__)] * 2)
def test_different_texts_have_changed_line(before, after):
    assert any(line[0] in "+-" for line in diff_text(before, after)) == (before != after)


def test_audit_only_report_is_not_labeled_verified():
    audited, read = (
        Check(code=FileCode.SHA256, subject="m.gguf", claim="sha256", status="ok", depth=depth)
        for depth in ("audit", "verify")
    )
    assert "verified" not in render_screen(Report("r", [audited]))
    assert "no model file was read" in render_screen(Report("r", [audited]))
    assert "r: verified" in render_screen(Report("r", [audited, read]))


def test_escapes_control_characters_and_newlines():
    screen = render_screen(build_hostile_report())
    assert ESCAPED_TEXT in screen
    assert screen.replace("\n", "").isprintable()
    assert "\n# ok forged" not in screen


def test_ascii_locale_escapes_names(tmp_path):
    a, b = (write_gguf(tmp_path / f"{side}.gguf", {}, {"general.name": f"caf\xe9 {side}"}) for side in "ab")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0, "PYTHONIOENCODING": ""}
    outcome = wait_for_result(start_samebits("diff", a, b, env=ascii_only))
    assert (outcome.exit_code, "Traceback" in outcome.stderr) == (1, False)
    assert "caf\\xe9 b" in outcome.stdout and "\n-----" in outcome.stdout
