"""Updates the generated section of a release's model card, and preserves the publisher's text."""

import re
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_bytes_sha256, has_sha256
from samebits._verify.records.manifest import CARD_NAME, Manifest
from samebits._verify.reports import model_card
from samebits._verify.reports.report_files import append_checksum, is_unmodified

_START_MARKER, _END_MARKER = "<!-- samebits card -->", "<!-- end of samebits card{} -->"
_SECTION_PATTERN = re.compile(f"{_START_MARKER}(.*?){_END_MARKER.format('(?: ([0-9a-f]+))?')}".encode(), re.DOTALL)


def write_model_card(output_directory: Path, manifest: Manifest, repo: str | None) -> None:
    """Create the model card or replace its generated section. An edited section is backed up first."""
    path = output_directory / CARD_NAME
    if path.is_symlink() or path.is_dir() or CARD_NAME.lower() in map(str.lower, manifest.files):
        return
    body = f"\n\n{model_card.render_release_section(manifest, repo)}\n\n".encode()
    section = _START_MARKER.encode() + body + _END_MARKER.format(f" {_hash_section(body)}").encode()
    if not path.exists() or is_unmodified(path):
        header = model_card.render_card_header(manifest).encode()
        _write_if_changed(path, append_checksum(header + b"\n\n" + section + b"\n"))
        return
    content = path.read_bytes()
    if not (match := _SECTION_PATTERN.search(content)):
        progress.log_info(
            f"{path} was not written by samebits, so it is unchanged. To list the files and gates in it, "
            f"add the lines {_START_MARKER} and {_END_MARKER.format('')}."
        )
        return
    if content.count(_START_MARKER.encode()) > 1:
        progress.log_info(f"{path} has {_START_MARKER} more than once, so it is unchanged, and may be out of date.")
        return
    if match[1].strip() and _hash_section(match[1]).encode() != match[2]:
        backup_path = path.with_name(f"{CARD_NAME}.changed-{compute_bytes_sha256(content)[:12]}")
        write_atomically(backup_path, content)
        progress.log_info(f"The generated section of {path} was edited, so it was backed up as {backup_path.name}.")
    section = section.replace(b"\n", b"\r\n" if b"\r\n" in content else b"\n")
    _write_if_changed(path, content[: match.start()] + section + content[match.end() :])


def _write_if_changed(path: Path, content: bytes) -> None:
    if not has_sha256(path, compute_bytes_sha256(content)):
        write_atomically(path, content)


def _hash_section(body: bytes) -> str:
    """Return a short digest of `body` that ignores whitespace and line endings."""
    return compute_bytes_sha256(b" ".join(body.split()))[:16]
