"""Finds the published outputs from which the text of a local input can be recovered."""

from collections.abc import Mapping

from samebits._pinned.fetch.inputs import Input
from samebits._reproduce.engine.step import Step
from samebits._verify.records.manifest import get_reference_origin

TEXT_ROLES: dict[str, tuple[str, ...]] = {
    # These outputs contain the text or its token ids.
    "bakeoff": ("suite_files",),
    "corpus": ("documents",),
    "examples": ("own",),
    "fidelity": ("reference",),
    "join": ("corpus",),
    "logits": ("text",),
    "policy": ("examples",),
    "score": ("corpus",),
    "text": ("corpus",),
    # With the teacher, the top-k probabilities at each position identify the preceding token.
    "targets": ("corpus",),
    # Phrase merges turn repeated passages into tokens, and each derived model copies that vocabulary.
    "tokenizer": ("examples", "text"),
    "initialise": ("tokenizer",),
    **dict.fromkeys(("convert", "export", "prune", "quantize"), ("model",)),
    # These contain weights, sums over many positions, digests, or generated text.
    **dict.fromkeys(("capture", "exact_imatrix", "imatrix"), ()),
    **dict.fromkeys(("choose", "cluster", "distil", "finetune", "segment", "train"), ()),
    **dict.fromkeys(("arms", "prose", "questions", "rollouts", "transcripts"), ()),
}
"""For each built-in step kind, the roles whose text can be recovered from the step's outputs.

For a kind that is not listed, such as a plug-in's, every role counts.
"""

_MODEL_ROLES = {"model", "tokenizer"}
# The output of these kinds is the text itself, so `publish` on one is an explicit choice.
_TEXT_KINDS = {"corpus", "examples", "join", "text"}


def find_disclosures(steps: Mapping[str, Step], inputs: Mapping[str, Input]) -> dict[str, list[str]]:
    """Map each local input to the published steps that disclose its text as a side effect."""
    disclosures: dict[str, list[str]] = {}
    for step_name, step in steps.items():
        if step.publish and step.kind not in _TEXT_KINDS:
            for input_name in sorted(_find_text_inputs(step, steps)):
                if inputs[input_name].path:
                    disclosures.setdefault(input_name, []).append(step_name)
    return disclosures


def _find_text_inputs(step: Step, steps: Mapping[str, Step]) -> set[str]:
    visited: set[tuple[str, str]] = set()
    pending = [step]
    while pending:
        new_origins = set(_list_text_origins(pending.pop())) - visited
        visited |= new_origins
        pending += (steps[origin] for _, origin in new_origins if origin in steps)
    return {origin for role, origin in visited if origin not in steps and role not in _MODEL_ROLES}


def _list_text_origins(step: Step) -> list[tuple[str, str]]:
    if step.kind == "tokenizer" and not step.get_parameters()["phrase_merges"]:
        return []
    text_roles = TEXT_ROLES.get(step.kind)
    # A role with several references is numbered: documents, documents-2.
    return [
        (role, get_reference_origin(reference))
        for role, reference in step.get_references().items()
        if text_roles is None or role.partition("-")[0] in text_roles
    ]
