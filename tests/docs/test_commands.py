"""Runs each `console` block, and parses the samebits commands that the pages show elsewhere.

In a `console` block, `# exits N` gives the exit code, and `...` in the output matches any text.
"""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import click
import pytest
from sybil.evaluators.python import PythonEvaluator

from samebits._cli import samebits
from tests.conftest import make_cache
from tests.docs import workspaces
from tests.docs.pages import PAGES, list_code_blocks, list_examples
from tests.support.cli import ROOT
from tests.support.hub import serve_loopback_hub

# The tests' cache links into the user's, so `samebits cache prune` gets an empty one.
_PRELUDE = """set -o pipefail
samebits() { if [ $1 = cache ]; then SAMEBITS_CACHE=~/cache python -m samebits "$@"; else python -m samebits "$@"; fi; }
"""
_STATUS_MARKER = "<exit code>"


def run_console_block(example):
    commands = [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", example.parsed)[1:]]
    script = "".join(f'{command}\necho "{_STATUS_MARKER}$?"\n' for command, _ in commands)
    environment = os.environ | {
        "HOME": str(Path("../home").resolve()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
    }
    output = subprocess.check_output(
        ["bash", "-c", _PRELUDE + script.replace("127.0.0.1:8080", "$CHAT_SERVER")],
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    results = re.findall(rf"(?s)(.*?){_STATUS_MARKER}(\d+)\n", output)
    for (command, expected), (actual, exit_code) in zip(commands, results, strict=True):
        assert exit_code == (re.findall(r"# exits (\d)", command) or ["0"])[0], f"{command}\n{actual}"
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert not expected or doctest.OutputChecker().check_output(expected, actual, flags), f"{command}\n{actual}"


def list_runnable_examples(page):
    python = {"python": PythonEvaluator()} if page.endswith("python.md") else {}
    return list_examples(page, console=run_console_block, **python)


@pytest.fixture(scope="module")
def shared_cache(session_scratch, released_once):
    """One store for all pages, so that no step is built twice."""
    cache = make_cache(session_scratch / "docs")
    shutil.copytree(released_once.cache / "store", cache / "store")
    return cache


@pytest.mark.parametrize("page", list(filter(list_runnable_examples, PAGES)))
def test_examples_run(page, released_once, shared_cache, tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SAMEBITS_CACHE", str(shared_cache))
    with ExitStack() as stack, mock.patch.dict(os.environ), serve_loopback_hub(tmp_path / "hub") as hub:
        workspaces.write_common_files(released_once, hub)
        if prepare_page := getattr(workspaces, f"prepare_{Path(page).stem.lower()}", None):
            prepare_page(hub, stack)
        for example in list_runnable_examples(page):
            example.evaluate()


@pytest.mark.parametrize("block", ["$ false\n", "$ true  # exits 1\n", "$ echo one two\none ... three\n"])
def test_wrong_example_fails(block):
    with pytest.raises(AssertionError):
        run_console_block(mock.Mock(parsed=block))


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    commands = re.findall(r"(?m)^samebits .*", "".join(list_code_blocks(page, "sh")))
    commands += re.findall(r"`(samebits \S+ [^`]+)`", (ROOT / page).read_text())
    for command in commands:
        name, *arguments = shlex.split(command, comments=True)[1:]
        with samebits.commands[name].make_context(name, arguments, click.Context(samebits)) as context:
            assert context.args == []
