"""The `reproduce` function."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebits._api.arguments import Location, require_at_least, to_address, to_path, translate_errors
from samebits._verify.core.checks import Report

if TYPE_CHECKING:
    from samebits._reproduce.release.commands import Rebuild
    from samebits._reproduce.release.imported.commands import ImportedRebuild


@translate_errors
def reproduce(
    recipe: Location = "smollm2",
    *,
    out: Location | None = None,
    fresh: bool = False,
    start: str | None = None,
    files: Location | None = None,
    sign: Location | None = None,
    jobs: int | None = None,
    llama_cpp: str | None = None,
    backend: str | None = None,
    inputs: Mapping[str, Location] | None = None,
    offline: bool = False,
    no_sandbox: bool = False,
    cluster: str | None = None,
    workers: int | None = None,
) -> Report:
    """Rebuild a release and compare it with its published manifest, as `samebits reproduce` does."""
    require_at_least(1, jobs=jobs, workers=workers)
    rebuild = plan_rebuild(
        recipe if isinstance(recipe, str) else Path(recipe),
        start=start,
        files=to_address(files),
        fresh=fresh,
        jobs=jobs,
        llama_cpp=llama_cpp,
        backend=backend,
        inputs={name: Path(directory) for name, directory in (inputs or {}).items()},
        offline=offline,
        no_sandbox=no_sandbox,
        cluster=cluster,
        workers=workers,
    )
    return rebuild.run(to_path(out), to_path(sign))


def plan_rebuild(
    recipe: str | Path, start: str | None, files: str | None, fresh: bool, **options: Any
) -> Rebuild | ImportedRebuild:
    """Load `recipe` and plan its rebuild. `options` are the fields of `BuildSettings`."""
    from samebits._reproduce.recipe.model import RecipeFile
    from samebits._reproduce.release import commands
    from samebits._reproduce.release.settings import BuildSettings

    recipe_file, settings = RecipeFile.load(recipe), BuildSettings(**options)
    if recipe_file.recipe.imported:
        from samebits._reproduce.release.imported.commands import ImportedRebuild

        return ImportedRebuild(recipe_file, settings, start, files, fresh=fresh)
    return commands.plan_rebuild(settings.create_builder(recipe_file), start, files, fresh=fresh)
