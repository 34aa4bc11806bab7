"""The help of each command: complete summaries, and examples that parse."""

import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from samebits._cli import bakeoff, building, machine, verification
from samebits._cli import samebits as command_line
from tests.support.cli import ROOT, run_samebits


def test_command_table_is_complete():
    modules = (bakeoff, building, machine, verification)
    commands = {value for module in modules for value in vars(module).values() if isinstance(value, click.Command)}
    assert commands == set(command_line.commands.values())


@pytest.mark.parametrize("width", [50, 78, 110])
def test_summaries_are_not_truncated(width):
    output = CliRunner().invoke(command_line, ["--help"], terminal_width=width).stdout
    for name, command in command_line.commands.items():
        summary = " ".join(command.help.partition("\n\n")[0].split())
        assert summary.endswith(".")
        assert f"{name} {summary}" in " ".join(output.split())


@pytest.mark.parametrize("name", command_line.commands)
def test_help_describes_every_option_in_full(name):
    # Line breaks can fall after a hyphen, so whitespace is ignored.
    output = "".join(run_samebits(name, "--help").stdout.split())
    for parameter in command_line.commands[name].params:
        if isinstance(parameter, click.Option):
            assert parameter.help.endswith(".")
            assert "".join(parameter.help.split()) in output


@pytest.mark.parametrize("name", command_line.commands)
def test_help_has_examples_that_parse(name):
    output = run_samebits(name, "--help").stdout
    (block,) = re.findall(r"\n  Examples?:\n(.+?)\n\n", output, re.DOTALL)
    for line in block.splitlines():
        assert len(line) <= 80
        arguments = shlex.split(re.search(rf"samebits {name}\b([^|)]*)", line)[1])
        command_line.commands[name].make_context(name, arguments).close()


def test_help_imports_no_other_dependency():
    script = (
        "import sys; before = set(sys.modules); import samebits._cli; "
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert set(output.split()) == {"click", "samebits"}
