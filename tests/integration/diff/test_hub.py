"""Comparisons with files on the Hub."""

import shutil

import pytest

from samebits._verify.core.codes.files import FileCode
from tests.support.cli import run_samebits
from tests.support.differences import get_mismatches, run_diff
from tests.support.hub import serve_loopback_hub
from tests.support.models import flip_bit, write_llama


@pytest.fixture
def directories(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


def test_downloads_only_files_that_may_differ(directories, tmp_path):
    directory_a, directory_b = directories
    model = write_llama(directory_a / "m.gguf", layers=6)
    flip_bit(shutil.copy(model, directory_b), model.stat().st_size - 1)
    with serve_loopback_hub(tmp_path / "hf") as hub:
        address = hub.publish("acme/model", directory_a)
        identical_outcome = run_samebits("diff", directory_a, address)
        assert (identical_outcome.exit_code, hub.bytes_sent < 10_000) == (0, True)
        assert "not every file was read" in identical_outcome.stdout
        assert run_diff(f"{address}/m.gguf", directory_b / "m.gguf", "--headers").exit_code == 3
        assert hub.bytes_sent < model.stat().st_size / 10
        assert get_mismatches(run_diff(f"{address}/m.gguf", directory_b / "m.gguf")).keys() == {
            (FileCode.TENSOR, "output.weight")
        }
