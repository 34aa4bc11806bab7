"""The base class of steps: typed functions from input files and parameters to output files."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import RelativeName, StrictModel
from samebits._pinned.fetch.inputs import Input
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements, Tools
from samebits._verify.records.manifest import PluginRecord, Tolerance, get_reference_origin

_REFERENCE_MARKER = object()
Reference = Annotated[str, _REFERENCE_MARKER]
"""A field that names an input or another step, or one of its files as NAME/FILE. The field name is its role."""
OptionalReference = Annotated[str | None, _REFERENCE_MARKER]

Facts = dict[str, Any]
"""JSON values that a step reports for the manifest. The fact `type` replaces {type} in `publish`."""
Drift = dict[str, tuple[float, float]]
"""The published and the rebuilt value of each metric in a platform step's tolerance."""

INPUT_DIRECTORY, OUTPUT_DIRECTORY = Path("in"), Path("out")
RESUME_DIRECTORY = Path("unfinished")
"""For a step with a ledger, files here persist across kills and failures until the step succeeds."""


@dataclass(frozen=True)
class StepContext:
    """The inputs and tools of a running step. Input paths are relative, and the same in every run."""

    inputs: dict[str, list[str]]
    """The file names of each role."""
    tools: Tools
    threads: int
    """The number of CPU cores that the step may use."""
    options: dict[str, Any] = field(default_factory=dict)
    """Settings that are not part of the key, such as a replay range or the placement of workers."""

    def get_input_paths(self, role: str) -> list[Path]:
        """Return the files of the reference field `role`, sorted by name."""
        return [INPUT_DIRECTORY / role / name for name in self.inputs[role]]

    def get_input_path(self, role: str) -> Path:
        """Return the only file of the reference field `role`."""
        if len(names := self.inputs[role]) != 1:
            raise SamebitsError(f"{role} must be one file; choose it as NAME/FILE, from {', '.join(names)}")
        return INPUT_DIRECTORY / role / names[0]

    def run_program(self, program: str, *arguments: str | Path | int) -> str:
        """Run a pinned program that `Step.get_requirements` names, and return its output."""
        return process.run_command([self.tools.programs[program], *arguments], environment=self.tools.variables)


class Step(StrictModel):
    """A kind of step. The pydantic fields of a subclass are its recipe keys."""

    kind: str
    """The kind of step: a built-in one, or one that an installed plug-in provides."""
    publish: RelativeName | None = None
    """The published file name, or the directory if there are several outputs. `{type}` is the quantization type."""

    version: ClassVar[int] = 1
    """Part of the published key. Increment it when the same parameters and inputs give different outputs."""
    plugin: ClassVar[PluginRecord | None] = None
    """The distribution that provides the kind, unless it is built in. The registry sets it."""
    uses_all_cores: ClassVar[bool] = True
    """If False, the step gets one thread and may run concurrently with others."""
    ledger: ClassVar[str | None] = None
    """The output in which a long step logs its progress. A rebuild receives it as the role `ledger`."""

    @property
    def tolerance(self) -> Mapping[str, Tolerance] | None:
        """None for an exact step. For a platform step, the widest tolerance of each metric on another platform."""
        return None

    def get_platform(self, toolchain: Toolchain, threads: int) -> str:
        """Return a description of this machine. A platform step writes the same bytes wherever it is equal."""
        return toolchain.describe_platform(self.get_requirements())

    def get_requirements(self) -> ToolRequirements:
        """Return the pinned programs and Python environments that `run` needs."""
        return ToolRequirements()

    def run(self, context: StepContext) -> Facts:
        """Write at least one file into OUTPUT_DIRECTORY, and return the facts to record."""
        raise NotImplementedError

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        """Return the metrics of two sets of outputs. Raise SamebitsError if they are not comparable."""
        raise Unavailable(f"kind {self.kind!r} has no `measure_drift`, so its tolerance cannot be checked")

    def validate_input_names(self, role: str, names: Collection[str]) -> None:
        """Raise ValueError if the input file `names` are invalid for `role`. No file has been fetched yet."""

    def validate_for_release(self, names: Collection[str]) -> None:
        """Raise ValueError for a likely mistake in a new release. `names` are the input files that the step reads."""

    def validate_in_graph(self, steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> None:
        """Raise ValueError if the step is inconsistent with the recipe's other `steps` and `inputs`."""

    @property
    def exact(self) -> bool:
        """Whether the step writes the same bytes on every machine."""
        return self.tolerance is None

    def get_references(self) -> dict[str, str]:
        """Return the value of each reference field that is set, by role."""
        roles = (name for name, field in type(self).model_fields.items() if _REFERENCE_MARKER in field.metadata)
        return {role: reference for role in roles if (reference := getattr(self, role)) is not None}

    def get_dependencies(self) -> set[str]:
        """Return the names of the inputs and steps that the step reads."""
        return {get_reference_origin(reference) for reference in self.get_references().values()}

    def get_parameters(self) -> dict[str, Any]:
        """Return the fields other than `kind`, `publish` and references, in their stored spelling."""
        excluded = {"kind", "publish", *self.get_references()}
        return self.model_dump(mode="json", by_alias=True, exclude=excluded, exclude_none=True)

    def get_definition(self) -> dict[str, Any]:
        """Return the fields of the step's manifest record that the recipe determines."""
        parameters = self.get_parameters()
        seed = parameters.pop("seed", None)
        return {"kind": self.kind, "inputs": self.get_references(), "parameters": parameters, "seed": seed}


def require_kind(kind: str, role: str, name: str, steps: Mapping[str, Step]) -> Any:
    """Return the step `name`. Raise ValueError unless it is of `kind`."""
    if name not in steps or steps[name].kind != kind:
        raise ValueError(f"{role} must name a step of kind {kind!r}, not {name!r}")
    return steps[name]


def select_files(reference: str, files: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `files` that `reference` selects: all for NAME, one for NAME/FILE."""
    _, _, name = reference.partition("/")
    if name and name not in files:
        raise SamebitsError(f"there is no {reference}; {get_reference_origin(reference)} has {', '.join(files)}")
    return {name: files[name]} if name else dict(files)


def find_required_steps(
    targets: Iterable[str], steps: Mapping[str, Step], is_reused: Callable[[str], object] = lambda name: False
) -> dict[str, Step]:
    """Return `targets` and the steps that they need, in the order of `steps`. A reused step needs none."""
    required: set[str] = set()
    pending = list(targets)
    while pending:
        if (name := pending.pop()) in steps and name not in required:
            required.add(name)
            if not is_reused(name):
                pending += steps[name].get_dependencies()
    return {name: step for name, step in steps.items() if name in required}


def find_upstream_steps(name: str, steps: Mapping[str, Step]) -> set[str]:
    """Return `name` and every step that it depends on."""
    return set(find_required_steps([name], steps))
