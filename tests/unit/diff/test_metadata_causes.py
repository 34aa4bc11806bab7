"""Causes of differences in metadata."""

import gguf
import numpy as np

from samebits._verify.core.codes.diff import CauseCode, DiffCode
from tests.support.cli import run_samebits
from tests.support.differences import get_causes, get_content_code
from tests.support.models import save_gguf, write_gguf


def run_diff(directory, first="a.gguf", second="b.gguf"):
    return run_samebits("diff", directory / first, directory / second, "--json")


def test_detects_directory_name_and_readme_metadata(tmp_path):
    """The converter derives these keys with `gguf.Metadata`."""
    for file, name in (("a.gguf", "Tiny-1B-Instruct"), ("b.gguf", "my-download")):
        (directory := tmp_path / name).mkdir()
        if file == "a.gguf":
            (directory / "README.md").write_text("---\nlicense: mit\n---\n")
        writer = gguf.GGUFWriter(tmp_path / file, "llama")
        gguf.Metadata.load(model_path=directory).set_gguf_meta_model(writer)
        save_gguf(writer)
    assert get_causes(run_diff(tmp_path)).keys() >= {
        (CauseCode.METADATA, "general.name"),
        (CauseCode.METADATA, "general.license"),
    }


def test_detects_leftover_split_keys(tmp_path):
    weights = {"a": np.ones(8, "f4")}
    write_gguf(tmp_path / "a.gguf", weights)
    write_gguf(tmp_path / "b.gguf", weights, {"split.no": 0, "split.count": 0, "split.tensors.count": 1})
    outcome = run_diff(tmp_path)
    assert (CauseCode.METADATA, "split.no") in get_causes(outcome)
    assert get_content_code(outcome) == DiffCode.IDENTICAL_WEIGHTS
