"""The `verify`, `audit`, `diff` and `derives` functions."""

import gc
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from samebits._api.arguments import Location, require_at_least, to_address, to_path, translate_errors
from samebits._pinned.common.errors import SamebitsError
from samebits._verify.core.checks import Check, Report

if TYPE_CHECKING:
    from samebits._pinned.toolchain.provider import Toolchain
    from samebits._verify.records.manifest import Manifest


@translate_errors
def verify(
    manifest: Location,
    *,
    files: Location | None = None,
    digest: Literal["sha256", "blake3"] = "sha256",
    download: bool = False,
    deep: bool = False,
    sample: int | None = None,
    seed: int | None = None,
    key: Location | None = None,
    attestation: Location | None = None,
    jobs: int | None = None,
    llama_cpp: str | None = None,
    backend: str | None = None,
) -> Report:
    """Verify files and gates against a manifest, as `samebits verify` does."""
    from samebits._verify.release.verifier import DeepOptions, verify_release

    _validate_sampling_options(sample, seed, jobs)
    if digest not in ("sha256", "blake3"):
        raise SamebitsError(f"digest must be sha256 or blake3, got {digest!r}")
    if attestation and not key:
        raise SamebitsError("--attestation requires the signer's public key in --key")
    deep_options = DeepOptions(lambda manifest_pin: _select_toolchain(llama_cpp, manifest_pin, backend), sample, seed)
    return verify_release(
        os.fspath(manifest),
        to_address(files),
        check_recipe=_check_recipe,
        digest=digest,
        download=download,
        key=to_path(key),
        attestation=to_address(attestation),
        deep=deep_options if deep or sample else None,
        jobs=jobs,
    )


@translate_errors
def audit(record: Location, /, *more_records: Location) -> Report:
    """Check records for internal consistency, as `samebits audit` does."""
    was_gc_enabled = gc.isenabled()
    # A long log parses to millions of acyclic objects, which the garbage collector would scan repeatedly.
    gc.disable()
    try:
        from samebits._verify.audit.auditor import audit_records
        from samebits._verify.storage.locations import open_file

        return audit_records(map(open_file, dict.fromkeys(os.fspath(location) for location in (record, *more_records))))
    finally:
        if was_gc_enabled:
            gc.enable()


@translate_errors
def diff(first: Location, second: Location, *, headers: bool = False) -> Report:
    """Compare two models, directories or manifests, as `samebits diff` does."""
    from samebits._verify.diff import report

    return report.diff_locations(os.fspath(first), os.fspath(second), headers_only=headers)


@translate_errors
def derives(
    quant: Location,
    source: Location,
    *,
    imatrix: Location | None = None,
    sample: int | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    llama_cpp: str | None = None,
) -> Report:
    """Prove that `quant` is the quantization of `source`, as `samebits derives` does."""
    from samebits._verify.quantization.derivation import verify_derivation

    _validate_sampling_options(sample, seed, jobs)
    quant, source, toolchain = os.fspath(quant), os.fspath(source), _select_toolchain(llama_cpp)
    return verify_derivation(quant, source, toolchain, imatrix=to_address(imatrix), sample=sample, seed=seed, jobs=jobs)


def _check_recipe(manifest: Manifest, content: bytes) -> Iterable[Check]:
    from samebits._reproduce.release.recipe_checks import check_against_recipe_file

    return check_against_recipe_file(manifest, content)


def _validate_sampling_options(sample: int | None, seed: int | None, jobs: int | None) -> None:
    require_at_least(1, sample=sample, jobs=jobs)
    require_at_least(0, seed=seed)
    if seed is not None and sample is None:
        raise SamebitsError("--seed requires --sample")


def _select_toolchain(pin: str | None, manifest_pin: str | None = None, backend: str | None = None) -> Toolchain:
    from samebits._pinned.toolchain.provider import Toolchain

    return Toolchain.select(pin, manifest_pin, backend)
