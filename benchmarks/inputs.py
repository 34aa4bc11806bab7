"""Benchmark inputs. Large ones are cached between runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks.commands import build_cli_command
from benchmarks.synthetic_models import SyntheticLlama
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.runtime import process
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._reproduce.engine.store import Store
from samebits._reproduce.recipe.model import RecipeFile
from samebits._verify.importers.manifest_loader import load_manifest


@dataclass(frozen=True)
class BenchmarkInputs:
    directory: Path
    gigabytes: float
    sparse_gigabytes: float

    @cached_property
    def toolchain(self) -> Toolchain:
        return Toolchain(Cache.from_environment())

    def provide_program(self, name: str) -> Path:
        return self.toolchain.provide(ToolRequirements(programs=(name,))).programs[name]

    def create_scratch_directory(self) -> AbstractContextManager[Path]:
        return self.toolchain.cache.create_scratch_directory()

    def get_or_create_directory(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the cached directory `name`. If it is new, `write` fills it."""

        def create_directory(directory: Path) -> None:
            directory.mkdir()
            write(directory)

        return self.toolchain.cache.get_or_create_directory(f"{self.directory.name}/{name}", create_directory)

    def provide_large_model(self) -> Path:
        """Return the path of a large BF16 GGUF, which is the only file in its directory."""
        name, llama = "model-BF16.gguf", SyntheticLlama.from_size(self.gigabytes)
        directory = self.get_or_create_directory(f"{self.gigabytes:g}GB", lambda path: llama.write(path / name))
        return warm_page_cache(directory / name)

    @cached_property
    def smollm2_directory(self) -> Path:
        """The output directory of the shipped release."""
        process.run_command(build_cli_command("reproduce", "--out", output_directory := self.directory / "smollm2"))
        return output_directory

    def get_smollm2_text(self, name: str) -> Path:
        return Store(self.toolchain.cache).get_path(
            load_manifest(self.smollm2_directory).manifest.steps["text"].outputs[name]
        )

    def copy_smollm2_weights(self, directory: Path) -> Path:
        """Copy the upstream SmolLM2 checkpoint into the new `directory`."""
        model = RecipeFile.load("smollm2").recipe.inputs["model"]
        directory.mkdir()
        for name in model.files:
            (directory / name).write_bytes(model.fetch(name, self.toolchain.cache).read_bytes())
        return directory

    def write_recipe(self, directory: Path, inputs: dict[str, Path], steps: dict[str, dict[str, Any]]) -> Path:
        """Write a recipe into the new `directory`, and hard-link the files of the `inputs` directories into it."""
        tables = {}
        for name, source in inputs.items():
            (directory / name).mkdir(parents=True)
            for path in source.iterdir():
                (directory / name / path.name).hardlink_to(path)
            tables[name] = {
                "path": name,
                "public": True,
                "files": {path.name: compute_file_sha256(path) for path in source.iterdir()},
            }
        recipe = {
            "format": "samebits-recipe/2",
            "name": directory.name,
            "llama_cpp": self.toolchain.llama_cpp,
            "inputs": tables,
            "steps": steps,
        }
        (path := directory / "recipe.toml").write_text(tomlkit.dumps(recipe), encoding="utf-8")
        return path


def warm_page_cache(path: Path) -> Path:
    """Read `path` into the page cache, so that the command that runs first is not penalized."""
    with path.open("rb") as stream:
        while stream.read(1 << 20):
            pass
    return path
