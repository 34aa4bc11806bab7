"""The commands that write or run a recipe: init, pin, release, reproduce, replay and vary."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import samebits
from samebits._cli.command import Command, ReportCommand, print_result
from samebits._cli.options import LOCATION, PATH, RECIPE, add_build_options, llama_cpp_option, location_option
from samebits._pinned.common.errors import SamebitsError

if TYPE_CHECKING:
    from samebits._reproduce.release.settings import RecipeBuilder
    from samebits._verify.core.checks import Report

type _Range = tuple[int | None, int | None]

_sign_option = click.option(
    "--sign", type=PATH, metavar="KEY", help="Write an in-toto attestation, signed with this private PEM key."
)


def _create_builder(recipe: str, **settings: Any) -> RecipeBuilder:
    from samebits._reproduce.recipe.model import RecipeFile
    from samebits._reproduce.release.settings import BuildSettings

    return BuildSettings(**settings).create_builder(RecipeFile.load(recipe))


@click.command(cls=Command)
@click.argument("model", type=LOCATION)
@click.option("--output", "-o", type=PATH, required=True, metavar="RECIPE", help="The recipe to write.")
@click.option("--quant", "quants", multiple=True, metavar="TYPE", help="Also build and gate this type. Repeatable.")
@llama_cpp_option
def init(model: str, output: Path, quants: tuple[str, ...], llama_cpp: str | None) -> None:
    """Write a pinned, commented recipe for a model.

    MODEL is hf://OWNER/REPO[@REV] or a directory with safetensors weights.

    \b
    Example:
      samebits init hf://OWNER/REPO -o recipe.toml --quant Q6_K
    """
    from samebits._reproduce.recipe.scaffold import write_recipe

    recipe_path = write_recipe(model, output, llama_cpp, quants)
    print_result(f"Wrote {recipe_path}. Review it, then run: samebits release {recipe_path}", wrote=str(recipe_path))


@click.command(cls=Command)
@click.argument("recipe", type=PATH)
@click.argument("name")
@click.argument("location", type=LOCATION)
@click.option("--public", is_flag=True, help="Allow a release to publish evidence that contains this text.")
def pin(recipe: Path, name: str, location: str, public: bool) -> None:
    """Add an input to a recipe, or update its digests.

    LOCATION is a file or directory, as a path or an hf:// address, or the URL of a file. Steps refer to the input
    by NAME.

    \b
    Example:
      samebits pin recipe.toml calibration calibration.txt
    """
    from samebits._reproduce.recipe.pinning import pin_input

    files = pin_input(recipe, name, location, public=public).files
    listing = "".join(f"\n  {sha256}  {file_name}" for file_name, sha256 in files.items())
    print_result(f'Pinned input "{name}":{listing}', input=name, files=files)


@click.command(cls=ReportCommand)
@click.argument("recipe", type=RECIPE)
@click.option("--out", type=PATH, metavar="DIR", help="The output directory. Default: dist/NAME.")
@add_build_options
@click.option("--replace", is_flag=True, help="Overwrite the manifest beside the recipe.")
@click.option("--fresh", is_flag=True, help="Rebuild every step, even one that two earlier builds confirmed.")
@_sign_option
def release(out: Path | None, replace: bool, fresh: bool, sign: Path | None, **options: Any) -> Report:
    """Build twice, and write a manifest if both builds match.

    \b
    Example:
      samebits release recipe.toml --sign private.pem
    """
    from samebits._reproduce.release.commands import create_release

    builder = _create_builder(**options)
    return create_release(builder, out or Path("dist", builder.recipe.name), replace=replace, fresh=fresh, sign=sign)


@click.command(cls=ReportCommand)
@click.argument("recipe", type=RECIPE, default="smollm2")
@click.option("--out", type=PATH, metavar="DIR", help="The output directory. Default: out/NAME.")
@add_build_options
@click.option("--fresh", is_flag=True, help="Ignore cached step results. Inputs and the toolchain stay cached.")
@click.option("--plan", is_flag=True, help="Show which steps would run and why, without running them.")
@click.option("--from", "start", metavar="STEP", help="Start at STEP, using the published outputs of earlier steps.")
@location_option("--files", help="The published files: a directory or hf:// address. Default: beside the manifest.")
@_sign_option
def reproduce(plan: bool, out: Path | None, sign: Path | None, **options: Any) -> Report | None:
    """Rebuild a release, and compare it with its manifest.

    RECIPE is a path or the name of a bundled release. Default: smollm2.

    \b
    Examples:
      samebits reproduce smollm2
      samebits reproduce recipe.toml --plan
    """
    if not plan:
        return samebits.reproduce(out=out, sign=sign, **options)
    from samebits._api.reproduction import plan_rebuild
    from samebits._verify.core.checks import Table

    rows_by_key = plan_rebuild(**options).preview()
    tables = (
        Table("", [key.replace("_", " ") for key in rows[0]], [[*map(_format_cell, row.values())] for row in rows])
        for rows in rows_by_key.values()
        if rows
    )
    print_result("", *tables, **rows_by_key)
    return None


def _format_cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int | float) else str(value or "")


def _parse_range(value: str, minimum: int = 0) -> _Range:
    match = re.fullmatch(r"(\d{1,18})?(?:\s*(:)\s*(\d{1,18})?)?", value.strip())
    if not match or not match[0] or any(bound and int(bound) < minimum for bound in match.group(1, 3)):
        raise ValueError(f"expected N, A:B, A: or :B, counting from {minimum}, got {value!r}")
    first, last = (int(bound) if bound else None for bound in match.group(1, 3))
    return first, last if match[2] else first


@click.command(cls=ReportCommand)
@click.argument("recipe", metavar="DIR", type=RECIPE)
@click.option(
    "--steps", type=lambda value: _parse_range(value, 1), metavar="A:B", help="Optimizer steps A to B, inclusive."
)
@click.option("--rounds", type=_parse_range, metavar="A:B", help="Rounds A to B of a cluster step, inclusive.")
@click.option("--worker", metavar="NAME", help="Replay only this worker's batches. Requires a single round.")
@click.option("--step", metavar="NAME", help="Replay only this training step of the recipe.")
@location_option("--files", help="The checkpoints: a directory or an hf:// address. Default: DIR.")
@add_build_options
def replay(
    steps: _Range | None, rounds: _Range | None, worker: str | None, step: str | None, files: str | None, **options: Any
) -> Report:
    """Rerun a release's training, and compare it with the ledger.

    DIR contains the recipe and the manifest, or is the name of a bundled release. Training resumes from the nearest
    available checkpoint.

    \b
    Example:
      samebits replay smollm2-distilled --steps 1:2
    """
    from samebits._reproduce.release.published import open_published_release
    from samebits._reproduce.replay.runner import replay_training

    if steps and rounds:
        raise SamebitsError("--steps and --rounds are mutually exclusive")
    builder = _create_builder(**options)
    if not (published := open_published_release(builder, files)):
        raise SamebitsError(f"{builder.source.manifest_path} does not exist, so there is no ledger to compare with")
    return replay_training(published, steps or rounds, step, worker and worker.strip().lower(), in_rounds=bool(rounds))


@click.command(cls=ReportCommand)
@click.argument("recipe", type=RECIPE, default="smollm2")
@click.option("--only", multiple=True, metavar="VARIATION", help="Apply only this variation. Repeatable.")
@click.option("--step", "steps", multiple=True, metavar="STEP", help="Rerun only this step. Repeatable.")
@add_build_options
def vary(only: tuple[str, ...], steps: tuple[str, ...], **options: Any) -> Report:
    """Rebuild in varied environments to find nondeterminism.

    If an output changes, the report names the variation that caused it. RECIPE is a path or the name of a bundled
    release. Default: smollm2.

    \b
    Example:
      samebits vary recipe.toml --only time-zone --step q8_0
    """
    from samebits._reproduce.vary.trial import vary_steps

    return vary_steps(_create_builder(**options), only, steps)
