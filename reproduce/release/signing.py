"""`--sign`: writes the attestation of a release or a rebuild."""

from functools import partial
from pathlib import Path
from typing import Literal

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_bytes_sha256, compute_file_sha256
from samebits._reproduce.engine.plan import BuildPlan, BuildResult
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.release.directories import collect_checksums
from samebits._reproduce.release.output_directory import OutputDirectory
from samebits._verify.attestation.statement import ATTESTATION_NAMES, BuildRun, build_statement
from samebits._verify.core.checks import Verdict
from samebits._verify.records.checksums import SUMS_NAME, format_checksums
from samebits._verify.records.manifest import Manifest


class AttestationWriter:
    """Signs a build. It is created before the build, so that a bad key or a conflicting file is reported early."""

    def __init__(
        self, source: RecipeFile, directory: Path, command: Literal["release", "reproduce"], key: Path
    ) -> None:
        # Importing `envelope` requires the optional `sign` extra.
        from samebits._verify.attestation.envelope import load_signer, sign_statement

        self._source, self._directory, self._name = source, directory, ATTESTATION_NAMES[command]
        self._sign_statement = partial(sign_statement, signer=load_signer(key))
        OutputDirectory.open(directory).require_writable(self._name)
        self._published_sha256 = compute_file_sha256(source.manifest_path) if source.manifest_path.exists() else None

    def sign_rebuild(self, manifest: Manifest, plan: BuildPlan, result: BuildResult, verdict: Verdict | None) -> None:
        """Attest a rebuild. `verdict` is None if it was not compared with a published manifest."""
        replaced = [name for name in result.divergent if name in plan.fallbacks]
        not_rebuilt = [*plan.reused, *plan.skipped, *replaced]
        published_sha256 = self._published_sha256 if verdict else None
        self.sign(manifest, BuildRun("reproduce", bool(plan.fresh_reason), not_rebuilt, published_sha256, verdict))

    def sign(self, manifest: Manifest, run: BuildRun) -> None:
        """Write the signed statement that `run` produced `manifest`."""
        digests = collect_checksums(manifest)
        digests[SUMS_NAME] = compute_bytes_sha256(format_checksums(digests))
        statement = build_statement(manifest, digests, compute_bytes_sha256(self._source.content), run)
        OutputDirectory.open(self._directory).write_file(self._name, self._sign_statement(statement))
        progress.log_info(f"Signed {self._directory / self._name}.")
