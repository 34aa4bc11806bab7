import gzip
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from samebits._pinned.toolchain.provider import ToolRequirements
from tests.support.cli import run_samebits
from tests.support.recipes import replace_in_file

LINES = [f"Document number {number:03} is här." for number in range(100)]
SIZES = {"held_out_characters": 135, "calibration_characters": 270}


@pytest.fixture
def run_text(recipe_of):
    def run_step(files, **parameters):
        step = {"kind": "text", "corpus": "corpus", "seed": 7, "publish": "text", **SIZES, **parameters}
        outcome = run_samebits("reproduce", recipe_of({"corpus": files}, text=step))
        if outcome.exit_code == 2:
            return outcome.stderr
        return [
            Path(f"out/test/text/{name}.txt").read_text().strip().split("\n\n") for name in ("held-out", "calibration")
        ]

    return run_step


def compute_expected_texts(seed=7):
    ordered = sorted(LINES, key=lambda line: hashlib.sha256(f"{seed} {line}".encode()).digest())
    return [ordered[:5], ordered[5:15]]


@pytest.mark.parametrize(
    "files",
    [
        {"c.txt": "\n".join(LINES).encode()},
        {"c.txt": ("\ufeff" + "\r\n\r\n".join(LINES)).encode()},
        {"a.txt": "\n".join(LINES[::-1]).encode(), "b.txt.gz": gzip.compress("\n".join(LINES).encode())},
    ],
    ids=["clean", "saved on Windows", "backwards, and all twice"],
)
def test_sample_depends_only_on_seed_and_documents(run_text, files):
    assert run_text(files) == compute_expected_texts()


def test_seed_changes_sample(run_text):
    assert (
        run_text({"c.txt": "\n".join(LINES).encode()}, seed=8) == compute_expected_texts(8) != compute_expected_texts(7)
    )


def test_reads_json_lines(run_text):
    content = "\n".join(json.dumps({"body": line}) for line in LINES).encode()
    assert run_text({"c.jsonl": content}, format="jsonl", column="body") == compute_expected_texts()
    assert "c.jsonl: line 1 is not a JSON object with a string 'text'" in run_text({"c.jsonl": content}, format="jsonl")


def test_reads_parquet(run_text, toolchain, tmp_path):
    environment = toolchain.provide(ToolRequirements(environments=("text",))).environments["text"]
    table = {"text": ["", *LINES]}
    write = f"import pyarrow.parquet; pyarrow.parquet.write_table(pyarrow.table({table}), 'c.parquet')"
    subprocess.run([sys.executable, "-c", write], env=os.environ | {"PYTHONPATH": str(environment)}, check=True)
    assert run_text({"c.parquet": tmp_path / "c.parquet"}, format="parquet") == compute_expected_texts()
    assert "no column 'body'; the columns are text" in run_text(
        {"c.parquet": tmp_path / "c.parquet"}, format="parquet", column="body"
    )
    assert "c.parquet: " in run_text({"c.parquet": b"no parquet"}, format="parquet")


def test_extracts_wiki_prose(run_text):
    markup = (
        "{{Infobox}}\n== Title ==\n[[File:x.png|thumb|caption]]"
        + "'''Bold''' [[a|link]]&lt;ref&gt;cite&lt;/ref&gt; N. " * 60
    )
    pages = "".join(f"<page><text>{markup.replace('N', str(number))}</text></page>" for number in (1, 2))
    texts = run_text({"dump.xml": f"<mediawiki>{pages}</mediawiki>".encode()}, format="mediawiki")
    assert sorted(texts) == [[(f"Bold link {number}. " * 60).strip()] for number in (1, 2)]


@pytest.mark.parametrize(("content", "cause"), [(b"too short", " 9 characters"), (b"caf\xe9", "c.txt: not UTF-8")])
def test_rejects_unusable_corpus(run_text, content, cause):
    assert cause in run_text({"c.txt": content})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("chunks = 4", "chunks = 400", "chunks = 400"),
        ("positions = 512", "positions = 5000", "too few to score 5,000 positions"),
        ('"text/held-out.txt"', '"text/heldout.txt"', "text has calibration.txt, held-out.txt"),
    ],
)
def test_rejects_short_or_missing_text(released, old, new, cause):
    replace_in_file(released.recipe, old, new)
    outcome = run_samebits("reproduce", released.recipe, "--out", released.output_directory)
    assert (outcome.exit_code, cause in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    "step",
    [{"kind": "text", "seed": 1, "held_out_characters": 50, "calibration_characters": 50}, {"kind": "join"}],
    ids=["text", "join"],
)
def test_table_requires_explicit_format(recipe_of, step):
    table = {"corpus": {"c.jsonl": b"".join(b'{"text": "a%d", "mail": "b"}\n' % index for index in range(40))}}
    step = step | {"corpus": "corpus", "publish": "texts"}
    for command in ("release", "reproduce"):
        outcome = run_samebits(command, recipe_of(table, text=step))
        assert (outcome.exit_code, 'format = "jsonl"' in outcome.stderr) == (2, True)
    assert run_samebits("release", recipe_of(table, text=step | {"format": "plain"})).exit_code == 0
    # A published release without `format` still reproduces.
    assert run_samebits("reproduce", recipe_of(table, text=step)).exit_code == 0
