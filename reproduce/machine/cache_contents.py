"""Lists and prunes the cache. Only names that samebits generates are ever removed."""

import os
import re
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from samebits._pinned.runtime.cache import SCRATCH_NAME_PATTERN, Cache
from samebits._reproduce.engine.store import Store
from samebits._verify.records.manifest import LEDGER_NAME

CacheCategory = Literal["toolchain", "results", "downloads", "training", "scratch"]
CATEGORY_DESCRIPTIONS: dict[CacheCategory, str] = {
    "toolchain": "llama.cpp's sources and builds, and the pinned Python environments",
    "results": "step outputs, except training",
    "downloads": "downloaded inputs, and models that `init` copied",
    "training": "training outputs, and checkpoints of unfinished steps",
    "scratch": "temporary files of running or killed processes",
}
_SHA256_PATTERN = "[0-9a-f]{64}"
_DIRECTORY_PATTERNS: list[tuple[CacheCategory, str, str]] = [
    ("toolchain", "llama.cpp", r"[\w-]+-[0-9a-f]{16,32}|zig-cache"),
    ("toolchain", "environments", r"\w+-[0-9a-f]{16}-[\w.-]+"),
    ("downloads", "inputs", _SHA256_PATTERN),
    ("training", "unfinished", rf"{_SHA256_PATTERN}(-landlock|-unconfined)?"),
    ("scratch", "scratch", SCRATCH_NAME_PATTERN),
]
_TRASH_NAME = ".samebits-pruned"
_SECONDS_PER_DAY = 86_400


class CacheEntry(NamedTuple):
    category: CacheCategory
    path: Path
    last_used: float
    size: int


def list_cache_entries(cache: Cache) -> list[CacheEntry]:
    """Return all entries in a safe order for removal: each step result precedes its files."""
    entries = list(_list_store_entries(Store(cache)))
    for category, directory, pattern in _DIRECTORY_PATTERNS:
        entries += _list_matching_entries(category, cache.root / directory, pattern)
        entries += _list_matching_entries("scratch", cache.root / directory, re.escape(_TRASH_NAME))
    return entries


def list_prunable_entries(cache: Cache, days: float, extra_categories: Collection[str]) -> list[CacheEntry]:
    """Return the entries unused for `days`. Downloads and training are included only if in `extra_categories`."""
    categories, cutoff = {"toolchain", "results", *extra_categories}, time.time() - days * _SECONDS_PER_DAY
    return [
        entry
        for entry in list_cache_entries(cache)
        if (entry.category == "scratch" or (entry.category in categories and (entry.last_used <= cutoff or not days)))
        # A symlinked directory may be shared with another cache, whose locks are not visible here.
        and entry.path.parent.resolve() == entry.path.parent
    ]


def prune_cache(cache: Cache, days: float, extra_categories: Collection[str]) -> list[CacheEntry]:
    """Remove the prunable entries and return them. Needs no free space, and renames a directory before deleting it."""
    if not cache.root.exists():
        return []
    with cache.lock_for_pruning():
        entries = list_prunable_entries(cache, days, extra_categories)
        cache.remove_stale_scratch()
        for entry in sorted(entries, key=lambda entry: entry.path.name != _TRASH_NAME):
            if entry.path.is_symlink() or entry.path.is_file():
                entry.path.unlink()
            elif entry.path.parent.name != "scratch":
                shutil.rmtree(entry.path.rename(entry.path.with_name(_TRASH_NAME)))
    return [entry for entry in entries if not entry.path.exists()]


def _list_store_entries(store: Store) -> Iterator[CacheEntry]:
    """Yield the store's results and files. A shared file is retained as long as any result that lists it."""
    file_entries = _list_matching_entries("results", store.root / "files", _SHA256_PATTERN)
    files = {entry.path.name: entry for entry in file_entries}
    for entry in _list_matching_entries("results", store.root / "steps", rf"{_SHA256_PATTERN}\.json"):
        outputs = store.read_entry_outputs(entry.path)
        if LEDGER_NAME in outputs:
            entry = entry._replace(category="training")
        for name in files.keys() & outputs.values():
            file = files[name]
            category = file.category if entry.category == "results" else entry.category
            files[name] = file._replace(category=category, last_used=max(file.last_used, entry.last_used))
        yield entry
    yield from files.values()


def _list_matching_entries(category: CacheCategory, directory: Path, pattern: str) -> Iterator[CacheEntry]:
    for path in sorted(directory.glob("*")):
        # A concurrent run may be renaming it.
        with suppress(FileNotFoundError):
            if re.fullmatch(pattern, path.name):
                stats = list(_stat_recursively(str(path)))
                # A long training step keeps writing checkpoints in subdirectories.
                last_used = max(status.st_mtime for status in stats) if category == "training" else stats[0].st_mtime
                yield CacheEntry(category, path, last_used, sum(status.st_size for status in stats))


def _stat_recursively(path: str) -> Iterator[os.stat_result]:
    """Yield the lstat of `path`, then of its descendants. pathlib is five times slower on an environment."""
    yield (status := os.lstat(path))
    if stat.S_ISDIR(status.st_mode):
        with os.scandir(path) as entries:
            for entry in entries:
                yield from _stat_recursively(entry.path)
