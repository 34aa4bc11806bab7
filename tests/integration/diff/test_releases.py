import json
import shutil

from samebits._verify.core.codes.diff import CauseCode, DiffCode
from tests.support.cli import run_samebits
from tests.support.differences import get_causes, get_mismatches, run_diff
from tests.support.recipes import replace_in_file


def test_reports_first_divergent_step(released, tmp_path):
    before = shutil.copy(released.manifest, tmp_path / "before.json")
    identical_outcome = run_samebits("diff", before, released.manifest)
    assert identical_outcome.exit_code == 0
    assert "not every file was read" in identical_outcome.stdout

    replace_in_file(released.recipe, "chunks = 4", "chunks = 3")
    run_samebits("reproduce", released.recipe, "--out", tmp_path / "rebuilt")
    outcome = run_diff(before, tmp_path / "rebuilt" / "manifest.json")
    assert get_mismatches(outcome)[DiffCode.MANIFEST_FIELD, "parameters.chunks"] == (4, 3)
    assert "parameters chunks" in get_causes(outcome)[CauseCode.DIVERGENT_STEP, "imatrix"]
    assert "tiny-Q8_0.gguf" not in {subject for subject, _ in outcome.get_codes()}
    targets = run_diff(released.output_directory, tmp_path / "rebuilt").get_targets()
    assert ("step imatrix", DiffCode.MANIFEST_FIELD, "parameters.chunks") in targets
    assert "samebits verify" in run_samebits("diff", before, released.output_directory / "tiny-Q8_0.gguf").stderr


def test_rejects_invalid_manifest(released, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(released.manifest.read_text()) | {"files": 1}))
    outcome = run_samebits("diff", released.manifest, tmp_path / "bad.json")
    assert outcome.exit_code == 2
    assert "bad.json: files" in outcome.stderr
