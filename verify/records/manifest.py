"""The manifest schema and its serialization."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from samebits._pinned.common.validation import Digest, RelativeName, StrictModel, build_choice_validator
from samebits._pinned.fetch.inputs import Input
from samebits._verify.core.checks import Check, Depth, Status, create_check
from samebits._verify.core.codes.verification import PlatformCode
from samebits._verify.formats.strict_json import format_json
from samebits._verify.records.file_record import FileRecord

FORMAT: Literal["samebits-manifest/1"] = "samebits-manifest/1"
MANIFEST_NAME = "manifest.json"
RECIPE_NAME = "recipe.toml"
CARD_NAME = "README.md"
LEDGER_NAME = "ledger.jsonl"
TIMINGS = "timings"
"""The key of the step fact that is recorded but never compared."""


class Tolerance(StrictModel):
    """A value may differ by `absolute` plus `relative` times the published value."""

    absolute: NonNegativeFloat = 0
    relative: NonNegativeFloat = 0

    def narrow_to(self, recorded: Tolerance | None) -> Tolerance:
        """Return the smaller of each bound of this tolerance and `recorded`."""
        if recorded is None:
            return self
        return Tolerance(absolute=min(self.absolute, recorded.absolute), relative=min(self.relative, recorded.relative))

    def check_metric(self, subject: str, metric: str, published: float, measured: float, depth: Depth) -> Check:
        """Check that `measured` is within this tolerance of `published`."""
        max_difference = self.absolute + self.relative * abs(published)
        status: Status = "ok" if abs(measured - published) <= max_difference else "mismatch"
        claim = f"metric {metric}, within {max_difference:.3g}"
        return create_check(status, PlatformCode.METRIC, subject, claim, published, measured, depth, target=metric)


class ToolchainRecord(StrictModel):
    """The llama.cpp build and the Python lock files of a release."""

    llama_cpp: str
    llama_cpp_tree: str
    compiler: str
    flags: list[str]
    backend: str
    driver: str | None = None
    locks: dict[str, Digest]


def get_reference_origin(reference: str) -> str:
    """Return the step or input name in `reference`, which has the form NAME or NAME/FILE."""
    return reference.partition("/")[0]


class PluginRecord(StrictModel):
    """The installed distribution that provides a step's kind."""

    distribution: str
    version: str


class StepRecord(StrictModel):
    """One step of a build. `platform` is absent for an exact step. `published` maps outputs to file names."""

    kind: str
    plugin: PluginRecord | None = None
    """Absent for a built-in kind."""
    key: Digest | Literal[""] = ""
    """Empty only in an imported manifest."""
    inputs: dict[str, str]
    parameters: dict[str, Any]
    seed: int | None = None
    hermetic: bool
    platform: str | None = None
    tolerance: dict[str, Tolerance] = Field(default_factory=dict)
    outputs: dict[RelativeName, Digest]
    published: dict[RelativeName, RelativeName] = Field(default_factory=dict)
    facts: dict[str, Any] = Field(default_factory=dict)

    def get_definition(self) -> dict[str, Any]:
        """Return the fields that the recipe determines."""
        return self.model_dump(include={"kind", "inputs", "parameters", "seed"})

    def strip_timings(self) -> Self:
        """Return a copy without the `timings` fact."""
        return self.model_copy(update={"facts": {key: fact for key, fact in self.facts.items() if key != TIMINGS}})

    def get_recipe_side_outputs(self) -> dict[str, str]:
        """Return the published outputs that are stored next to the recipe, by output name.

        A rebuild is compared with the ledgers and, on another platform, continues from platform steps' outputs.
        """
        return {output: name for output, name in self.published.items() if self.platform or output == LEDGER_NAME}


def find_published_name(steps: Mapping[str, StepRecord], reference: str, sha256: str | None) -> str | None:
    """Return the name under which the step of `reference` publishes its output with this digest."""
    if sha256 is None or (step := steps.get(get_reference_origin(reference))) is None:
        return None
    return next((name for output, name in step.published.items() if step.outputs.get(output) == sha256), None)


class GateRecord(StrictModel):
    """A gate: `file` was measured against `reference`. Either is absent if the release does not publish it."""

    step: str = ""
    file: RelativeName | None = None
    reference: RelativeName | None = None
    evidence: RelativeName | Literal[""] = ""
    """Empty, like `step`, only in an imported manifest. The metrics are then not verified."""
    measure: str | None = None
    """Selects one measurement from evidence that serves several gates."""
    rule: str
    required: bool = False
    metrics: dict[str, float]
    samples: dict[str, PositiveInt] = Field(default_factory=dict)
    """The sample count of each rate that is not computed over `positions`."""
    verdict: Annotated[str, build_choice_validator(["PASS", "FAIL"])]


class Manifest(StrictModel):
    """The inputs, steps, gates and files of a release."""

    format: Literal["samebits-manifest/1"]
    name: str
    samebits: str
    """The samebits version that wrote the manifest. Empty in an imported manifest."""
    imported_from: Literal["kvist"] | None = None
    toolchain: ToolchainRecord | None = None
    inputs: dict[str, Input] = Field(default_factory=dict)
    steps: dict[str, StepRecord] = Field(default_factory=dict)
    gates: dict[str, GateRecord] = Field(default_factory=dict)
    scope_tags: dict[str, str] = Field(default_factory=dict)
    """The publisher's statements of what the release does and does not claim."""
    files: dict[RelativeName, FileRecord] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        values = {f"steps.{name}.key": step.key for name, step in self.steps.items()}
        for name, gate in self.gates.items():
            values |= {f"gates.{name}.step": gate.step, f"gates.{name}.evidence": gate.evidence}
        for path, value in values.items():
            if not value and not self.imported_from:
                raise ValueError(f"{path}: Field required")
        return self

    @property
    def is_built(self) -> bool:
        """Whether samebits wrote this manifest for a build. Otherwise it is imported, or only lists files."""
        if self.imported_from:
            # An importer sets none of these, so `imported_from` cannot exempt a built manifest from checks.
            build_fields = [step.key for step in self.steps.values()] + [gate.evidence for gate in self.gates.values()]
            return any([*build_fields, self.samebits, self.toolchain, self.scope_tags])
        return bool(self.steps or self.gates or self.inputs or self.toolchain or self.scope_tags)

    def get_referenced_files(self, reference: str) -> dict[str, str]:
        """Return the sha256 by file name for `reference`: a step or input name, optionally followed by /FILE."""
        origin, _, part = reference.partition("/")
        step, source = self.steps.get(origin), self.inputs.get(origin)
        files = step.outputs if step else source.files if source else {}
        return {name: sha256 for name, sha256 in files.items() if part in ("", name)}

    def to_bytes(self) -> bytes:
        """Return the canonical serialization."""
        return format_json(self.model_dump(mode="json", exclude_defaults=True))


def build_manifest_schema() -> bytes:
    """Return the manifest's JSON Schema."""
    return format_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **Manifest.model_json_schema()})
