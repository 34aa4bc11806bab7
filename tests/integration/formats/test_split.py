import shutil
import subprocess

import gguf
import numpy as np
import pytest

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.formats.split import group_model_shards, open_model, open_model_in_directory
from samebits._verify.storage.local import LocalDirectory
from tests.support.cli import start_samebits, wait_for_result
from tests.support.models import write_gguf, write_llama
from tests.support.prerequisites import require_peer_program


def run_gguf_split(*arguments):
    subprocess.run([require_peer_program("llama-gguf-split"), *arguments], check=True, capture_output=True)


@pytest.fixture
def unsplit_path(tmp_path):
    return write_llama(tmp_path / "whole.gguf", hidden=32, ffn=32)


@pytest.fixture
def shards(unsplit_path, tmp_path):
    (tmp_path / "split").mkdir()
    run_gguf_split("--split-max-tensors", "8", unsplit_path, tmp_path / "split" / "model")
    return sorted((tmp_path / "split").iterdir())


def assert_same_model(model, unsplit_path):
    reader = gguf.GGUFReader(unsplit_path)
    with model:
        assert [field.key for field in model.fields] == [key for key in reader.fields if key[:5] != "GGUF."]
        assert [
            (name, stored.shard.source.read(stored.start, stored.tensor.size)) for name, stored in model.tensors.items()
        ] == [(tensor.name, tensor.data.tobytes()) for tensor in reader.tensors]


def test_any_shard_or_directory_opens_the_whole_model(unsplit_path, shards):
    assert len(shards) == 3
    for location in (unsplit_path, *shards, shards[0].parent):
        assert_same_model(open_model(location), unsplit_path)
    assert_same_model(open_model_in_directory(LocalDirectory(shards[0].parent), shards[2].name), unsplit_path)


def test_shard_order_follows_keys_not_names(unsplit_path, shards):
    first, last = shards[0].read_bytes(), shards[2].read_bytes()
    shards[0].write_bytes(last)
    shards[2].write_bytes(first)
    assert_same_model(open_model(shards[0]), unsplit_path)


def test_ignores_split_keys_left_by_a_merge(unsplit_path, shards, tmp_path):
    run_gguf_split("--merge", shards[0], merged := tmp_path / "merged.gguf")
    assert "split.count" in gguf.GGUFReader(merged).fields
    assert_same_model(open_model(merged), unsplit_path)

    keys = {"split.no": 0, "split.count": 3, "split.tensors.count": 1}
    with open_model(write_gguf(tmp_path / "kept.gguf", {"a": np.ones(4, np.float32)}, keys)) as model:
        assert list(model.tensors) == ["a"]


def test_missing_shard_is_unavailable(shards):
    shards[1].unlink()
    with pytest.raises(Unavailable, match=r"model-00002-of-00003\.gguf"):
        open_model(shards[0])


def test_rejects_renamed_shard(shards):
    with pytest.raises(SamebitsError, match="-00001-of-00003"):
        open_model(shards[0].rename(shards[0].with_name("model.gguf")))


def test_rejects_duplicate_shard(shards):
    shutil.copy(shards[2], shards[1])
    with pytest.raises(SamebitsError, match=r"split\.no = 1"):
        open_model(shards[0])


def test_rejects_shard_of_another_model(shards):
    keys = {"split.no": 2, "split.count": 3}
    write_gguf(shards[2], {"a": np.ones(4, np.float32)}, keys)
    with pytest.raises(SamebitsError, match=r"split\.tensors\.count .*21.*17"):
        open_model(shards[0])
    write_gguf(shards[2], dict.fromkeys(["token_embd.weight", *"abcd"], np.ones(4, np.float32)), keys)
    with pytest.raises(SamebitsError, match=r"token_embd\.weight .*00001-of"):
        open_model(shards[0])


def test_rejects_directory_with_several_models(unsplit_path, shards):
    with pytest.raises(SamebitsError, match=r"split/model-00001-of-00003\.gguf, whole\.gguf"):
        open_model(unsplit_path.parent)


def test_shards_listed_out_of_order_are_grouped():
    names = ["a-00002-of-00002.gguf", "README.md", "b.gguf", "a-00001-of-00002.gguf"]
    assert group_model_shards(names) == [["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"], ["b.gguf"]]


def test_opens_more_shards_than_the_soft_file_limit(tmp_path):
    write_llama(tmp_path / "model.gguf", hidden=32, ffn=32, split_max_tensors=1)
    first = min(tmp_path.iterdir())
    low_limit_prefix = ["sh", "-c", 'ulimit -Sn 24; exec "$@"', "sh"]
    assert wait_for_result(start_samebits("diff", first, first, command_prefix=low_limit_prefix)).exit_code == 0
