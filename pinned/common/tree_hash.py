"""Nix's hash of a source tree, so that one pin works with and without Nix."""

import base64
import hashlib
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path


def compute_tree_hash(root: Path) -> str:
    """Return the sha256 of the tree's NAR serialization, as `nix hash path` prints it."""
    digest = hashlib.sha256()
    for token in chain([b"nix-archive-1"], _serialize_node(root)):
        digest.update(len(token).to_bytes(8, "little") + token + bytes(-len(token) % 8))
    return "sha256-" + base64.b64encode(digest.digest()).decode()


def _serialize_node(path: Path) -> Iterator[bytes]:
    yield from (b"(", b"type")
    if path.is_symlink():
        yield from (b"symlink", b"target", os.readlink(os.fsencode(path)))  # noqa: PTH115 - a Path would normalize it
    elif path.is_dir():
        yield b"directory"
        for child in sorted(path.iterdir(), key=os.fsencode):
            yield from (b"entry", b"(", b"name", os.fsencode(child.name), b"node")
            yield from _serialize_node(child)
            yield b")"
    else:
        yield b"regular"
        if path.stat().st_mode & 0o100:
            yield from (b"executable", b"")
        yield from (b"contents", path.read_bytes())
    yield b")"
