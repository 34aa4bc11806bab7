"""Names the plug-ins that a published release needs and that are not installed."""

from pathlib import Path

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._reproduce.steps import list_step_kinds
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.manifest import Manifest
from samebits._verify.storage.local import read_local_file


def find_missing_plugins(manifest: Manifest) -> dict[str, str]:
    """Return a message for each step of `manifest` whose kind comes from a plug-in that is not installed."""
    return {
        name: f"kind {record.kind!r} needs the plug-in {plugin.distribution} {plugin.version}, which is not installed"
        for name, record in manifest.steps.items()
        if (plugin := record.plugin) and record.kind not in list_step_kinds()
    }


def require_plugins(manifest_path: Path) -> None:
    """Raise Unavailable if the manifest at `manifest_path` is readable and names a missing plug-in."""
    try:
        manifest = read_local_file(read_manifest, manifest_path)
    except SamebitsError, OSError:
        return
    for name, message in find_missing_plugins(manifest).items():
        raise Unavailable(f"step {name}: {message}; if you trust it, install it beside samebits")
