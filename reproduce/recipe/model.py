"""The recipe schema and loader. A recipe is data: it contains no shell command and no Python."""

import difflib
import filecmp
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from samebits import _pinned
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import StrictModel, convert_validation_errors, parse_toml, suggest_choice
from samebits._pinned.fetch.inputs import Input
from samebits._pinned.toolchain.pins import load_pins
from samebits._reproduce.engine.preregistered import PreregisteredStep
from samebits._reproduce.engine.step import Step, find_upstream_steps, select_files
from samebits._reproduce.recipe.disclosure import find_disclosures
from samebits._reproduce.recipe.imported_table import ImportedTable, insert_placeholder_digests
from samebits._reproduce.recipe.migration import VERSION_1, migrate_keys
from samebits._reproduce.recipe.plugins import require_plugins
from samebits._reproduce.steps import get_step_class, list_step_kinds
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.file_kinds import FileKind, explain_wrong_kind
from samebits._verify.gates.evidence import GateEvidence
from samebits._verify.gates.kinds import EVIDENCE_KINDS, get_evidence_class
from samebits._verify.gates.registration import GateDefinition, hash_rule
from samebits._verify.gates.rules import Rule
from samebits._verify.records.manifest import MANIFEST_NAME, RECIPE_NAME, get_reference_origin
from samebits._verify.storage.local import LocalFile

BUNDLED_RELEASES = Path(_pinned.__file__).with_name("releases")
PIN_COMMAND = "`samebits pin RECIPE NAME LOCATION`"


def list_bundled_releases() -> list[str]:
    """Return the names of the releases that ship with samebits."""
    return sorted(directory.name for directory in BUNDLED_RELEASES.iterdir() if directory.is_dir())


def find_recipe_path(path: Path) -> Path:
    """Return `path` or, if it is a directory, the recipe that it must contain."""
    if path.is_dir() and not (path := path / RECIPE_NAME).exists():
        raise SamebitsError(f"{path}: no such file; use `samebits init` to write a recipe for a model")
    return path


def validate_name(text: str) -> str:
    """Return `text` if it is safe to use in paths and references, or raise ValueError."""
    if not re.fullmatch(r"\w[\w.+-]{0,119}", text):
        raise ValueError(f"{text!r} is not a valid name: use up to 120 letters, digits and . _ + -")
    return text


Name = Annotated[str, AfterValidator(validate_name)]


def _require_input_digests(data: Any) -> Any:
    if isinstance(data, dict) and data.keys() <= Input.model_fields.keys() and not data.get("files"):
        raise ValueError(f"`files` is required, with the sha256 of each file; {PIN_COMMAND} writes it")
    return data


def _parse_step(data: Any, info: ValidationInfo) -> Any:
    if not isinstance(data, dict):
        return data
    if "kind" not in data:
        mistyped = "".join(f" (found {key!r})" for key in difflib.get_close_matches("kind", data, n=1))
        raise ValueError(f"the key 'kind' is missing{mistyped}; the kinds are {', '.join(list_step_kinds())}")
    step_class = get_step_class(kind := str(data["kind"]).strip().lower())
    return step_class.model_validate(migrate_keys(data | {"kind": kind}, step_class, info.data.get("format")))


def _migrate_imported_table(data: Any, info: ValidationInfo) -> Any:
    return migrate_keys(data, ImportedTable, info.data.get("format"))


def _validate_each(table: str, names: Iterable[str], validate: Callable[[str], object]) -> None:
    """Call `validate` on each of `names`, and prefix an error with its location in `table`."""
    for name in names:
        try:
            validate(name)
        except (ValueError, SamebitsError) as error:
            raise ValueError(f"{table}.{name}: {error}") from None


class Gate(StrictModel):
    """A pass/fail rule on the evidence of a step."""

    evidence: Name
    """The published step that writes the evidence."""
    measure: str | None = None
    """The measure that `rule` applies to, for evidence that has several, such as that of `arms`."""
    rule: str
    """The pass condition, such as `mean_kld <= 0.05 and margin_q >= 97%`."""
    required: bool = False
    """Make `release` fail if the gate fails. The verdict is recorded either way."""


