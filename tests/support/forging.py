"""Edits a release as a dishonest publisher would, keeping its digests consistent."""

import json
import re

from samebits._verify.files.scanner import build_file_record
from samebits._verify.storage.local import LocalFile
from tests.support.models import compute_sha256


def load_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def save_manifest(directory, manifest):
    """Write manifest.json and, if `directory` has one, a SHA256SUMS that agrees with it."""
    (directory / "manifest.json").write_text(json.dumps(manifest))
    update_sums(directory)


def update_sums(directory):
    if (directory / "SHA256SUMS").exists():
        digests = {name: record["sha256"] for name, record in load_manifest(directory)["files"].items()}
        digests["manifest.json"] = compute_sha256(directory / "manifest.json")
        (directory / "SHA256SUMS").write_text("".join(f"{digests[name]}  {name}\n" for name in digests))


def record_changed_file(directory, manifest, name):
    """Record the current content of `name` in `manifest`, as a file and as the output of its step."""
    with LocalFile(directory / name) as source:
        manifest["files"][name] = build_file_record(source, name).model_dump(mode="json", exclude_defaults=True)
    for step in manifest["steps"].values():
        for output, published_name in step.get("published", {}).items():
            if published_name == name:
                step["outputs"][output] = manifest["files"][name]["sha256"]


def claim_other_platform(manifest):
    """Rewrite `manifest` as an Arm build: its toolchain, and each platform step's platform and key."""
    manifest["toolchain"]["flags"] = ["-mcpu=apple-m1"]
    for step in manifest["steps"].values():
        if "platform" in step:
            step["platform"] = re.sub(r"^\S+ \S+", "aarch64-darwin macos-26.0", step["platform"])
            step["key"] = step["key"][::-1]
