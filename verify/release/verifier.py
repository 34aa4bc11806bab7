"""The `verify` command: checks a release's files and gates against its manifest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._pinned.runtime.process import count_usable_cores
from samebits._verify.core.checks import Check, Report, create_note, create_unchecked
from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.verification import PlatformCode, VerifyCode
from samebits._verify.core.limits import LIMITS
from samebits._verify.gates.checks import build_gate_results, check_gate
from samebits._verify.gates.platform_tolerance import WITHIN_TOLERANCE
from samebits._verify.importers.manifest_loader import LoadedManifest, load_manifest
from samebits._verify.records.manifest import RECIPE_NAME, Manifest
from samebits._verify.release.checksum_checks import check_checksum_list
from samebits._verify.release.file_verifier import Algorithm, FileResult, FileVerifier, build_scope_notes
from samebits._verify.release.ledger_checks import check_ledgers
from samebits._verify.release.release_files import ReleaseFiles
from samebits._verify.release.step_checks import check_steps
from samebits._verify.release.unchecked_fields import build_unchecked_fields_note
from samebits._verify.release.unlisted_files import check_unlisted_files, find_unlisted_files, is_model_file
from samebits._verify.storage.base import ByteSource, Directory
from samebits._verify.storage.locations import open_location, split_location

if TYPE_CHECKING:
    from samebits._pinned.toolchain.provider import Toolchain

_MAX_CONCURRENT_REQUESTS = 8


type RecipeChecker = Callable[[Manifest, bytes], Iterable[Check]]
"""Compares a manifest with the content of a recipe file. Raises SamebitsError for an invalid recipe."""


@dataclass(frozen=True)
class DeepOptions:
    """Options to re-derive quants and, unless `sample` is set, to re-measure gates."""

    toolchain: Callable[[str | None], Toolchain]
    """Returns the toolchain for the manifest's llama.cpp pin."""
    sample: int | None = None
    seed: int | None = None


def verify_release(
    manifest: str | Path,
    files: str | Path | None = None,
    *,
    check_recipe: RecipeChecker,
    digest: Algorithm = "sha256",
    download: bool = False,
    key: Path | None = None,
    attestation: str | Path | None = None,
    deep: DeepOptions | None = None,
    jobs: int | None = None,
) -> Report:
    """Verify `files`, a directory or one file, against `manifest`. With `key`, also verify the signature.

    `files` defaults to the manifest's directory. Both may be Hub addresses.
    """
    loaded, verifier = load_manifest(manifest), FileVerifier(jobs or count_usable_cores(), digest, download)
    location = loaded.directory if files is None else open_location(files)
    with location if isinstance(location, ByteSource) else nullcontext():
        signature_checks = []
        if key:
            # Needs the optional `sign` extra.
            from samebits._verify.attestation.verification import check_signatures

            files_directory = split_location(location.name)[0] if isinstance(location, ByteSource) else location
            signature_checks = check_signatures(loaded, key, attestation, files_directory)
        if isinstance(location, Directory):
            return _verify_directory(loaded, location, verifier, deep, check_recipe, signature_checks)
        if deep:
            raise SamebitsError(
                f"{location.name}: --deep and --sample require a directory; for one file, use `samebits derives`"
            )
        return _verify_one_file(loaded.manifest, location, verifier, signature_checks)


