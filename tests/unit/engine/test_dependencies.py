import io
import json

import pytest

from samebits._reproduce.engine.dependencies import SearchPath, _Recorder
from tests.support.plugins import write_files


@pytest.mark.parametrize("event", ["ctypes.dlopen", "os.posix_spawn"])
def test_file_read_by_native_code_is_dependency(tmp_path, event):
    path = str(write_files(tmp_path, {"acme/data.bin": "old"}) / "acme/data.bin")
    config = {"search_path": [str(tmp_path)], "source_packages": ["acme"], "programs": ["/tool"], "pinned_paths": []}
    arguments = (path,) if event == "ctypes.dlopen" else ("/tool", ["/tool", "--file", path], {})
    _Recorder(log := io.BytesIO(), config).handle_event(event, arguments)
    assert json.loads(log.getvalue())[0] == "acme/data.bin"


def test_fingerprint_covers_second_distribution_of_package(tmp_path):
    def compute_fingerprint(digest):
        records = {"acme-1": "acme/core.py,sha256=0,1", "acme_extra-1": f"acme/extra.py,sha256={digest},1"}
        write_files(tmp_path, {f"{name}.dist-info/RECORD": row for name, row in records.items()})
        return SearchPath([str(tmp_path)]).get_fingerprint("package acme")

    assert compute_fingerprint("old") != compute_fingerprint("new")
