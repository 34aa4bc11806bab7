"""The GGUF parser reads llama.cpp's vocabulary files as the `gguf` package does."""

import pytest

from samebits._pinned.toolchain.provider import ToolRequirements
from tests.support.gguf_reference import assert_matches_gguf_package


@pytest.fixture
def vocabularies(toolchain):
    paths = (toolchain.provide(ToolRequirements(source=True)).source / "models").glob("ggml-vocab-*.gguf")
    return sorted(paths, key=lambda path: path.stat().st_size)


def test_smallest_llama_cpp_vocabularies_match_gguf_package(vocabularies):
    assert len(vocabularies) > 15
    for path in vocabularies[:2]:
        assert_matches_gguf_package(path)


@pytest.mark.slow
def test_all_llama_cpp_vocabularies_match_gguf_package(vocabularies):
    """The gguf package takes minutes for these."""
    assert len(vocabularies) > 15
    for path in vocabularies:
        assert_matches_gguf_package(path)
