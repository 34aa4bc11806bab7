import json
import random
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import transformers

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.data.contamination import hash_ngrams
from samebits._reproduce.data.splits import Splits
from tests.support.models import compute_sha256
from tests.support.training import write_documents

SMALL = {"seed": 1, "sequence_length": 100, "held_out_sequences": 2}


def read_split(result, split, sequence_length=100):
    return np.fromfile(result / f"{split}.u32", "<u4").reshape(-1, sequence_length)


def decode_tokens(llama, tokens):
    return transformers.AutoTokenizer.from_pretrained(llama).decode(tokens.flatten().tolist())


def generate_letters(seed, count):
    return "".join(random.Random(seed).choices("abcdefghijklmnop", k=count))


def write_lines(path, lines):
    path.write_text("".join(f"{json.dumps(line) if path.suffix == '.jsonl' else line}\n" for line in lines))
    return path


def test_splits_are_disjoint_and_joined_by_eos(step, llama, tmp_path):
    documents = [generate_letters(index, 49) for index in range(20)]
    result = step(
        "corpus", documents=write_lines(tmp_path / "a.txt", documents), tokenizer=llama, dev_sequences=1, **SMALL
    )
    split_documents = {
        split: decode_tokens(llama, read_split(result, split)).split("<|end|>")[:-1]
        for split in ("held-out", "dev", "train")
    }
    assert {split: len(documents_in_split) for split, documents_in_split in split_documents.items()} == {
        "held-out": 4,
        "dev": 2,
        "train": 14,
    }
    assert sorted(document for split in split_documents.values() for document in split) == sorted(documents)
    assert (result.facts["tokens"], result.facts["tokens_sha256"]) == (700, compute_sha256(result / "train.u32"))
    assert (result / "held-out.txt").read_text().split() == split_documents["held-out"]


def test_output_depends_only_on_seed_and_documents(step, llama, tmp_path):
    lines = write_documents(tmp_path / "a.txt").read_text().splitlines()
    first = step("corpus", documents=tmp_path / "a.txt", tokenizer=llama, **SMALL)
    (tmp_path / "windows.txt").write_bytes(("\ufeff" + "\r\n\r\n".join([*reversed(lines), lines[3]])).encode())
    as_records = write_lines(tmp_path / "b.jsonl", [{"text": line} for line in lines])
    for other in (tmp_path / "windows.txt", as_records):
        assert step("corpus", documents=other, tokenizer=llama, **SMALL).read_files() == first.read_files()
    reseeded = step("corpus", documents=as_records, tokenizer=llama, **SMALL | {"seed": 2})
    assert reseeded.facts["tokens_sha256"] != first.facts["tokens_sha256"]


def test_renders_chats_with_template_or_role_prefixes(step, llama, tmp_path, toolchain, monkeypatch):
    monkeypatch.setattr(
        sys, "path", [*sys.path, str(toolchain.provide(ToolRequirements(environments=("text",))).environments["text"])]
    )
    import pyarrow.parquet

    chats = [
        [
            {"role": "user", "content": generate_letters(index, 22)},
            {"role": "assistant", "content": generate_letters(-index, 24)},
        ]
        for index in range(1, 9)
    ]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    result = step("corpus", documents=path, tokenizer=llama, **SMALL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    expected = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    assert all(half.tolist() in expected for half in read_split(result, "train").reshape(-1, 50))

    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "chats.parquet")
    assert (
        step("corpus", documents=tmp_path / "chats.parquet", tokenizer=llama, **SMALL).read_files()
        == result.read_files()
    )
    plain = (step("corpus", documents=path, tokenizer=llama, render="plain", **SMALL) / "held-out.txt").read_text()
    assert any(plain.startswith(f"user: {chat[0]['content']}\nassistant: {chat[1]['content']}\n") for chat in chats)


def test_special_token_string_stays_plain_text(step, llama, tmp_path):
    path = write_lines(tmp_path / "a.txt", [f"{generate_letters(index, 30)}<|user|>" for index in range(20)])
    assert 258 not in read_split(step("corpus", documents=path, tokenizer=llama, **SMALL), "train")


