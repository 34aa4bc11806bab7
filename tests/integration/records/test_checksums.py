"""SHA256SUMS files, written next to a release and read as a manifest."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._verify.core.codes.files import FileCode
from samebits._verify.records.checksums import format_checksums, read_checksums
from samebits._verify.storage.base import MemorySource
from tests.support.cli import run_samebits
from tests.support.models import flip_bit
from tests.support.prerequisites import require_program
from tests.support.recipes import replace_in_file

NAMES = ["a b.txt", "sub/é.bin"]
PASSED_CHECKS = {(name, FileCode.SHA256) for name in NAMES}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in NAMES:
        (tmp_path / name).write_text(name)
    return tmp_path


def run_checksum_tool(directory, tool="sha256sum", *options):
    command = [require_program(tool), *options, *NAMES]
    return subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout.decode()


def verify_checksums(directory, text, name="SHA256SUMS"):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return run_samebits("verify", directory / name, "--json")


@pytest.mark.parametrize(
    "tool", [["sha256sum"], ["sha256sum", "-b"], ["sha256sum", "--tag"], ["openssl", "dgst", "-sha256"]]
)
def test_reads_other_tools_lists_and_detects_changed_file(directory, tool):
    outcome = verify_checksums(directory, run_checksum_tool(directory, *tool), "checksums.txt")
    assert (outcome.exit_code, outcome.get_codes("ok")) == (0, PASSED_CHECKS)
    flip_bit(directory / NAMES[1], 0)
    assert run_samebits("verify", directory / "checksums.txt", "--json").get_codes() == {(NAMES[1], FileCode.SHA256)}


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-16"),
        lambda text: f"Checksums of v1.0\n\n# by sha256sum\n{text}\n\n",
        lambda text: text[:64].upper() + text[64:].replace("  ", "\t./"),
        lambda text: f"{text}{text}{'0' * 64}  SHA256SUMS",
    ],
)
def test_accepts_formatting_variants(directory, reformat):
    outcome = verify_checksums(directory, reformat(run_checksum_tool(directory)))
    assert (outcome.exit_code, outcome.get_codes("ok")) == (0, PASSED_CHECKS)
    assert run_samebits("verify", directory).exit_code == 0


@pytest.mark.parametrize(
    ("corrupt", "detail"),
    [
        (lambda text: text[1:], "line 1"),
        (lambda text: text + "ab12", "line 3"),
        (lambda text: f"{text}{'0' * 64}  a b.txt", "line 3: a b.txt"),
        (lambda text: text.encode("latin-1"), "UTF-8"),
    ],
)
def test_rejects_malformed_line(directory, corrupt, detail):
    outcome = verify_checksums(directory, corrupt(run_checksum_tool(directory)))
    assert (outcome.exit_code, detail in outcome.stderr) == (2, True)


def test_empty_list_does_not_pass(directory):
    assert verify_checksums(directory, "").exit_code == 3


_PARTS = st.text(st.characters(categories=["L", "N", "Zl"], include_characters=" *()=#"), min_size=1)


@given(st.dictionaries(_PARTS.map("{}.x".format), st.binary(min_size=32, max_size=32).map(bytes.hex)))
def test_round_trip(digests):
    files = read_checksums(MemorySource("list", format_checksums(digests)), "list").files
    assert {name: record.sha256 for name, record in files.items()} == digests


def test_sha256sum_accepts_release_checksums(released):
    command = [require_program("sha256sum"), "--check", "--strict", "SHA256SUMS"]
    lines = subprocess.run(command, cwd=released.output_directory, capture_output=True, text=True, check=True).stdout
    assert {"manifest.json: OK", "tiny-Q8_0.gguf: OK", "evidence/mix.json: OK"} <= set(lines.splitlines())
    assert run_samebits("verify", released.output_directory / "SHA256SUMS").exit_code == 0


def test_foreign_checksum_list_is_not_overwritten(released, tmp_path):
    (output_directory := tmp_path / "again").mkdir()
    (output_directory / "SHA256SUMS").write_text("foreign")
    outcome = run_samebits("reproduce", released.recipe, "--out", output_directory)
    assert (outcome.exit_code, "SHA256SUMS" in outcome.stderr) == (2, True)
    assert [path.read_text() for path in output_directory.iterdir()] == ["foreign"]


def test_step_cannot_publish_as_sha256sums(released):
    replace_in_file(released.recipe, "evidence/mix.json", "sha256sums")
    outcome = run_samebits("reproduce", released.recipe, "--out", released.output_directory)
    assert (outcome.exit_code, "sha256sums" in outcome.stderr) == (2, True)
