"""Reports the files of a release directory that its manifest does not list."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from samebits._pinned.common.errors import SamebitsError
from samebits._verify.attestation.statement import ATTESTATION_NAMES
from samebits._verify.core.checks import Check, Status, create_check, create_note
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.core.text import format_name_list
from samebits._verify.files.scanner import get_source_sha256
from samebits._verify.formats.reader import get_file_format
from samebits._verify.importers.manifest_loader import LoadedManifest, read_manifest
from samebits._verify.records.checksums import SUMS_NAME
from samebits._verify.records.manifest import CARD_NAME, MANIFEST_NAME, RECIPE_NAME
from samebits._verify.storage.base import Directory

_METADATA_NAMES = {CARD_NAME, MANIFEST_NAME, RECIPE_NAME, SUMS_NAME, *ATTESTATION_NAMES.values()}
_OTHER_WEIGHTS_PATTERN = re.compile(r".*\.(bin|pth?|ckpt|onnx|h5|msgpack|npz|pkl|ggml|llamafile)", re.IGNORECASE)
# No runtime reads these with a model: documents, images, reports, keys and signatures.
_INERT_NAME_PATTERN = re.compile(
    r"(licen[cs]e|notice|copying)(\.txt|\.rst)?|.*\.(md|pdf|html|xml|png|jpe?g|gif|svg|webp|pub|sig|intoto\.jsonl)",
    re.IGNORECASE,
)


def is_model_file(name: str) -> bool:
    """Return whether `name` has the extension of a weights file."""
    return bool(get_file_format(name) or _OTHER_WEIGHTS_PATTERN.fullmatch(name))


def find_unlisted_files(loaded: LoadedManifest, directory: Directory) -> list[str]:
    """Return the names in `directory` that are neither in the manifest nor written by samebits next to it."""
    known_names = {*loaded.manifest.files, loaded.name, *_METADATA_NAMES}
    return [name for name in sorted(directory.list_all_names()) if name not in known_names]


def check_unlisted_files(
    names: list[str], loaded: LoadedManifest, directory: Directory, *, is_signed: bool
) -> Iterator[Check]:
    """Note each unlisted file. With `is_signed`, one that a runtime may load fails the release.

    A chat template, a config or code next to the weights changes a model as much as other weights do.
    """
    manifest = loaded.manifest
    if is_signed and MANIFEST_NAME in manifest.files and (manifest_file := directory.open(MANIFEST_NAME)):
        # A checksum list has no inputs, but it covers the manifest that does.
        with manifest_file, suppress(SamebitsError):
            manifest = read_manifest(manifest_file)
    input_digests = {
        str(PurePosixPath(source.path, name)): sha256
        for source in manifest.inputs.values()
        if source.path
        for name, sha256 in source.files.items()
    }
    message, noted_names = "not in the manifest, so not checked", []
    for name in names:
        if is_signed and name in input_digests and directory.read_file(get_source_sha256, name) == input_digests[name]:
            continue
        if is_signed and not _INERT_NAME_PATTERN.fullmatch(name.rpartition("/")[2]):
            status: Status = "mismatch" if is_model_file(name) else "unchecked"
            reason = "not in the manifest, so the signature does not cover it"
            yield create_check(status, VerifyCode.UNLISTED_FILE, name, "file", "in the signed manifest", reason)
        elif is_model_file(name):
            yield create_note(VerifyCode.UNLISTED_FILE, name, "file", message)
        else:
            noted_names.append(name)
    if noted_names:
        message = f"{format_name_list(noted_names)}: {message}"
        yield create_note(VerifyCode.OTHER_FILES, loaded.manifest.name, "other files", message)
