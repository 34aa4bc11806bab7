"""Runs the samebits command line."""

import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from samebits._cli import samebits as command_line

ROOT = Path(__file__).parents[2]


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def get_checks(self, status):
        return [check for check in self.json["checks"] if check["status"] == status]

    def get_codes(self, status="mismatch"):
        """Return the (subject, code) of each check with `status`."""
        return {(check["subject"], check["code"]) for check in self.get_checks(status)}

    def get_targets(self, status="mismatch"):
        """Return the (subject, code, target) of each check with `status`."""
        return {(check["subject"], check["code"], check["target"]) for check in self.get_checks(status)}


def run_samebits(*arguments, env=None):
    """Run the CLI in this process. An unhandled exception fails the test."""
    with mock.patch.dict(os.environ, {name: str(value) for name, value in (env or {}).items()}):
        try:
            result = CliRunner().invoke(command_line, list(map(str, arguments)), catch_exceptions=False)
        finally:
            # `audit` freezes the heap for its exit, which would hide objects from Hypothesis in a later test.
            gc.unfreeze()
    return CommandResult(result.exit_code, result.stdout, result.stderr)


def start_samebits(*arguments, env=None, command_prefix=(), **options):
    """Start the CLI in a subprocess, for tests of signals and resource limits."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **{key: str(value) for key, value in (env or {}).items()}}
    command = [*map(str, command_prefix), sys.executable, "-m", "samebits", *map(str, arguments)]
    return subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for_result(process):
    out, err = process.communicate(timeout=600)
    return CommandResult(process.returncode, out, err)