def _verify_directory(
    loaded: LoadedManifest,
    files_directory: Directory,
    verifier: FileVerifier,
    deep: DeepOptions | None,
    check_recipe: RecipeChecker,
    signature_checks: list[Check],
) -> Report:
    manifest, directories = loaded.manifest, loaded.list_search_directories(files_directory)
    release = ReleaseFiles(manifest, files_directory, loaded.directory)
    if deep and deep.sample is None:
        release.download_all()

    def check_file(name: str) -> FileResult:
        try:
            if source := release.open(name):
                with source:
                    return verifier.check_file({name: manifest.files[name]}, source)
            expected, actual = "present", f"absent from {files_directory}"
        except Unavailable as error:
            expected, actual = "readable", str(error)
        return FileResult(name, [create_unchecked(FileCode.PRESENCE, name, "file", expected, actual)])

    concurrency = _MAX_CONCURRENT_REQUESTS if files_directory.remote else verifier.cores
    results = map_in_threads(check_file, list(manifest.files), concurrency)
    checks = signature_checks + [check for result in results for check in result.checks]
    for name, gate in manifest.gates.items():
        with release.open_evidence(gate.evidence) or nullcontext() as evidence:
            checks += check_gate(name, manifest, evidence, release.read_step_input)
    checks += check_steps(manifest)
    checks += check_ledgers(manifest, release)
    checks += _check_recipe_file(manifest, directories, check_recipe)
    if manifest.is_built:
        checks += [check for directory in directories for check in check_checksum_list(manifest, directory)]
    if not manifest.files:
        reason = "the manifest lists none"
        checks.append(create_unchecked(VerifyCode.NO_FILES, manifest.name, "files", "at least one", reason))
    qualifiers = [result.success_label for result in results if result.success_label]
    if deep:
        checks += _run_deep_checks(release, deep, results, verifier.cores)
        qualifiers += ["spot-checked"] * bool(deep.sample)
        qualifiers += [WITHIN_TOLERANCE for check in checks if check.code is PlatformCode.TOLERANCE]
    qualifiers += ["as listed, with gate metrics unchecked" for gate in manifest.gates.values() if not gate.evidence]
    unlisted_names = find_unlisted_files(loaded, files_directory)
    qualifiers += ["verified except for unlisted model files"] * any(map(is_model_file, unlisted_names))
    checks += build_scope_notes(manifest.name, results)
    checks += check_unlisted_files(unlisted_names, loaded, files_directory, is_signed=bool(signature_checks))
    if manifest.is_built or manifest.steps:
        checks.append(build_unchecked_fields_note(manifest, "deep" if deep and not deep.sample else "verify"))
    success_label = ", and ".join(dict.fromkeys(qualifiers)) or None
    return Report(manifest.name, checks, build_gate_results(manifest), manifest, success_label=success_label)


def _run_deep_checks(release: ReleaseFiles, deep: DeepOptions, results: list[FileResult], jobs: int) -> list[Check]:
    """Run the deep checks, unless a file mismatches: results for other bytes say nothing about the release."""
    # Imports numpy and the toolchain, which would add 0.15 s to every `verify`.
    from samebits._verify.files.input_resolver import InputResolver
    from samebits._verify.release.deep_checks import run_deep_checks

    manifest = release.manifest
    for name, checks, *_ in results:
        if any(check.status == "mismatch" for check in checks):
            reason, code = f"skipped, because {name} does not match the manifest", VerifyCode.DEEP_SKIPPED
            return [create_unchecked(code, manifest.name, "deep checks", "run", reason, "deep", target=name)]
    toolchain = deep.toolchain(manifest.toolchain.llama_cpp if manifest.toolchain else None)
    resolver = InputResolver(manifest, release, release, (release.files_directory, release.manifest_directory))
    return run_deep_checks(resolver, toolchain, jobs, deep.sample, deep.seed)


def _verify_one_file(manifest: Manifest, source: ByteSource, verifier: FileVerifier, checks: list[Check]) -> Report:
    """Check `source` against the record with its base name or, if it was renamed, with its size."""
    base_name = Path(source.name).name
    records = {name: record for name, record in manifest.files.items() if PurePosixPath(name).name == base_name}
    records = records or {name: record for name, record in manifest.files.items() if record.size == source.size}
    if not records:
        raise SamebitsError(f"{source.name}: the manifest lists no file named {base_name} or of {source.size:,} bytes")
    result = verifier.check_file(records, source)
    message = f"only {source.name} was checked, as {result.name}; gates were not checked"
    scope = create_note(VerifyCode.SCOPE, manifest.name, "scope", message)
    checks = [*checks, *result.checks, scope, *build_scope_notes(manifest.name, [result])]
    return Report(manifest.name, checks, success_label=f"one file {result.success_label or 'verified'}")


def _check_recipe_file(manifest: Manifest, directories: list[Directory], checker: RecipeChecker) -> Iterator[Check]:
    """Compare `manifest` with the first recipe in `directories`, which fixed its steps and gate rules."""
    # The `manifest` command may have recorded a recipe as an ordinary file.
    applies = manifest.is_built or RECIPE_NAME not in manifest.files
    source = next(filter(None, (directory.open(RECIPE_NAME) for directory in directories if applies)), None)
    is_unconfirmed = source is None if manifest.is_built else bool(manifest.gates)
    if is_unconfirmed:
        message = f"not confirmed, nor are the inputs and steps: there is no {RECIPE_NAME} of a samebits build"
        yield create_note(VerifyCode.RECIPE, manifest.name, "gate rules", message, "audit")
    if source is None:
        return
    try:
        with source:
            yield from checker(manifest, source.read_all(LIMITS.recipe_bytes))
    except SamebitsError as error:
        # Next to an imported or files-only manifest, the file may belong to another tool.
        if manifest.is_built:
            reason = f"unreadable: {error}"
            yield create_unchecked(VerifyCode.RECIPE, RECIPE_NAME, "gate rules", "a recipe", reason, "audit")
