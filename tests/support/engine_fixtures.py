"""Fixtures that run one step, or write a recipe."""

from functools import partial

import pytest
import tomlkit

from samebits._pinned.toolchain.pins import load_pins
from tests.support.in_process import run_step
from tests.support.models import compute_sha256
from tests.support.plugins import build_metadata, write_files


@pytest.fixture
def step(tmp_path):
    return partial(run_step, tmp_path)


@pytest.fixture(scope="session")
def probe_metadata_directory(tmp_path_factory):
    """With this directory on `sys.path`, the step kind `probe` is an installed plug-in."""
    metadata = build_metadata("samebits_probe", "1.0", {"probe": "tests.support.probe:Probe"})
    return write_files(tmp_path_factory.mktemp("probe"), metadata)


@pytest.fixture
def recipe_of(tmp_path, monkeypatch, probe_metadata_directory):
    """A function that writes a recipe from local files and steps. The default kind of a step is `probe`."""
    monkeypatch.syspath_prepend(probe_metadata_directory)
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "home").mkdir(exist_ok=True)

    def write_recipe(inputs=None, **steps):
        document = {
            "format": "samebits-recipe/2",
            "name": "test",
            "llama_cpp": load_pins().default_llama_cpp,
            "inputs": {},
        }
        for name, files in (inputs or {}).items():
            for file_name, content in files.items():
                (directory / file_name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
            digests = {file_name: compute_sha256(directory / file_name) for file_name in files}
            document["inputs"][name] = {"path": ".", "public": True, "files": digests}
        document["steps"] = {name: {"kind": "probe", **step} for name, step in steps.items()}
        (directory / "recipe.toml").write_text(tomlkit.dumps(document))
        return directory / "recipe.toml"

    return write_recipe
