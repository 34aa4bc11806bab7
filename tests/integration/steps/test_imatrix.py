import gguf
import numpy as np
import pytest

from tests.support.cli import run_samebits
from tests.support.models import write_gguf, write_llama


@pytest.fixture
def run_imatrix(recipe_of, tmp_path):
    """Return a function that runs the step. The model has one token per byte."""

    def run_step(characters, **parameters):
        inputs = {"model": {"m.gguf": write_llama(tmp_path / "m.gguf")}, "text": {"t.txt": b"x" * characters}}
        step = {"kind": "imatrix", "model": "model", "text": "text", "context_length": 64, "publish": "i.gguf"}
        return run_samebits("reproduce", recipe_of(inputs, imatrix=step | parameters))

    return run_step


def test_reads_whole_text_without_chunks(run_imatrix):
    assert run_imatrix(64 * 12 + 10).exit_code == 3
    assert gguf.GGUFReader("out/test/i.gguf").fields["imatrix.chunk_count"].contents() == 12


@pytest.mark.parametrize(("characters", "words"), [(70, "text is too short"), (200, "text has 3 chunks")])
def test_rejects_short_text(run_imatrix, characters, words):
    outcome = run_imatrix(characters, chunks=8)
    assert (outcome.exit_code, words in outcome.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["imatrix", "logits"])
def test_rejects_context_beyond_learned_positions(recipe_of, tmp_path, kind):
    model = write_gguf(tmp_path / "m.gguf", {"position_embd.weight": np.zeros((128, 32), np.float32)})
    inputs = {"model": {"m.gguf": model}, "text": {"t.txt": b"text"}}
    outcome = run_samebits("reproduce", recipe_of(inputs, step={"kind": kind, "model": "model", "text": "text"}))
    assert (outcome.exit_code, "128 positions, too few for a context of 512" in outcome.stderr) == (2, True)