class Recipe(StrictModel):
    """The inputs, steps and gates of a release."""

    format: Literal["samebits-recipe/1", "samebits-recipe/2"] = VERSION_1
    """The version of the recipe's keys. Write `samebits-recipe/2`; a recipe without this key is version 1."""
    name: Name
    """The name of the release, and of its default output directory."""
    llama_cpp: str
    """The llama.cpp pin. `--llama-cpp` and `SAMEBITS_LLAMA_CPP` override it."""
    repo: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    """The Hub repository of the release, for its model card."""
    inputs: dict[Name, Annotated[Input, BeforeValidator(_require_input_digests)]] = Field(default_factory=dict)
    """The input files, by input name. Each file is pinned by its sha256."""
    steps: Annotated[dict[Name, Annotated[Step, BeforeValidator(_parse_step)]], Field(min_length=1)]
    """The steps, by name. The `kind` of each determines its keys."""
    gates: dict[Name, Gate] = Field(default_factory=dict)
    """The gates, by name."""
    scope_tags: dict[str, str] = Field(default_factory=dict)
    """Free-form statements of what the release does and does not claim, copied into the manifest."""
    imported: Annotated[ImportedTable | None, BeforeValidator(_migrate_imported_table)] = None
    """Metadata of a release that was built without samebits."""

    def build_dependency_graph(self) -> dict[str, list[str]]:
        """Return the names of the steps that each step reads."""
        return {name: sorted(step.get_dependencies() & self.steps.keys()) for name, step in self.steps.items()}

    def sort_steps(self) -> list[str]:
        """Return the step names in recipe order, except that each step follows its dependencies."""
        graph, ordered = self.build_dependency_graph(), dict[str, None]()
        stack = list(reversed(self.steps))
        while stack:
            if missing := [dependency for dependency in graph[stack[-1]] if dependency not in ordered]:
                stack += missing
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    @model_validator(mode="after")
    def _validate_graph(self) -> Self:
        if duplicates := self.inputs.keys() & self.steps.keys():
            raise ValueError(f"{min(duplicates)!r} names both an input and a step")
        _validate_each("steps", self.steps, self._validate_references)
        try:
            TopologicalSorter(self.build_dependency_graph()).prepare()
        except CycleError as cycle:
            raise ValueError(f"the steps have a dependency cycle: {' -> '.join(cycle.args[1])}") from None
        _validate_each("steps", self.steps, self._validate_dependencies)
        _validate_each("gates", self.gates, self._validate_evidence)
        _validate_each("gates", self.gates, self.parse_rule)
        self._register_rules()
        if self.imported:
            self.imported.validate_names(self.inputs, self.steps)
        return self

    def get_evidence_class(self, gate: str) -> type[GateEvidence]:
        return get_evidence_class(self.steps[self.gates[gate].evidence].kind)

    def parse_rule(self, gate: str) -> Rule:
        other_metrics = {other: self.get_evidence_class(other).metrics for other in self.gates if other != gate}
        evidence_type = self.get_evidence_class(gate)
        return Rule.parse(self.gates[gate].rule, evidence_type.metrics, evidence_type.rates, other_metrics)

    def _validate_evidence(self, name: str) -> None:
        gate = self.gates[name]
        evidence_steps = [key for key, step in self.steps.items() if step.kind in EVIDENCE_KINDS and step.publish]
        if gate.evidence not in evidence_steps:
            hint = suggest_choice(gate.evidence, evidence_steps)
            raise ValueError(f"{gate.evidence!r} is not a published {' or '.join(EVIDENCE_KINDS)} step; {hint}")
        measures = self.get_evidence_class(name).measures
        if gate.measure not in (measures or [None]):
            problem = f"has no measure {gate.measure!r}" if gate.measure else "needs a `measure`"
            hint = suggest_choice(gate.measure or "", measures)
            raise ValueError(f"the evidence of {gate.evidence} {problem}; {hint}")

    def _register_rules(self) -> None:
        gates = {key: GateDefinition(gate.rule, gate.evidence, gate.measure) for key, gate in self.gates.items()}
        for name, step in self.steps.items():
            if isinstance(step, PreregisteredStep):
                if step.rules:
                    raise ValueError(f"steps.{name}: `rules` is derived from the gates; remove the key")
                definitions = {step_name: other.get_definition() for step_name, other in self.steps.items()}
                rules = {
                    gate_name: hash_rule(gate_name, gates, definitions)
                    for gate_name, gate in self.gates.items()
                    if self.get_evidence_class(gate_name).is_preregistered
                    and name in find_upstream_steps(gate.evidence, self.steps)
                }
                self.steps[name] = step.model_copy(update={"rules": rules})

    def _validate_references(self, name: str) -> None:
        step = self.steps[name]
        for role, reference in step.get_references().items():
            if (origin := get_reference_origin(reference)) in self.inputs:
                step.validate_input_names(role, select_files(reference, self.inputs[origin].files))
            elif origin not in self.steps:
                hint = suggest_choice(origin, [*self.inputs, *self.steps])
                if Path(reference).suffix:
                    hint += f"; {PIN_COMMAND} adds a file as an input"
                raise ValueError(f"`{role}` names {origin!r}, which is neither an input nor a step; {hint}")

    def _validate_dependencies(self, name: str) -> None:
        step = self.steps[name]
        step.validate_in_graph(self.steps, self.inputs)
        for origin in step.get_dependencies() & self.steps.keys():
            if step.exact and not self.steps[origin].exact and not self.steps[origin].publish:
                raise ValueError(f"this exact step reads the platform step {origin}, so {origin} needs `publish`")


