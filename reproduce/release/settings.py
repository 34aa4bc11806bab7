"""The build options that are not part of a recipe, and the builder that applies them to one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.process import count_usable_cores
from samebits._pinned.runtime.sandbox import NO_SANDBOX, select_sandbox
from samebits._pinned.toolchain.provider import Toolchain, select_pin
from samebits._reproduce.engine.builder import Builder
from samebits._reproduce.engine.live import Placement
from samebits._reproduce.recipe.local_inputs import find_local_files
from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile


class RecipeBuilder(Builder):
    """A builder for the steps and inputs of the recipe file `source`."""

    def __init__(self, source: RecipeFile, settings: BuildSettings) -> None:
        self.source, self.recipe, path = source, source.recipe, source.path.resolve()
        pin = select_pin(settings.llama_cpp, self.recipe.llama_cpp)
        super().__init__(
            steps={name: self.recipe.steps[name] for name in self.recipe.sort_steps()},
            inputs=self.recipe.inputs,
            toolchain=Toolchain(settings.cache, pin, settings.backend),
            sandbox=NO_SANDBOX if settings.no_sandbox else select_sandbox(),
            local_files=find_local_files(source, settings.inputs),
            jobs=settings.jobs or count_usable_cores(),
            placement=Placement(settings.cluster, settings.workers),
            history_name=str(path),
            # A bundled recipe pins all of its inputs, and is trusted as samebits itself is.
            is_trusted=path.is_relative_to(BUNDLED_RELEASES.resolve()),
        )


@dataclass(frozen=True)
class BuildSettings:
    """The options that the commands which run steps have in common."""

    jobs: int | None = None
    llama_cpp: str | None = None
    backend: str | None = None
    inputs: Mapping[str, Path] = field(default_factory=dict)
    offline: bool = False
    no_sandbox: bool = False
    cluster: str | None = None
    workers: int | None = None

    @property
    def cache(self) -> Cache:
        return Cache.from_environment(offline=self.offline)

    def create_builder(self, source: RecipeFile) -> RecipeBuilder:
        """Return the builder for `source`, which must not be an imported recipe."""
        if source.recipe.imported:
            raise SamebitsError(f"{source.path} has an [imported] table, which only `reproduce` supports")
        return RecipeBuilder(source, self)
