import xml.etree.ElementTree as ElementTree

import pytest
from markdown_it import MarkdownIt

from samebits._cli import samebits as command_line
from samebits._verify.core.codes.files import FileCode
from samebits._verify.reports import junit, markdown
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256, flip_bit, write_llama
from tests.support.reports import ESCAPED_TEXT, build_hostile_report

FORMAT_OPTIONS = ["--junit", "--markdown", "--html"]


@pytest.fixture
def manifest(tmp_path):
    write_llama(tmp_path / "m.gguf", layers=1)
    run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json")
    return tmp_path / "manifest.json"


def test_only_checking_commands_have_report_options():
    command_names = {
        name
        for name, command in command_line.commands.items()
        if any("--html" in parameter.opts for parameter in command.params)
    }
    assert command_names >= {"verify", "reproduce", "release", "diff", "reorder", "audit", "derives"}
    assert not command_names & {"init", "manifest"}


def test_junit_has_one_case_per_check(manifest, tmp_path):
    def run_verify():
        outcome = run_samebits("verify", manifest, "--junit", tmp_path / "r.xml", "--json")
        return outcome, ElementTree.parse(tmp_path / "r.xml").getroot()

    outcome, root = run_verify()
    assert (root.get("tests"), root.get("failures"), root.get("errors")) == (
        str(len(outcome.get_checks("ok"))),
        "0",
        "0",
    )
    flip_bit(tmp_path / "m.gguf", (tmp_path / "m.gguf").stat().st_size - 1)
    outcome, root = run_verify()
    assert {(case.get("classname"), case.get("name")) for case in root.findall(".//failure/..")} == {
        (check["subject"], check["claim"]) for check in outcome.get_checks("mismatch")
    }
    assert {"depth": "verify", "code": FileCode.TENSOR, "target": "output.weight"} in [
        {item.get("name"): item.get("value") for item in case.iter("property")}
        for case in root.findall(".//failure/..")
    ]
    (tmp_path / "m.gguf").unlink()
    outcome, root = run_verify()
    assert (outcome.exit_code, root.get("skipped"), root.get("errors")) == (3, "1", "1")


def test_markdown_has_verdict_and_digests(manifest, tmp_path):
    run_samebits("verify", manifest, "--markdown", tmp_path / "r.md")
    page = MarkdownIt("js-default").render((tmp_path / "r.md").read_text())
    assert ": verified (" in page
    assert f"<td>{compute_sha256(tmp_path / 'm.gguf')}</td>" in page


def test_junit_escapes_names():
    root = ElementTree.fromstring(junit.render_junit(build_hostile_report()).encode())
    assert root.find(".//failure/..").attrib == {"classname": ESCAPED_TEXT, "name": f"kv {ESCAPED_TEXT}"}


def test_markdown_escapes_names():
    blocks = MarkdownIt("js-default", {"html": True}).parse(markdown.render_markdown(build_hostile_report()))
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "strong_open", "strong_close"}
    assert {block.tag for block in blocks} <= {"", "h2", "h3", "p", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert "html_block" not in {block.type for block in blocks}
    assert ESCAPED_TEXT in [span.content for span in spans]
    prose = "".join(block.content for block in blocks if block.type == "inline")
    assert "https://" not in prose
    assert "www." not in prose


@pytest.mark.parametrize("option", FORMAT_OPTIONS)
@pytest.mark.parametrize("name", ["m.gguf", "manifest.json", "link", "."])
def test_does_not_overwrite_other_files(manifest, tmp_path, option, name):
    (tmp_path / "link").symlink_to(manifest)
    before = {path: compute_sha256(path) for path in tmp_path.iterdir()}
    outcome = run_samebits("verify", manifest, option, tmp_path / name)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert {path: compute_sha256(path) for path in tmp_path.iterdir()} == before


def test_does_not_overwrite_command_output(manifest, tmp_path):
    outcome = run_samebits("reorder", tmp_path / "m.gguf", tmp_path / "out.gguf", "--html", tmp_path / "out.gguf")
    assert outcome.exit_code == 2
    assert compute_sha256(tmp_path / "out.gguf") == compute_sha256(tmp_path / "m.gguf")


@pytest.mark.parametrize("template", ["# My model\n{}", "{}\nMore of the card.\n"])
def test_does_not_overwrite_card_containing_report(manifest, tmp_path, template):
    run_samebits("verify", manifest, "--markdown", card := tmp_path / "README.md")
    card.write_text(text := template.format(card.read_text()))
    outcome = run_samebits("verify", manifest, "--markdown", card)
    assert (outcome.exit_code, card.read_text()) == (2, text)
    assert "--markdown" in outcome.stderr


def test_rejects_same_path_for_two_formats(manifest, tmp_path):
    assert run_samebits("verify", manifest, "--html", tmp_path / "r", "--junit", tmp_path / "r").exit_code == 2


@pytest.mark.parametrize("option", FORMAT_OPTIONS)
def test_failed_run_overwrites_previous_verdict(manifest, tmp_path, option):
    (report := tmp_path / "report").touch()
    run_samebits("verify", manifest, option, report)
    assert ": verified" in report.read_text()
    manifest.write_text("{")
    assert run_samebits("verify", manifest, option, report).exit_code == 2
    assert ": verified" not in report.read_text()
    assert "INCOMPLETE" in report.read_text()
