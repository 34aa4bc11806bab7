"""Run a step in the test process, which avoids importing torch once per step."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from samebits._pinned.toolchain.provider import Tools
from samebits._reproduce.engine.step import INPUT_DIRECTORY, OUTPUT_DIRECTORY, RESUME_DIRECTORY, StepContext
from samebits._reproduce.steps import get_step_class


@dataclass
class StepResult:
    directory: Path
    facts: dict

    def __truediv__(self, name):
        return self.directory / name

    def read_files(self):
        return {path.name: path.read_bytes() for path in self.directory.iterdir()}


@contextlib.contextmanager
def create_step_context(directory, tools=None, **inputs):
    """Set up a step's directory as the engine does. Each input is a directory or a file. Unfinished state is
    preserved.
    """
    for subdirectory in (INPUT_DIRECTORY, OUTPUT_DIRECTORY):
        shutil.rmtree(directory / subdirectory, ignore_errors=True)
    for subdirectory in (OUTPUT_DIRECTORY, RESUME_DIRECTORY, *(INPUT_DIRECTORY / role for role in inputs)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    files = {role: sorted(path.iterdir()) if path.is_dir() else [path] for role, path in inputs.items()}
    for role, paths in files.items():
        for path in paths:
            (directory / INPUT_DIRECTORY / role / path.name).symlink_to(path)
    with contextlib.chdir(directory):
        names = {role: [path.name for path in paths] for role, paths in files.items()}
        yield StepContext(names, tools or Tools(llama_cpp=""), 1)


def run_step(parent, kind, *, work=None, tools=None, ledger=None, **keys):
    """Run a step of `kind`. A key whose value is a path or a `StepResult` becomes an input."""
    work = work or Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=parent))
    values = {role: getattr(value, "directory", value) for role, value in {**keys, "ledger": ledger}.items()}
    inputs = {role: path for role, path in values.items() if isinstance(path, Path)}
    table = {"kind": kind, **{key: key if key in inputs else keys[key] for key in keys}}
    step = get_step_class(kind).model_validate(table)
    with create_step_context(work, tools, **inputs) as context:
        return StepResult(work / OUTPUT_DIRECTORY, step.run(context))
