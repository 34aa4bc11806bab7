"""Downloads a pin's source tree and verifies its tree hash."""

import base64
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.errors import DigestMismatchError, SamebitsError
from samebits._pinned.common.tree_hash import compute_tree_hash
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.integrity import provide_intact_directory
from samebits._pinned.toolchain.pins import LlamaPin, load_pins


def provide_source(cache: Cache, name: str, pin: LlamaPin) -> Path:
    """Return the source tree of `pin`, fetched again if it no longer has the pinned hash."""
    return provide_intact_directory(
        cache, lambda: fetch_source_tree(cache, name, pin), lambda tree: compute_tree_hash(tree) == pin.tree
    )


def fetch_source_tree(cache: Cache, name: str, pin: LlamaPin) -> Path:
    """Return the cached source tree of `pin`, after downloading and verifying it if it is absent."""

    def download_tree(tree: Path) -> None:
        with progress.track_task(f"fetch llama.cpp {name}"):
            if pin.pypi:
                _extract_archive(pin.pypi.fetch(cache), pin.pypi.folder or "", tree)
            else:
                cache.require_network(f"llama.cpp {name}")
                download_upstream(str(pin.commit), tree)
            if (actual := compute_tree_hash(tree)) != pin.tree:
                raise DigestMismatchError(f"the source tree of llama.cpp {name}", pin.tree, actual)

    return cache.get_or_create_directory(f"llama.cpp/source-{base64.b64decode(pin.tree[7:]).hex()[:32]}", download_tree)


def download_upstream(revision: str, tree: Path) -> str:
    """Download a tag or commit of the upstream repository into `tree`, and return the commit hash."""
    from samebits._pinned.fetch import web

    # Any mirror is safe, since the tree hash is verified.
    repository = os.environ.get("SAMEBITS_LLAMA_CPP_MIRROR") or f"https://github.com/{load_pins().upstream}"
    archive = web.download_url(f"{repository}/archive/{revision}.tar.gz", tree.with_name("source.tar.gz"))
    # `git archive` records the commit in the pax header.
    if not (commit := _extract_archive(archive, None, tree).get("comment")):
        raise SamebitsError(f"the archive of {revision} has no commit hash in its pax header")
    return commit


def _extract_archive(path: Path, subdirectory: str | None, tree: Path) -> Mapping[str, str]:
    """Extract `subdirectory` of the archive as `tree`, and return the archive's pax headers.

    None selects the only top-level directory, whose name varies: GitHub drops the `v` of a tag like v1.2.3.
    """
    unpacked = tree.with_name("unpacked")
    try:
        with tarfile.open(path) as archive:
            archive.extractall(unpacked, filter="data")
        roots = list(unpacked.iterdir()) if subdirectory is None else [unpacked / subdirectory]
        if len(roots) != 1 or not roots[0].is_dir(follow_symlinks=False):
            raise tarfile.ReadError(f"expected {subdirectory or 'exactly one'} as its top-level directory")
        roots[0].rename(tree)
    except (tarfile.TarError, EOFError, FileNotFoundError) as error:
        raise SamebitsError(f"the download is not a llama.cpp source archive: {error}") from None
    return archive.pax_headers
