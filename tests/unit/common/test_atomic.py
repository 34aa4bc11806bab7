import os

import pytest

from samebits._pinned.common.atomic import open_atomic_file


@pytest.fixture(params=["anonymous", "named"])
def target(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (path := tmp_path / "file").write_text("old")
    return path


def test_content_is_replaced_on_exit(target):
    with open_atomic_file(target) as stream:
        stream.write(b"new")
        stream.flush()
        assert target.read_text() == "old"
    assert {path.name: path.read_text() for path in target.parent.iterdir()} == {"file": "new"}


def test_error_keeps_old_content_and_names_file(target):
    with pytest.raises(OSError, match=str(target)), open_atomic_file(target) as stream:
        stream.write(b"half")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_text() for path in target.parent.iterdir()} == {"file": "old"}
