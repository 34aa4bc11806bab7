"""`nox -s pin`: adds or updates a pin or a lock, and computes its digests."""

import re
import sys
from pathlib import Path
from typing import Any

import click
import tomlkit

from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.tree_hash import compute_tree_hash
from samebits._pinned.maintenance.locks import list_lock_sources, update_lock
from samebits._pinned.maintenance.nix_wheels import update_wheel_tables
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.llama_source import download_upstream
from samebits._pinned.toolchain.pins import PINS_FILE


@click.group()
def pin() -> None:
    """Rewrite pinned/pins.toml or pinned/locks."""


@pin.command("llama-cpp")
@click.argument("revision")
@click.option("--name", help="The pin to add or update. Defaults to the tag or the short commit hash.")
@click.option("--default", "as_default", is_flag=True, help="Use it for recipes and manifests without a pin.")
@click.option("--pins", type=click.Path(path_type=Path, exists=True), default=PINS_FILE, help="The file to rewrite.")
def pin_llama_cpp(revision: str, name: str | None, as_default: bool, pins: Path) -> None:
    """Pin a tag or a full commit of the upstream repository."""
    if not re.fullmatch(r"\w[\w.-]*", revision):
        raise click.BadParameter(f"{revision!r} is not a valid tag or commit")
    with Cache.from_environment().create_scratch_directory() as scratch:
        commit = download_upstream(revision, scratch / "tree")
        tree = compute_tree_hash(scratch / "tree")
    name = name or (commit[:10] if revision == commit else revision)
    document: Any = tomlkit.parse(pins.read_text(encoding="utf-8"))
    document["llama_cpp"][name] = {"commit": commit, "tree": tree}
    if as_default:
        document["default_llama_cpp"] = name
    write_atomically(pins, tomlkit.dumps(document).encode())
    click.echo(f"{name} is now commit {commit}, tree {tree}")


@pin.command()
@click.argument("names", nargs=-1, type=click.Choice(list(list_lock_sources())))
@click.option("--upgrade", is_flag=True, help="Upgrade to the newest allowed versions.")
def locks(names: tuple[str, ...], upgrade: bool) -> None:
    """Rewrite Python locks, all by default, from their .in files and pyproject.toml."""
    for name in names or list_lock_sources():
        update_lock(name, upgrade=upgrade)
        click.echo(f"locked {name}")
    update_wheel_tables()


if __name__ == "__main__":
    try:
        pin(prog_name="nox -s pin --")
    except SamebitsError as error:
        click.echo(f"pin: {error}", err=True)
        sys.exit(error.exit_code)
