"""The file names under which a build's outputs are published."""

from collections.abc import Mapping

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.paths import validate_relative_name
from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.engine.store import StepResult
from samebits._reproduce.recipe.model import Recipe
from samebits._reproduce.release.output_directory import WRITE_LOG_NAME
from samebits._verify.attestation.statement import ATTESTATION_NAMES
from samebits._verify.records.checksums import SUMS_NAME
from samebits._verify.records.manifest import MANIFEST_NAME, RECIPE_NAME, StepRecord

RESERVED_NAMES = (MANIFEST_NAME, RECIPE_NAME, WRITE_LOG_NAME, SUMS_NAME, *ATTESTATION_NAMES.values())
PublishedNames = dict[str, dict[str, str]]
"""For each step, the published name of each of its outputs."""


def resolve_published_names(recipe: Recipe, results: Mapping[str, StepResult | StepRecord]) -> PublishedNames:
    """Expand each step's `publish` template. Raise SamebitsError if two names collide."""
    names: PublishedNames = {}
    # Some file systems are case-insensitive.
    owners = {name.lower(): "samebits" for name in RESERVED_NAMES}
    for step_name, result in results.items():
        names[step_name] = {}
        if (template := recipe.steps[step_name].publish) is None:
            continue
        label = str(result.facts.get("type", step_name))
        for output in result.outputs:
            pattern = template if len(result.outputs) == 1 else f"{template}/{output}"
            name = pattern.replace("{type}", label)
            if name.lower() in owners:
                # Two quants can fall back to the same majority type.
                name = pattern.replace("{type}", f"{label}-{step_name}")
            if name.lower() in owners:
                raise SamebitsError(f"step {step_name} would publish {name}, which {owners[name.lower()]} writes")
            with convert_validation_errors(f"step {step_name}"):
                names[step_name][output], owners[name.lower()] = (validate_relative_name(name), f"step {step_name}")
    return names
