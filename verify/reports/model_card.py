"""Renders a release's model card for the Hub."""

import json

from samebits._verify.core.checks import Table
from samebits._verify.gates.checks import build_gate_results
from samebits._verify.records.manifest import Manifest
from samebits._verify.records.towers import describe_dropped_towers
from samebits._verify.reports.markdown import build_files_table, escape_markdown, render_table
from samebits._verify.reports.tables import build_gate_tables

_METADATA_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
    "language": "general.languages",
}
_VERIFICATION_COMMANDS = {
    "samebits verify {hub}": "sizes, keys and the Hub's digests, with no download",
    "samebits verify .": "after a download: every byte, and each metric against its evidence",
    "samebits verify . --deep": "derives the quants, and re-measures the gates",
    "samebits reproduce recipe.toml --out ../rebuilt": "rebuilds every file from the pinned inputs",
}


def render_card_header(manifest: Manifest) -> str:
    """Return the YAML front matter and the title. Values are written as JSON, which is valid YAML."""
    ggufs = [file.contents for file in manifest.files.values() if file.contents and file.contents.format == "gguf"]
    fields = {field.key: field.value for contents in ggufs for field in contents.fields}
    metadata = {key: fields[field] for key, field in _METADATA_KEYS.items() if fields.get(field)}
    # The converter joins a list of licenses with commas.
    if "," in str(metadata.get("license")):
        metadata["license"] = str(metadata["license"]).split(",")
    if len(repositories := _list_converted_repositories(manifest)) == 1 and (base := repositories.pop()):
        metadata |= {"base_model": base, "base_model_relation": "quantized"}
    metadata["tags"] = [*["gguf"] * bool(ggufs), "samebits"]
    front_matter = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())
    return f"---\n{front_matter}---\n\n# {escape_markdown(str(fields.get('general.name') or manifest.name))}"


def render_release_section(manifest: Manifest, repo: str | None) -> str:
    """Return the card's sections on files, gates, scope and verification."""
    parts = ["## Files", render_table(build_files_table(manifest, ""))]
    parts += map(escape_markdown, dict.fromkeys(describe_dropped_towers(manifest).values()))
    if manifest.gates:
        rows = [[name, gate.file or "", gate.reference or "", gate.verdict] for name, gate in manifest.gates.items()]
        parts += ["## Gates", render_table(Table("", ["gate", "file", "reference", "verdict"], rows))]
        parts += (render_table(table) for table in build_gate_tables(build_gate_results(manifest)) if table.rows)
    if manifest.scope_tags:
        parts += ["## Scope", render_table(Table("", ["tag", "claim"], [*map(list, manifest.scope_tags.items())]))]
    hub = f"hf://{repo or 'OWNER/REPO'}"
    commands = {command.format(hub=hub): description for command, description in _VERIFICATION_COMMANDS.items()}
    width = max(map(len, commands))
    lines = "\n".join(f"{command:{width}}  # {description}" for command, description in commands.items())
    llama_cpp_suffix = f" and llama.cpp {manifest.toolchain.llama_cpp}" if manifest.toolchain else ""
    parts += [
        "## Checking this release",
        escape_markdown(f"Built with samebits {manifest.samebits}{llama_cpp_suffix}. ")
        + "This card is not checked: `manifest.json` is the record.",
        f"```sh\n{lines}\n```",
    ]
    return "\n\n".join(parts)


def _list_converted_repositories(manifest: Manifest) -> set[str | None]:
    """Return the Hub repository of each converted model, or None for local, pruned or trained weights."""
    sources = (manifest.inputs.get(step.inputs["model"]) for step in manifest.steps.values() if step.kind == "convert")
    return {source.hub if source else None for source in sources}
