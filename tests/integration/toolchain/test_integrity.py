"""Damaged cache entries, in a private cache with a two-file project in place of llama.cpp."""

import os
import shutil

import pytest

from samebits._pinned.common.tree_hash import compute_tree_hash
from samebits._pinned.runtime import process
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain import llama_build as build_module
from samebits._pinned.toolchain import llama_source
from samebits._pinned.toolchain.environments import provide_environment
from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.pins import LlamaPin, get_host_system
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._verify.quantization import extra_builds
from tests.support.prerequisites import require_program

CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.19)
project(small C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(message STATIC ${LLAMA_SOURCE}/message.c)
foreach(name first second)
    add_executable(${name} logits.c)
    target_link_libraries(${name} message)
endforeach()
"""
MAIN = "#include <stdio.h>\nextern char message[];\nint main(void) { return puts(message) < 0; }\n"


def corrupt_message(path):
    """Change the program's output, but not the file's size or modification time."""
    status, content = path.stat(), path.read_bytes()
    assert b"correct" in content
    path.write_bytes(content.replace(b"correct", b"corrupt"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def run_program(build, name="first"):
    return process.run_command([build.provide_programs([name])[name]]).strip()


@pytest.fixture
def build(tmp_path, monkeypatch, toolchain):
    require_program("c++")
    for name, text in {
        "wrapper/CMakeLists.txt": CMAKE_LISTS,
        "wrapper/logits.c": MAIN,
        "upstream/message.c": 'char message[] = "correct";\n',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    tools, cache = provide_environment(toolchain.cache, "compiler"), Cache(tmp_path / "cache")

    def fetch_source(*_):
        return cache.get_or_create_directory(
            "llama.cpp/source", lambda path: shutil.copytree(tmp_path / "upstream", path)
        )

    monkeypatch.setattr(build_module, "WRAPPER_DIRECTORY", tmp_path / "wrapper")
    monkeypatch.setattr(llama_source, "fetch_source_tree", fetch_source)
    monkeypatch.setattr(build_module, "provide_environment", lambda *_: tools)
    return LlamaBuild(
        cache, "small", LlamaPin(tree=compute_tree_hash(tmp_path / "upstream")), get_host_system(), host_compiler=True
    )


def test_rebuilds_only_damaged_program(build):
    path = build.provide_programs(["first"])["first"]
    inode = path.stat().st_ino
    assert (run_program(build), path.stat().st_ino) == ("correct", inode)

    for damage in (corrupt_message, lambda path: os.truncate(path, 1000), lambda path: path.chmod(0o644)):
        damage(path)
        damage(build.directory / "build/bin/first")
        assert run_program(build) == "correct"


def test_relinks_program_without_recorded_digest(build):
    corrupt_message(build.provide_programs(["first"])["first"])
    corrupt_message(build.directory / "build/bin/first")
    for digest in (build.directory / "bin").glob(".*"):
        digest.unlink()
    assert run_program(build) == "correct"


def test_damaged_library_is_not_linked(build):
    build.provide_programs(["first"])
    corrupt_message(build.directory / "build/libmessage.a")
    assert run_program(build, "second") == "correct"


def test_relink_with_other_digest_triggers_clean_build(build):
    corrupt_message(build.provide_programs(["first"])["first"])
    corrupt_message(build.directory / "build/libmessage.a")
    (build.directory / "build/object-digests.json").unlink(missing_ok=True)
    assert run_program(build) == "correct"


def test_refetches_modified_source_tree(build):
    build.provide_programs(["first"])
    (build.cache.root / "llama.cpp/source/message.c").write_text('char message[] = "changed";\n')
    assert run_program(build, "second") == "correct"


def test_rebuilds_truncated_gcc_library(toolchain, tmp_path, monkeypatch):
    require_program("gcc")
    pinned_library = toolchain.provide(ToolRequirements(("quantiser-off",))).programs["quantiser-off"]
    private_toolchain = Toolchain(Cache(tmp_path / "quantisers"))
    monkeypatch.setattr(extra_builds, "_GCC_TARGETS", {get_host_system(): [""]})
    monkeypatch.setattr(extra_builds, "_find_arm_emulation_compilers", lambda *_: [])
    # Copy a library in place of compiling one, and do not load it: a truncated one would end in SIGBUS.
    monkeypatch.setattr(
        extra_builds,
        "_compile_library",
        lambda *args: (args[-1].mkdir(), shutil.copy(pinned_library, args[-1] / "quantiser")),
    )
    monkeypatch.setattr(extra_builds, "Quantizer", lambda _, path: path)
    (path,) = extra_builds.build_extra_quantizers(private_toolchain, pinned_library)
    os.truncate(path, 1000)
    assert extra_builds.build_extra_quantizers(private_toolchain, pinned_library) == [path]
    assert path.read_bytes() == pinned_library.read_bytes()
