"""Compare `exact_imatrix` with llama-imatrix, and pass its output to llama-quantize."""

import pytest
from gguf import GGUFReader

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.training.config import ENVIRONMENTS
from samebits._verify.formats.imatrix import compute_imatrix_distance, read_imatrix
from samebits._verify.formats.reader import load_gguf_header
from samebits._verify.storage.local import LocalFile
from tests.support.training import write_documents, write_model


@pytest.mark.parametrize("architecture", ["llama", "muse_glimmer"])
def test_matches_llama_imatrix_and_affects_quantization(step, toolchain, tmp_path, architecture):
    tools = toolchain.provide(ToolRequirements(("llama-imatrix", "llama-quantize"), ENVIRONMENTS, source=True))
    model, text = write_model(tmp_path / "model", architecture), write_documents(tmp_path / "text.txt")
    gguf = step("convert", model=model, name="Tiny", type="F32", pre_tokenizer="gpt-2", tools=tools)
    exact_path, llama_path = (
        step(kind, model=source, text=text, context_length=128, chunks=3, tools=tools) / "imatrix.gguf"
        for kind, source in (("exact_imatrix", model), ("imatrix", gguf))
    )
    with LocalFile(exact_path) as first, LocalFile(llama_path) as second:
        assert compute_imatrix_distance(read_imatrix(first), read_imatrix(second)) < 0.002
    assert load_gguf_header(exact_path).fields == load_gguf_header(llama_path).fields

    with_imatrix, without_imatrix = (
        step("quantize", model=gguf, type="IQ4_NL", tools=tools, **keys) for keys in ({"imatrix": exact_path}, {})
    )
    first, second = (
        {tensor.name: tensor.data.tobytes() for tensor in GGUFReader(next(result.directory.iterdir())).tensors}
        for result in (with_imatrix, without_imatrix)
    )
    assert first["blk.1.ffn_down.weight"] != second["blk.1.ffn_down.weight"]
