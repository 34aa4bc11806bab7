"""Compare two manifests: their file records and their provenance."""

import re
from collections.abc import Iterator
from typing import Any

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Check, check_equal, create_note
from samebits._verify.core.codes.diff import CauseCode, DiffCode
from samebits._verify.core.limits import LIMITS
from samebits._verify.diff.difference import Difference, check_presence, compare_records
from samebits._verify.files.comparison import ABSENT
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.manifest import Manifest, get_reference_origin
from samebits._verify.storage.base import ByteSource, MemorySource

_MANIFEST_FORMAT_PATTERN = re.compile(rb'"format"\s*:\s*"samebits-manifest/')
_SECTIONS = {"inputs": "input", "steps": "step", "gates": "gate"}
_DERIVED_STEP_FIELDS = ("key", "outputs", "published", "facts", "tolerance")


def try_read_manifest(source: ByteSource) -> Manifest | None:
    """Return the manifest in `source`, or None for another file. Raise SamebitsError for an invalid manifest."""
    if not source.name.lower().endswith(".json") or source.size > LIMITS.manifest_bytes:
        return None
    content = source.read_all(LIMITS.manifest_bytes)
    try:
        return read_manifest(MemorySource(source.name, content))
    except SamebitsError:
        if _MANIFEST_FORMAT_PATTERN.search(content):
            raise
        return None


def compare_manifests(first: Manifest, second: Manifest) -> Iterator[Difference]:
    """Yield the difference of each file record, then of the provenance."""
    for name in first.files | second.files:
        if name in first.files and name in second.files:
            yield compare_records(name, first.files[name], second.files[name])
        else:
            yield check_presence(name, "listed", name in first.files, "audit")
    yield Difference("manifest", compare_provenance(first, second))


def compare_provenance(first: Manifest, second: Manifest) -> list[Check]:
    """Compare everything except the file records: inputs, steps, gates and the toolchain."""
    sides = _flatten_sections(first), _flatten_sections(second)
    checks = []
    for subject in sides[0] | sides[1]:
        if all(subject in side for side in sides):
            for keys in sides[0][subject] | sides[1][subject]:
                expected, actual = (side[subject].get(keys, ABSENT) for side in sides)
                code, claim = DiffCode.MANIFEST_FIELD, " ".join(keys)
                checks.append(check_equal(code, subject, claim, expected, actual, "audit", target=".".join(keys)))
        else:
            expected, actual = ("listed" if subject in side else ABSENT for side in sides)
            checks.append(check_equal(DiffCode.MANIFEST_ENTRY, subject, "entry", expected, actual, "audit"))
    return [*checks, *_explain_divergence(first, second, checks)]


def _explain_divergence(first: Manifest, second: Manifest, checks: list[Check]) -> Iterator[Check]:
    """Yield a note on the first step whose outputs differ although the outputs of its dependencies do not."""
    divergent_steps = {
        name: step for name, step in first.steps.items() if step.outputs != second.steps.get(name, step).outputs
    }
    for name, step in divergent_steps.items():
        origins = [*map(get_reference_origin, step.inputs.values())]
        if divergent_steps.keys() & origins:
            continue
        subjects = [f"step {name}", *(f"input {origin}" for origin in origins), "toolchain", "manifest"]
        candidates = [
            f"{subject}: {check.claim}"
            for subject in subjects
            for check in checks
            if check.subject == subject
            and check.status == "mismatch"
            and (check.target or "").partition(".")[0] not in _DERIVED_STEP_FIELDS
        ]
        reason = f"Also different: {'; '.join(candidates)}" if candidates else "No recorded difference explains it"
        message = f"this is the first step whose outputs differ. {reason}"
        yield create_note(CauseCode.DIVERGENT_STEP, subjects[0], "likely cause", message, "audit", target=name)
        return


def _flatten_sections(manifest: Manifest) -> dict[str, dict[tuple[str, ...], object]]:
    """Return the leaf values of `manifest`, by check subject and then by key path."""
    steps = {name: step.strip_timings() for name, step in manifest.steps.items()}
    data = manifest.model_copy(update={"steps": steps}).model_dump(mode="json", exclude={"files"}, exclude_none=True)
    entries = {
        f"{label} {name}": entry for section, label in _SECTIONS.items() for name, entry in data.pop(section).items()
    }
    toolchain = {"toolchain": data.pop("toolchain")} if "toolchain" in data else {}
    sections = {"manifest": data, **toolchain, **entries}
    return {subject: dict(_iter_leaves(section)) for subject, section in sections.items()}


def _iter_leaves(data: dict[str, Any], *parent_keys: str) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _iter_leaves(value, *parent_keys, key)
        else:
            yield (*parent_keys, key), value
