"""Color, progress bars and completion, in a real pseudo-terminal and a real bash."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.cli import ROOT, run_samebits, start_samebits, wait_for_result
from tests.support.models import flip_bit
from tests.support.prerequisites import require_program

COLOR_ESCAPE = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|9[0-7])(?:;\d+)*m")


@pytest.fixture
def rebuild_arguments(released, tmp_path, monkeypatch):
    """The arguments of a `reproduce` that runs at least one step."""
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    for entry in (released.cache / "store/steps").iterdir():
        if "evidence.json" in entry.read_text():
            entry.unlink()
    return ["reproduce", released.recipe, "--out", tmp_path / "again"]


def run_in_terminal(arguments, **variables):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "samebits", *arguments]
    variables = os.environ | {"TERM": "xterm-256color"} | variables
    output = b""
    with subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, env=variables, cwd=ROOT) as run:
        os.close(slave_fd)
        with suppress(OSError):
            while chunk := os.read(master_fd, 1 << 16):
                output += chunk
    os.close(master_fd)
    assert run.returncode == 0, output
    return output.decode()


def test_terminal_output_has_color(rebuild_arguments):
    assert COLOR_ESCAPE.search(run_in_terminal(rebuild_arguments))


def test_no_color_disables_color(rebuild_arguments):
    output = run_in_terminal(rebuild_arguments, NO_COLOR="1")
    assert "score-mix" in output
    assert not COLOR_ESCAPE.search(output)


def test_dumb_terminal_gets_plain_lines(rebuild_arguments):
    output = run_in_terminal(rebuild_arguments, TERM="dumb")
    assert re.search(r"\[\d+/\d+\] score-mix: started", output)
    assert "\x1b" not in output


def test_pipe_gets_plain_lines(rebuild_arguments):
    outcome = wait_for_result(start_samebits(*rebuild_arguments))
    assert re.search(r"\[\d+/\d+\] score-mix: started", outcome.stderr)
    assert "\x1b" not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize("format_options", [[], ["--json"]])
def test_broken_pipe_preserves_exit_code_and_report_file(rebuild_arguments, released, tmp_path, format_options):
    def run_with_closed_pipes(*arguments):
        run = start_samebits(*arguments, *format_options, "--junit", tmp_path / "report.xml")
        run.stdout.close()
        run.stderr.close()
        return run.wait(), 'failures="0"' in (tmp_path / "report.xml").read_text().partition("<testsuite ")[0]

    assert run_with_closed_pipes(*rebuild_arguments) == (0, True)
    flip_bit(released.output_directory / "tiny-Q8_0.gguf", 500_000)
    assert run_with_closed_pipes("verify", released.output_directory) == (1, False)


@pytest.mark.parametrize(
    ("command_line", "expected_completions"),
    [
        ("re", ["release", "reorder", "replay", "reproduce"]),
        ("verify --de", ["--deep"]),
        ("reproduce smol", ["smollm2", "smollm2-distilled", "smolder.toml"]),
        ("reproduce --backend v", ["vulkan"]),
        ("derives a --llama-cpp b10353", ["b10353"]),
        ("verify mani", ["-o", "default"]),
        ("derives a --from b", ["-o", "default"]),
    ],
)
def test_bash_completion(command_line, expected_completions, tmp_path):
    (tmp_path / "smolder.toml").touch()
    (tmp_path / "samebits").write_text(f"#!/bin/sh\nPYTHONPATH='{ROOT}' exec '{sys.executable}' -m samebits \"$@\"\n")
    (tmp_path / "samebits").chmod(0o755)
    # compopt works only while readline is completing. "-o default" asks bash to complete files.
    script = f"""
        eval "$(samebits completion bash)"
        compopt() {{ echo "$@"; }}
        COMP_WORDS=(samebits {command_line}); COMP_CWORD={len(command_line.split())}
        $(complete -p samebits | awk '{{print $(NF-1)}}') samebits
        echo "${{COMPREPLY[@]}}"
    """
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output([require_program("bash"), "-c", script], env=variables, cwd=tmp_path, text=True)
    assert sorted(output.split()) == sorted(expected_completions)


@pytest.mark.parametrize(("shell", "expected_text"), [("zsh", "#compdef samebits"), ("FISH", "--command samebits")])
def test_zsh_and_fish_completion_scripts(shell, expected_text):
    assert expected_text in run_samebits("completion", shell).stdout
