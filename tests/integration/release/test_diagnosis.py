import shutil

import pytest

from samebits._verify.core.codes.diff import CauseCode
from tests.support.cli import run_samebits
from tests.support.differences import get_cause_codes, get_causes
from tests.support.models import compute_sha256, write_llama
from tests.support.recipes import replace_in_file


@pytest.fixture
def run_rebuild(released, tmp_path):
    """Rebuild from a slightly perturbed source model, with an empty store."""
    source = released.recipe.with_name("source.gguf")
    original_digest = compute_sha256(source)
    replace_in_file(released.recipe, original_digest, compute_sha256(write_llama(source, noise=0.1)))
    shutil.rmtree(released.cache / "store")
    return lambda *options: run_samebits("reproduce", released.recipe, "--out", tmp_path / "again", "--json", *options)


def test_first_divergent_step_is_compared_with_published_file(run_rebuild, released):
    outcome = run_rebuild("--files", released.output_directory)
    assert outcome.exit_code == 1
    assert [subject for subject, code in outcome.get_codes("note") if code in CauseCode] == ["tiny-BF16.gguf"]
    assert "%" in get_causes(outcome)[CauseCode.SOURCE_WEIGHTS, None]
    (note,) = (check for check in outcome.get_checks("note") if check["target"] == "output.weight")
    assert note["actual"]["relative error"] == pytest.approx(0.1, rel=0.05)


def test_diagnosis_falls_back_to_manifest_record(run_rebuild):
    outcome = run_rebuild()
    assert ("tiny-BF16.gguf", "rebuild.record_only") in outcome.get_codes("note")
    assert get_cause_codes(outcome) == [CauseCode.SOURCE_WEIGHTS]
