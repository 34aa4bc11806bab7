"""Prune a Muse model with Kvist's widths and vocabulary, and print the peak memory. Arguments: DIRECTORY
LAYERS.
"""

import json
import math
import resource
import shutil
import sys
from pathlib import Path

import tests.support.pinned_torch  # noqa: F401 - isort: skip

from samebits._reproduce.training.model_directory import parse_text_config
from samebits._reproduce.training.network import build_meta_model
from tests.support.in_process import run_step
from tests.support.training import write_documents, write_tokenizer


def write_sparse_parent(directory, layers):
    """Write a model of zeros as a sparse file, which uses no disk space and the usual amount of memory."""
    config = {"model_type": "muse_glimmer", "text_config": {"num_hidden_layers": layers}}
    (write_tokenizer(directory) / "config.json").write_text(json.dumps(config))
    shapes = {
        f"model.language_model.{name}": parameter.shape
        for name, parameter in build_meta_model(parse_text_config(config)).named_parameters()
    }
    entries, end = {}, 0
    for name, shape in {**shapes, "lm_head.weight": (202_048, 6656)}.items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    with (directory / "model.safetensors").open("wb") as stream:
        stream.write(len(header := json.dumps(entries).encode()).to_bytes(8, "little") + header)
        stream.truncate(stream.tell() + end)
    return directory


if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    parent, documents = (
        write_sparse_parent(work_directory / "parent", int(sys.argv[2])),
        write_documents(work_directory / "documents.txt"),
    )
    corpus = run_step(
        work_directory,
        "corpus",
        documents=documents,
        tokenizer=parent,
        seed=1,
        sequence_length=16,
        contamination_ngram_size=8,
        held_out_sequences=1,
    )
    activations = run_step(work_directory, "capture", model=parent, corpus=corpus, num_sequences=1)
    run_step(work_directory, "targets", model=parent, corpus=corpus, num_sequences=1)
    pruned = run_step(
        work_directory,
        "prune",
        model=parent,
        activations=activations,
        hidden_size=5760,
        intermediate_size=10240,
        num_attention_heads=24,
    )
    assert pruned.facts["parameters"]["embedding"] == [1_344_831_488, 1_163_796_480]
    shutil.rmtree(work_directory)
    print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