@dataclass(frozen=True)
class RecipeFile:
    """A recipe with its path and its original bytes."""

    path: Path
    content: bytes
    recipe: Recipe

    @classmethod
    def load(cls, name_or_path: str | Path) -> Self:
        """Load a recipe from a bundled release's name, a file, or a directory that contains recipe.toml."""
        path, bundled_names = Path(name_or_path), list_bundled_releases()
        if name_or_path in bundled_names:
            local_path, path = path / RECIPE_NAME, BUNDLED_RELEASES / path / RECIPE_NAME
            if local_path.exists() and not filecmp.cmp(local_path, path, shallow=False):
                raise SamebitsError(
                    f"{name_or_path} is both a bundled release and a local directory; pass ./{name_or_path} or {path}"
                )
        if not path.exists():
            raise SamebitsError(f"{path}: no such file or bundled release; {suggest_choice(str(path), bundled_names)}")
        path = find_recipe_path(path)
        with LocalFile(path) as source, explain_wrong_kind(source, FileKind.RECIPE), convert_validation_errors(path):
            content = source.read_all(LIMITS.recipe_bytes)
            try:
                recipe = Recipe.model_validate(insert_placeholder_digests(parse_toml(content)))
            except ValueError:
                require_plugins(path.with_name(MANIFEST_NAME))
                raise
            try:
                load_pins().get_llama_pin(recipe.llama_cpp)
            except SamebitsError as error:
                raise ValueError(f"llama_cpp: {error}") from None
        return cls(path, content, recipe)

    def validate_new_release(self) -> None:
        """Raise SamebitsError for likely mistakes. Only a build that has no published manifest is checked."""
        inputs = self.recipe.inputs
        for name, step in self.recipe.steps.items():
            with convert_validation_errors(f"{self.path}: steps.{name}"):
                file_names: list[str] = []
                for reference in step.get_references().values():
                    if (origin := get_reference_origin(reference)) in inputs:
                        file_names += select_files(reference, inputs[origin].files)
                step.validate_for_release(file_names)
        for name, step_names in find_disclosures(self.recipe.steps, inputs).items():
            if not inputs[name].public:
                raise SamebitsError(
                    f"{self.path}: inputs.{name}: its local text can be recovered from the published output "
                    f"of {', '.join(step_names)}; set `public = true` on the input, or use another text"
                )

    @property
    def manifest_path(self) -> Path:
        return self.path.with_name(MANIFEST_NAME)
