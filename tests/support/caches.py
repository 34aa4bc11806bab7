"""Creates and prunes a cache with entries of each category."""

import json
import os
import time

from tests.support.cli import run_samebits

A, B, C, D = (letter * 64 for letter in "abcd")
BUILD, ENVIRONMENT = f"llama.cpp/x86_64-linux-cpu-{A[:16]}", f"environments/text-{A[:16]}-cpython-311"


def write_file(root, name, content="x" * 1000):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(content)


def set_age(*paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2, follow_symlinks=False)


def list_files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} - {"locks/scratch"}


def create_stale_cache(tmp_path, monkeypatch):
    """Create and select a cache last used 40 days ago. Step result A shares file C with training result B."""
    root = tmp_path / "cache"
    monkeypatch.setenv("SAMEBITS_CACHE", str(root))
    for name in (f"{BUILD}/bin/tool", f"{ENVIRONMENT}/x.py", f"inputs/{A}", f"unfinished/{A}/unfinished/x"):
        write_file(root, name)
    for name in (A, B, C):
        write_file(root, f"store/files/{name}")
    for key, outputs in {A: {"one": A, "two": C}, B: {"ledger.jsonl": B, "weights": C}}.items():
        write_file(root, f"store/steps/{key}.json", json.dumps({"result": {"outputs": outputs}}))
    write_file(root, f"scratch/{A[:16]}/left")
    set_age(*root.rglob("*"), days=40)
    return root


def run_prune(root, *options):
    files_before = list_files(root)
    outcome = run_samebits("cache", "prune", *options)
    assert outcome.exit_code == 0, outcome.stderr
    return files_before - list_files(root)
