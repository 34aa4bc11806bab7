import json

import jsonschema
import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.manifest import build_manifest_schema
from samebits._verify.storage.base import MemorySource
from tests.support.cli import ROOT
from tests.support.records import set_path

SCHEMA = ROOT / "docs" / "manifest.schema.json"
SHIPPED = sorted((ROOT / "pinned" / "releases").glob("*/manifest.json"))
SMOLLM2 = ROOT / "pinned" / "releases" / "smollm2" / "manifest.json"


def test_published_schema_is_current():
    assert SCHEMA.read_bytes() == build_manifest_schema(), (
        "write it again with samebits._verify.records.manifest.build_manifest_schema()"
    )


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.parent.name)
def test_shipped_manifest_matches_schema_and_round_trips(path):
    jsonschema.validate(json.loads(path.read_bytes()), json.loads(SCHEMA.read_bytes()))
    assert read_manifest(MemorySource("manifest", path.read_bytes())).to_bytes() == path.read_bytes()


@pytest.mark.parametrize(("json_path", "value"), [("gates.q8_0.metrics.top1", []), ("steps.bf16.shell", "make")])
def test_schema_rejects_invalid_manifest(json_path, value):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            set_path(json.loads(SMOLLM2.read_bytes()), json_path, value), json.loads(SCHEMA.read_bytes())
        )


@pytest.mark.parametrize("json_path", ["gates.q8_0.evidence", "gates.q8_0.step", "steps.bf16.key"])
def test_only_imported_manifest_may_omit_evidence_or_keys(json_path):
    partial = json.dumps(set_path(json.loads(SMOLLM2.read_bytes()), json_path, "")).encode()
    with pytest.raises(SamebitsError, match=json_path):
        read_manifest(MemorySource("manifest", partial))


def test_plugin_field_round_trips_and_is_omitted_when_absent():
    plugin = {"distribution": "samebits-example", "version": "1.0"}
    content = json.dumps(set_path(json.loads(SMOLLM2.read_bytes()), "steps.bf16.plugin", plugin)).encode()
    steps = json.loads(read_manifest(MemorySource("manifest", content)).to_bytes())["steps"]
    assert {name: step["plugin"] for name, step in steps.items() if "plugin" in step} == {"bf16": plugin}
