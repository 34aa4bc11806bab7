"""`verify --key`: verifies an attestation's signature, and compares its statement with the manifest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import convert_validation_errors
from samebits._verify.attestation.envelope import iter_verified_statements, load_public_key
from samebits._verify.attestation.statement import ATTESTATION_NAMES, PREDICATE_TYPE, STATEMENT_TYPE
from samebits._verify.core.checks import Check, check_equal, create_mismatch, create_note, create_unchecked
from samebits._verify.core.codes.attestation import AttestationCode
from samebits._verify.core.limits import LIMITS
from samebits._verify.files.comparison import ABSENT
from samebits._verify.importers.manifest_loader import LoadedManifest
from samebits._verify.records.checksums import SUMS_NAME
from samebits._verify.records.manifest import RECIPE_NAME
from samebits._verify.storage.base import Directory
from samebits._verify.storage.locations import open_file

_SUBJECT = "attestation"


class _InTotoModel(BaseModel):
    """Base model. The in-toto specification requires readers to ignore unknown fields."""

    model_config = ConfigDict(alias_generator=to_camel)


class _Resource(_InTotoModel):
    name: str = ""
    digest: dict[str, str] = {}
    annotations: dict[str, Any] = {}


class _ExternalParameters(_InTotoModel):
    command: str = ""
    fresh: bool = False
    steps_not_rebuilt: list[str] = []


class _BuildDefinition(_InTotoModel):
    external_parameters: _ExternalParameters = _ExternalParameters()
    resolved_dependencies: list[_Resource] = []


class _RunDetails(_InTotoModel):
    byproducts: list[_Resource] = []


class _Provenance(_InTotoModel):
    build_definition: _BuildDefinition = _BuildDefinition()
    run_details: _RunDetails = _RunDetails()


class _Statement(_InTotoModel):
    type: str = Field(alias="_type")
    subject: list[_Resource]
    predicate_type: str
    predicate: _Provenance = _Provenance()


def check_signatures(
    loaded: LoadedManifest, key_path: Path, attestation: str | Path | None, files_directory: Directory
) -> list[Check]:
    """Verify `attestation` with the public key at `key_path`.

    If it is None, search the manifest's directory and `files_directory`.
    """
    key = load_public_key(key_path)
    directories = loaded.list_search_directories(files_directory)
    candidates = (directory.open(name) for directory in directories for name in ATTESTATION_NAMES.values())
    attestations = [open_file(attestation)] if attestation else list(filter(None, candidates))
    signer = f"a signature by {key_path} (sha256 {key.keyid})"
    if not attestations:
        reason = f"no {' or '.join(ATTESTATION_NAMES.values())} next to the manifest or the files"
        return [create_unchecked(AttestationCode.SIGNATURE, _SUBJECT, "signature", signer, reason)]
    statements: list[_Statement] = []
    errors = []
    for source in attestations:
        try:
            with source, convert_validation_errors(source.name):
                content = source.read_all(LIMITS.evidence_bytes)
                statements += map(_Statement.model_validate_json, iter_verified_statements(content, key))
            errors.append(f"{source.name}: signed with another key, or modified after signing")
        except Unavailable:
            raise
        except SamebitsError as error:
            errors.append(str(error))
    if not statements:
        return [create_mismatch(AttestationCode.SIGNATURE, _SUBJECT, "signature", signer, "; ".join(errors))]
    # One key may have signed several releases, or a release and its rebuild.
    checks_by_statement = [list(_check_statement(statement, loaded)) for statement in statements]
    best_checks = min(checks_by_statement, key=lambda checks: sum(check.status == "mismatch" for check in checks))
    return [check_equal(AttestationCode.SIGNATURE, _SUBJECT, "signature", signer, signer), *best_checks]


def _check_statement(statement: _Statement, loaded: LoadedManifest) -> Iterator[Check]:
    types = [statement.type, statement.predicate_type]
    yield check_equal(AttestationCode.STATEMENT_TYPE, _SUBJECT, "kind", [STATEMENT_TYPE, PREDICATE_TYPE], types)
    subjects = _get_digests_by_name(statement.subject)
    dependencies = _get_digests_by_name(statement.predicate.build_definition.resolved_dependencies)
    # The manifest may have been renamed, so it is identified by its digest.
    signed_sha256 = loaded.sha256 if loaded.sha256 in subjects.values() else subjects.get(loaded.name, ABSENT)
    yield check_equal(AttestationCode.MANIFEST, _SUBJECT, "signed manifest", signed_sha256, loaded.sha256)
    for name, record in loaded.manifest.files.items():
        sha256 = subjects.get(name) or dependencies.get(f"published {name}", ABSENT)
        yield check_equal(AttestationCode.FILE, _SUBJECT, f"signed file {name}", sha256, record.sha256, target=name)
    for claim, name, digests in (("recipe", RECIPE_NAME, dependencies), (SUMS_NAME, SUMS_NAME, subjects)):
        if name in digests and name != loaded.name and (source := loaded.directory.open(name)):
            with source:
                sha256 = compute_bytes_sha256(source.read_all(LIMITS.recipe_bytes))
            yield check_equal(AttestationCode.FILE, _SUBJECT, f"signed {claim}", digests[name], sha256, target=name)
    description = _describe_provenance(statement.predicate)
    yield create_note(AttestationCode.PROVENANCE, _SUBJECT, "the signer says", description)


def _get_digests_by_name(resources: list[_Resource]) -> dict[str, str]:
    return {resource.name: resource.digest.get("sha256", ABSENT) for resource in resources}


def _describe_provenance(provenance: _Provenance) -> str:
    parameters = provenance.build_definition.external_parameters
    if parameters.command == "release":
        return "released after two builds with identical outputs"
    if parameters.command != "reproduce":
        return f"unknown build command {parameters.command!r}"
    parts = ["rebuilt from the inputs" if parameters.fresh else "rebuilt, possibly from cached step results"]
    if parameters.steps_not_rebuilt:
        parts.append(f"except for the published files of {', '.join(parameters.steps_not_rebuilt)}")
    comparisons = [
        f"compared with the manifest with sha256 {resource.digest.get('sha256')}: {resource.annotations.get('verdict')}"
        for resource in provenance.run_details.byproducts
        if resource.name == "comparison"
    ]
    return "; ".join(parts + (comparisons or ["not compared with a published manifest"]))
