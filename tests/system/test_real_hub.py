"""Header checks against a repository on the real Hub."""

import json
import shutil

from huggingface_hub import constants

from samebits._pinned.common.errors import Unavailable
from samebits._reproduce.recipe.model import RecipeFile
from samebits._verify.core.codes.files import FileCode
from tests.support.cli import run_samebits
from tests.support.prerequisites import skip_or_fail

WEIGHTS = "model.safetensors"


def test_real_header_is_checked_by_range_requests(tmp_path, cache, monkeypatch):
    model = RecipeFile.load("smollm2").recipe.inputs["model"]
    (directory := tmp_path / "model").mkdir()
    try:
        shutil.copyfile(model.fetch(WEIGHTS, cache), directory / WEIGHTS)
    except Unavailable as error:
        skip_or_fail(str(error))
    manifest = tmp_path / "manifest.json"
    assert run_samebits("manifest", directory, "-o", manifest).exit_code == 0
    shutil.rmtree(directory)
    record = json.loads(manifest.read_text())
    contents = record["files"][WEIGHTS]["contents"]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    arguments = ["verify", manifest, "--files", f"hf://{model.hub}@{model.revision}", "--json"]

    outcome = run_samebits(*arguments)
    if (WEIGHTS, FileCode.PRESENCE) in outcome.get_codes("unchecked") or "error" in outcome.json:
        skip_or_fail(f"the Hub cannot be reached: {outcome.stdout}")
    # A mirror may report no digest.
    assert (outcome.get_codes(), outcome.get_codes("unchecked") - {(WEIGHTS, FileCode.SHA256)}) == (set(), set())
    passed = {code for _, code in outcome.get_codes("ok")}
    assert passed >= {FileCode.SIZE, FileCode.KEY, FileCode.TENSOR_TABLE, FileCode.HEADER_BYTES}
    assert FileCode.SHA256 not in passed

    contents["tensors"][5]["shape"].append(1)
    manifest.write_text(json.dumps(record))
    assert run_samebits(*arguments).get_targets() == {(WEIGHTS, FileCode.TENSOR, contents["tensors"][5]["name"])}
