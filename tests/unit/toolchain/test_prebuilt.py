"""The toolchain JSON that Nix writes."""

import json

from samebits._pinned.toolchain.prebuilt import load_prebuilt


def test_preloads_first_existing_driver_library(tmp_path, monkeypatch):
    library_paths = [tmp_path / name for name in ("absent.so", "first.so", "second.so")]
    toolchain = {"llama_cpp": "b1", "tree": "t", "builds": {}, "driver_libraries": list(map(str, library_paths))}
    (tmp_path / "toolchain.json").write_text(json.dumps(toolchain))
    monkeypatch.setenv("SAMEBITS_TOOLCHAIN", str(tmp_path / "toolchain.json"))
    assert load_prebuilt().variables == {}
    for path in library_paths[1:]:
        path.touch()
    assert load_prebuilt().variables == {"LD_PRELOAD": str(library_paths[1])}


def test_reads_every_stored_key(tmp_path, monkeypatch):
    build = {"system": "x86_64-linux", "backend": "cpu", "compiler": "gcc", "flags": ["-w"], "folder": "/build"}
    toolchain = {
        "llama_cpp": "b1",
        "tree": "t",
        "source": "/source",
        "backend": "vulkan",
        "builds": {"cpu": build},
        "environments": {"text": "/text"},
        "variables": {"NAME": "value"},
        "driver_libraries": ["/absent.so"],
    }
    (tmp_path / "toolchain.json").write_text(json.dumps(toolchain))
    monkeypatch.setenv("SAMEBITS_TOOLCHAIN", str(tmp_path / "toolchain.json"))
    assert load_prebuilt().model_dump(mode="json", by_alias=True) == toolchain
