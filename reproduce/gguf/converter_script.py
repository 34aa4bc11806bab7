"""Run llama.cpp's converter with patches that some models need.

Usage: converter_script.py LLAMA_CPP_TREE PRE_TOKENIZER ARGUMENTS...
PRE_TOKENIZER may be empty.
"""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

_CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_LIST_DIRECTORY, _SCAN_DIRECTORY = os.listdir, os.scandir


class _SortedScan:
    """`os.scandir` in descending order of name."""

    def __init__(self, path: Any = None) -> None:
        with _SCAN_DIRECTORY(path) as entries:
            self._entries = iter(sorted(entries, key=lambda entry: entry.name, reverse=True))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _sort_directory_listings() -> None:
    """Make every listing in this process, including glob and walk, independent of the file system.

    The order is descending because the sandbox's tmpfs lists that way, and published releases depend on it.
    """
    vars(os).update(scandir=_SortedScan, listdir=lambda path=None: sorted(_LIST_DIRECTORY(path), reverse=True))


def _restore_tied_embedding(model_class: Any) -> None:
    """Write a tied matrix that is stored only as `lm_head` as the embedding, which llama.cpp requires."""
    prepare_metadata = model_class.prepare_metadata

    def rename_output(model: Any, vocab_only: bool) -> None:
        writer = model.gguf_writer
        # llama.cpp loads a CodeShell model without the embedding, so its bytes stay as they are.
        is_tied = model.hparams.get("tie_word_embeddings") and writer.arch != "codeshell"
        if is_tied and not any(_EMBEDDING in shard for shard in writer.tensors):
            writer.tensors = [
                {_EMBEDDING if name == _OUTPUT else name: tensor for name, tensor in shard.items()}
                for shard in writer.tensors
            ]
        prepare_metadata(model, vocab_only)

    model_class.prepare_metadata = rename_output


def _patch_gpt2(model_class: Any) -> None:
    get_tensors, set_gguf_parameters = model_class.get_tensors, model_class.set_gguf_parameters

    def iter_tensors_without_masks(model: Any) -> Iterator[tuple[str, Any]]:
        # Older checkpoints store causal masks beside the weights, and the converter fails to skip them.
        return (entry for entry in get_tensors(model) if not entry[0].endswith(_CAUSAL_MASKS))

    def set_parameters_with_context_length(model: Any) -> None:
        # transformers no longer writes n_ctx, which the converter reads.
        model.hparams.setdefault("n_ctx", model.hparams.get("n_positions"))
        set_gguf_parameters(model)

    model_class.get_tensors = iter_tensors_without_masks
    model_class.set_gguf_parameters = set_parameters_with_context_length


def main() -> None:
    # Garbage collection of torch's objects, including at exit, would take 25% of a small model's conversion.
    gc.set_threshold(50_000)
    sys.path[0], pre_tokenizer = sys.argv.pop(1), sys.argv.pop(1)
    _sort_directory_listings()
    converter = importlib.import_module("convert_hf_to_gguf")
    if pre_tokenizer:
        importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
    # Older converters are a single file and need neither patch.
    if Path(sys.path[0], "conversion").is_dir():
        _patch_gpt2(converter.get_model_class("GPT2LMHeadModel"))
        _restore_tied_embedding(importlib.import_module("conversion.base").TextModel)
    converter.main()
    gc.freeze()


if __name__ == "__main__":
    main()
