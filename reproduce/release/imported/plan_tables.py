"""`--plan` for an imported recipe: its steps and their resources, its missing inputs, and its counts."""

from collections import Counter
from collections.abc import Iterator, Mapping

from samebits._reproduce.engine.step import find_upstream_steps
from samebits._reproduce.release.commands import PlanTables
from samebits._reproduce.release.imported.resource_estimates import ResourceEstimate, estimate_resources
from samebits._reproduce.release.imported.selection import StepSelection
from samebits._reproduce.steps.export import ExportStep
from samebits._reproduce.steps.post_training import SegmentStep

Row = dict[str, object]
Estimates = Mapping[str, ResourceEstimate]


def build_plan_tables(selection: StepSelection) -> PlanTables:
    """Return the tables of `--plan`."""
    estimates = estimate_resources(selection.recipe)
    scopes = {"every step": selection.order, "what can run now": selection.running}
    needs = [{"to_build": key} | _sum_resources(names, selection, estimates) for key, names in scopes.items() if names]
    return {
        "plan": [_build_step_row(name, selection, estimates[name]) for name in selection.order],
        "needs": needs,
        "lacking": [
            {"input": name, "why_it_is_lacking": selection.explain_missing(name)}
            for name in selection.recipe.inputs
            if selection.list_missing_files(name)
        ],
        "not_executable": [
            {"step": name, "recorded_and_not_executable": description}
            for name, descriptions in selection.imported.not_executable.items()
            for description in descriptions
        ],
        "counts": list(_iter_count_rows(selection, estimates)),
        "files": list(_iter_file_rows(selection, estimates)),
    }


def _format_resources(disk_bytes: int, memory_bytes: int) -> Row:
    return {"disk_GB": round(disk_bytes / 1e9, 1) or None, "memory_GB": round(memory_bytes / 1e9, 1) or None}


def _build_step_row(name: str, selection: StepSelection, estimate: ResourceEstimate) -> Row:
    if name in selection.reused:
        action, reason = "published", f"it is in {selection.directory}"
    elif name in selection.running:
        action, reason = "run", ""
    elif name in selection.earlier:
        action, reason = "skipped", "it comes before --from"
    elif missing := selection.missing.get(name):
        summary = " and ".join(missing) if len(missing) <= 2 else f"{len(missing)} missing inputs or results"
        action, reason = "cannot run", f"it needs {summary}"
    else:
        action, reason = "skipped", "no step that can run reads it"
    resources = _format_resources(estimate.disk, estimate.memory)
    return {"step": name, "kind": selection.recipe.steps[name].kind, "action": action, **resources, "why": reason}


def _sum_resources(names: list[str], selection: StepSelection, estimates: Estimates) -> Row:
    """Total the inputs and results of `names`. Published files are stored twice, as is a GGUF during reordering."""
    steps = selection.recipe.steps
    stored = set(names).union(*(steps[name].get_dependencies() for name in names))
    published_bytes = sum(estimates[name].disk for name in names if steps[name].publish)
    temporary_bytes = max((estimates[name].disk for name in names if estimates[name].gguf), default=0)
    disk_bytes = sum(estimates[name].disk for name in stored) + max(published_bytes, temporary_bytes)
    return _format_resources(disk_bytes, max(estimates[name].memory for name in names))


def _iter_count_rows(selection: StepSelection, estimates: Estimates) -> Iterator[Row]:
    steps = selection.recipe.steps
    for name, estimate in estimates.items():
        predicted, published = dict(estimate.counts), selection.imported.counts.get(name, {})
        if published and isinstance(steps.get(name), ExportStep):
            segments = [other for other in find_upstream_steps(name, steps) if isinstance(steps[other], SegmentStep)]
            totals = sum((Counter(estimates[segment].counts) for segment in sorted(segments)), Counter[str]())
            predicted |= {f"{key} in all segments": total for key, total in totals.items()}
        for key in predicted | published:
            estimated, recorded = predicted.get(key), published.get(key)
            agree = "" if recorded is None else "yes" if estimated == recorded else "NO"
            yield {"of": name, "what": key, "predicted": estimated, "published": recorded, "agree": agree}


def _iter_file_rows(selection: StepSelection, estimates: Estimates) -> Iterator[Row]:
    for name, step in selection.manifest.steps.items():
        for file_name in step.published.values():
            record = selection.manifest.files.get(file_name)
            if record and record.size and name in estimates and (prediction := estimates[name].gguf):
                yield {
                    "file": file_name,
                    "predicted_tensor_bytes": prediction.padded_bytes,
                    "published_bytes": record.size,
                    "left_for_the_header": record.size - prediction.padded_bytes,
                }