@pytest.mark.parametrize(("shared", "copies", "rejected"), [(64, 1, 1), (63, 1, 0), (64, 2, 2), (64, 30, 0)])
def test_drops_contaminated_document_unless_boilerplate(step, llama, tmp_path, shared, copies, rejected):
    excluded_text = generate_letters("secret", 200).upper()
    leaking = [
        generate_letters(index, 100) + excluded_text[50 : 50 + shared] + generate_letters(-index, 9)
        for index in range(1, 1 + copies)
    ]
    path = write_lines(tmp_path / "a.txt", [*leaking, *(generate_letters(index, 150) for index in range(100, 200))])
    result = step(
        "corpus", documents=path, tokenizer=llama, exclude=write_lines(tmp_path / "b.txt", [excluded_text]), **SMALL
    )
    assert (result.facts["documents"]["rejected"], result.facts["exempted_windows"]) == (rejected, int(copies == 30))


def test_drops_near_duplicate_of_held_out_document(step, llama, tmp_path):
    near_duplicates = [generate_letters(index, 90) + ending for index in range(30) for ending in "XY"]
    result = step("corpus", documents=write_lines(tmp_path / "a.txt", near_duplicates), tokenizer=llama, **SMALL)
    assert result.facts["documents"]["rejected"] == result.facts["documents"]["held-out"] == 3


def test_rejects_contaminated_external_corpus(step, corpus, llama, tmp_path):
    directory = shutil.copytree(corpus.directory, tmp_path / "elsewhere")
    train = read_split(directory, "train", 72)
    train[5, 3:67] = read_split(directory, "held-out", 72)[1, 2:66]
    train.tofile(directory / "train.u32")
    assert len(Splits(directory).read_train_sequences(5)) == 5
    with pytest.raises(SamebitsError, match=r"sequence 5 .* 64 tokens"):
        step("train", model=llama, corpus=directory, seed=1, max_steps=3, batch_size=2, learning_rate=1)


@pytest.mark.parametrize(
    ("lines", "keys", "message"),
    [
        (["short"], {}, " 0 sequences .* held-out .* 2"),
        (
            [{"text": generate_letters(index, 99)} for index in range(5)],
            {"train_sequences": 9},
            " 3 sequences .* train .* 9",
        ),
        ([{"text": "fine"}, {"txt": "slip"}], {}, "a.jsonl: line 2 .*'messages' or 'text'"),
        ([{"messages": ["no role"]}], {}, "a.jsonl: line 1 "),
    ],
)
def test_rejects_unusable_corpus(step, llama, tmp_path, lines, keys, message):
    path = write_lines(tmp_path / ("a.txt" if isinstance(lines[0], str) else "a.jsonl"), lines)
    with pytest.raises(SamebitsError, match=message):
        step("corpus", documents=path, tokenizer=llama, **SMALL, **keys)


@given(st.lists(st.integers(0, 2), max_size=120), st.integers(2, 9))
def test_ngram_hashes_are_equal_only_for_equal_ngrams(tokens, length):
    ngrams = [tuple(tokens[index : index + length]) for index in range(len(tokens) - length + 1)]
    hashes = hash_ngrams(np.array(tokens, np.uint32), length).tolist()
    assert len(set(zip(ngrams, hashes, strict=True))) == len(set(ngrams)) == len(set(hashes))


def test_excluded_json_lines_are_read_as_documents(step, llama, tmp_path):
    rows = [{"text": "\n".join(generate_letters(f"{index} {line}", 20) for line in range(6))} for index in range(30)]
    path, excluded = write_lines(tmp_path / "a.jsonl", rows), write_lines(tmp_path / "b.jsonl", rows[:20])
    documents = step("corpus", documents=path, tokenizer=llama, exclude=excluded, **SMALL).facts["documents"]
    assert documents["rejected"] >= 18 and documents["train"] <= 10


@pytest.mark.parametrize(
    ("name", "text", "keys", "message"),
    [
        ("a.csv", "id,text", {}, "a.csv: .*`format`"),
        ("a.txt", "words", {"column": "text"}, "a.txt: column = 'text'"),
        ("a.jsonl", '{"text": "fine"},', {}, "a.jsonl: line 1 .*Extra data"),
    ],
)
def test_rejects_file_in_wrong_format(step, llama, tmp_path, name, text, keys, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SamebitsError, match=message):
        step("corpus", documents=tmp_path / name, tokenizer=llama, **SMALL, **keys)
