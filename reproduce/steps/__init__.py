"""The registry of step kinds.

The module of a built-in kind is imported on first use. An installed package adds a kind through the entry-point
group `samebits.steps`.
"""

import importlib
from typing import TYPE_CHECKING

from samebits._pinned.common.validation import suggest_choice
from samebits._reproduce.engine.step import Step
from samebits._verify.records.manifest import PluginRecord

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

ENTRY_POINT_GROUP = "samebits.steps"
# The class of a kind is its name in CamelCase, with the suffix `Step`.
_KINDS_BY_MODULE = {
    "bakeoff": ["bakeoff"],
    "cluster": ["cluster"],
    "convert": ["convert"],
    "corpus": ["corpus"],
    "distillation": ["distil", "targets"],
    "exact_imatrix": ["exact_imatrix"],
    "export": ["export"],
    "fidelity": ["fidelity", "logits"],
    "imatrix": ["imatrix"],
    "post_training": ["finetune", "policy", "rollouts", "segment"],
    "pretraining": ["initialise", "train"],
    "pruning": ["capture", "prune"],
    "quantize": ["quantize"],
    "score": ["choose", "score"],
    "task_data": ["examples", "prose", "questions"],
    "text": ["join", "text"],
    "tokenizer": ["tokenizer"],
    "tool_use": ["arms", "transcripts"],
}
_MODULE_BY_KIND = {kind: module for module, kinds in _KINDS_BY_MODULE.items() for kind in kinds}


def list_builtin_kinds() -> tuple[str, ...]:
    """Return the kinds that samebits itself provides."""
    return tuple(sorted(_MODULE_BY_KIND))


def list_step_kinds() -> list[str]:
    """Return the built-in kinds, then those of installed plug-ins."""
    return list(dict.fromkeys([*list_builtin_kinds(), *sorted(_find_entry_points().names)]))


def get_step_class(kind: str) -> type[Step]:
    """Return the class of `kind`, or raise ValueError. A plug-in cannot replace a built-in kind."""
    if kind not in _MODULE_BY_KIND:
        return _load_plugin(kind)
    module = importlib.import_module(f"{__name__}.{_MODULE_BY_KIND[kind]}")
    step_class: type[Step] = getattr(module, kind.title().replace("_", "") + "Step")
    return step_class


def _find_entry_points() -> EntryPoints:
    # This import and the scan take longer than parsing a recipe, and built-in kinds need neither.
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)


def _load_plugin(kind: str) -> type[Step]:
    providers = [(point, point.dist) for point in _find_entry_points().select(name=kind) if point.dist]
    if not providers:
        hint = suggest_choice(kind, list_step_kinds())
        raise ValueError(f"unknown kind {kind!r}; {hint} (a plug-in's kind needs its package installed)")
    names = " and ".join(sorted(distribution.name for _, distribution in providers))
    if len(providers) > 1:
        raise ValueError(f"kind {kind!r} is provided by the plug-ins {names}; uninstall all but one")
    [(entry_point, distribution)] = providers
    try:
        step_class = entry_point.load()
    except Exception as error:
        raise ValueError(f"kind {kind!r}: the plug-in {names} failed to load: {error!r}") from None
    is_step = isinstance(step_class, type) and issubclass(step_class, Step)
    if not is_step or step_class.__module__.startswith("samebits."):
        raise ValueError(
            f"kind {kind!r}: {entry_point.value} must be a subclass of samebits.steps.Step, defined by {names}"
        )
    step_class.plugin = PluginRecord(distribution=distribution.name, version=distribution.version)
    return step_class  # type: ignore[no-any-return]
