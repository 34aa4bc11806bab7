"""Builds the in-toto statement and SLSA provenance of a build."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote

from samebits._verify.core.checks import Verdict
from samebits._verify.records.manifest import MANIFEST_NAME, RECIPE_NAME, Manifest

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
BUILD_TYPE = "urn:samebits:build:v1"
BUILDER = "urn:samebits:builder:self-attested"
"""The key's owner ran the build. No build service attests to it."""
ATTESTATION_NAMES = {"release": "release.intoto.jsonl", "reproduce": "rebuild.intoto.jsonl"}


@dataclass(frozen=True)
class BuildRun:
    """How the attested build was run."""

    command: Literal["release", "reproduce"]
    fresh: bool
    """Whether every step was executed. Otherwise any result may come from the signer's store."""
    steps_not_rebuilt: list[str] = field(default_factory=list)
    """Steps whose files were copied from the published release."""
    published_sha256: str | None = None
    verdict: Verdict | None = None
    """The verdict of comparing the rebuild with the manifest that has `published_sha256`."""


def build_statement(manifest: Manifest, digests: Mapping[str, str], recipe_sha256: str, run: BuildRun) -> bytes:
    """Return the serialized statement. `digests` has the sha256 of each written file, including the manifest."""
    copied_names = {name for step in run.steps_not_rebuilt for name in manifest.steps[step].published.values()}
    dependencies = [_build_resource(RECIPE_NAME, recipe_sha256)]
    for origin, source in manifest.inputs.items():
        for name, sha256 in source.files.items():
            # The manifest has the locations of the inputs that are not on the Hub.
            uri = {"uri": f"hf://{source.hub}@{source.revision}/{quote(name)}"} if source.hub else {}
            dependencies.append(_build_resource(f"input {origin}: {name}", sha256) | uri)
    dependencies += [_build_resource(f"published {name}", digests[name]) for name in sorted(copied_names)]
    byproducts = []
    if run.published_sha256:
        published_manifest = _build_resource(f"published {MANIFEST_NAME}", run.published_sha256)
        dependencies.append(published_manifest)
        byproducts.append(published_manifest | {"name": "comparison", "annotations": {"verdict": run.verdict}})
    definition = {
        "buildType": BUILD_TYPE,
        "externalParameters": {
            "command": run.command,
            "recipe": manifest.name,
            "fresh": run.fresh,
            "stepsNotRebuilt": run.steps_not_rebuilt,
        },
        "internalParameters": {
            "toolchain": manifest.toolchain and manifest.toolchain.model_dump(exclude_none=True),
            "stepsNotHermetic": [name for name, step in manifest.steps.items() if not step.hermetic],
        },
        "resolvedDependencies": dependencies,
    }
    details = {"builder": {"id": BUILDER, "version": {"samebits": manifest.samebits}}, "byproducts": byproducts}
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [_build_resource(name, digests[name]) for name in sorted(digests.keys() - copied_names)],
        "predicateType": PREDICATE_TYPE,
        "predicate": {"buildDefinition": definition, "runDetails": details},
    }
    return json.dumps(statement, separators=(",", ":")).encode()


def _build_resource(name: str, sha256: str) -> dict[str, object]:
    return {"name": name, "digest": {"sha256": sha256}}
