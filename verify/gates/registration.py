"""Preregistration: gate rules are hashed into the ledger before training, so a later change is detected."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from samebits._pinned.common.digests import compute_json_sha256
from samebits._verify.core.checks import Check, check_equal
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.gates.kinds import EVIDENCE_KINDS, get_evidence_class
from samebits._verify.records.manifest import Manifest, get_reference_origin


class GateDefinition(NamedTuple):
    """The fields of a gate that a recipe and a manifest have in common, hashed as an array in this order."""

    rule: str
    evidence: str
    measure: str | None


def hash_rule(name: str, gates: Mapping[str, GateDefinition], steps: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the sha256 of gate `name`, the gates that its rule refers to, and the steps that measure them.

    `steps` has each step's kind, inputs, parameters and seed. They are covered because fewer tasks or a
    higher token limit relax a rule as much as another threshold does.
    """
    rule_text = gates[name].rule.lower()
    referenced = [other for other in gates if re.search(rf"(?<!\w){re.escape(other.lower())}(?!\w)", rule_text)]
    covered = {other: gates[other] for other in (name, *referenced)}
    measuring_steps = {gate.evidence: steps.get(gate.evidence, {}) for gate in covered.values()}
    origins = [origin for step in measuring_steps.values() for origin in step.get("inputs", {}).values()]
    measuring_steps |= {key: steps[key] for key in origins if steps.get(key, {}).get("kind") == "transcripts"}
    return compute_json_sha256({"gates": covered, "steps": measuring_steps})


def check_registered_rules(step: str, registered: Mapping[str, str], manifest: Manifest) -> Iterator[Check]:
    """Check the gates downstream of `step` against `registered`, the rule digests in its ledger's header."""
    if not registered and not manifest.steps[step].parameters.get("rules"):
        return
    downstream = _find_downstream_steps(step, manifest)
    gates = {name: GateDefinition(gate.rule, gate.step, gate.measure) for name, gate in manifest.gates.items()}
    steps = {name: record.get_definition() for name, record in manifest.steps.items()}
    current = {
        name: hash_rule(name, gates, steps)
        for name, gate in manifest.gates.items()
        if gate.step in downstream
        and (kind := manifest.steps[gate.step].kind) in EVIDENCE_KINDS
        and get_evidence_class(kind).is_preregistered
    }
    for name in {**registered, **current}:
        if name not in current:
            actual = "the gate was removed after registration"
        elif name not in registered:
            actual = "the gate was added after registration"
        elif current[name] != registered[name]:
            actual = f"the rule or its measurement changed after registration: {manifest.gates[name].rule}"
        else:
            actual = "as registered"
        claim = f"rule, as in the ledger of {step}"
        yield check_equal(GateCode.REGISTERED_RULE, f"gate {name}", claim, "as registered", actual, target=step)


def _find_downstream_steps(step: str, manifest: Manifest) -> set[str]:
    consumers: dict[str, list[str]] = {}
    for name, record in manifest.steps.items():
        for reference in record.inputs.values():
            consumers.setdefault(get_reference_origin(reference), []).append(name)
    visited, pending = set[str](), [step]
    while pending:
        if (current := pending.pop()) not in visited:
            visited.add(current)
            pending += consumers.get(current, [])
    return visited
