"""The commands that manage this machine: doctor, cache, node and completion."""

import ipaddress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from samebits._cli.command import Command, ReportCommand, is_report_requested, print_result
from samebits._cli.options import backend_option, jobs_option, llama_cpp_option, parse_ray_address
from samebits._pinned.common.errors import SamebitsError

if TYPE_CHECKING:
    from samebits._verify.core.checks import Report

_COMPLETION_CLASSES = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command(cls=ReportCommand)
@llama_cpp_option
@backend_option
def doctor(llama_cpp: str | None, backend: str | None) -> Report:
    """Check this machine's backend, driver, sandbox and cache.

    \b
    Example:
      samebits doctor --backend cuda
    """
    from samebits._pinned.runtime.cache import Cache
    from samebits._pinned.toolchain.provider import select_pin
    from samebits._reproduce.machine.doctor import diagnose_machine
    from samebits._verify.core.checks import Table

    report = diagnose_machine(Cache.from_environment(), select_pin(llama_cpp), backend)
    if is_report_requested():
        return report
    rows = [[check.subject, "ok" if check.status == "ok" else "to fix", str(check.actual)] for check in report.checks]
    print_result("", Table("", ["component", "status", "details"], rows))
    raise SystemExit(report.exit_code)


@click.command(cls=Command)
@click.argument("action", type=click.Choice(["show", "prune"], case_sensitive=False), default="show")
@click.option(
    "--older-than",
    "days",
    type=click.IntRange(0, 100_000),
    metavar="DAYS",
    help="Prune entries that were not used for DAYS days. Default: 30. With 0, prune regardless of age.",
)
@click.option(
    "--also",
    type=click.Choice(["downloads", "training"], case_sensitive=False),
    multiple=True,
    help="Also prune this category. A download may be your only copy, and training may have taken days.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be pruned.")
def cache(action: str, days: int | None, also: tuple[str, ...], dry_run: bool) -> None:
    """Show the cache's disk usage, or prune it.

    Pruning removes step results and toolchains that can be rebuilt. It fails while a run is using them.

    \b
    Examples:
      samebits cache
      samebits cache prune --older-than 7 --dry-run
    """
    from rich.filesize import decimal

    from samebits._pinned.runtime.cache import Cache
    from samebits._reproduce.machine import cache_contents
    from samebits._verify.core.checks import Table

    cache = Cache.from_environment()
    if action == "prune":
        prune = cache_contents.list_prunable_entries if dry_run else cache_contents.prune_cache
        entries = prune(cache, 30 if days is None else days, also)
        template = "Would remove {} from {}" if dry_run else "Removed {} from {}"
    elif days is not None or also or dry_run:
        raise click.UsageError("--older-than, --also and --dry-run require `samebits cache prune`")
    else:
        entries, template = cache_contents.list_cache_entries(cache), "There is {} in {}"
    descriptions = cache_contents.CATEGORY_DESCRIPTIONS
    sizes = {name: sum(entry.size for entry in entries if entry.category == name) for name in descriptions}
    rows = [[name, decimal(size), descriptions[name]] for name, size in sizes.items()]
    message = template.format(decimal(sum(sizes.values())), cache.root)
    print_result(message, Table("", ["category", "size", "contents"], rows), folder=str(cache.root), bytes=sizes)


def _parse_listen_address(value: str) -> str:
    address = ipaddress.ip_address(value.strip())
    if address.is_unspecified:
        raise ValueError(f"expected the address at which the other nodes reach this one, got {address}")
    return str(address)


@click.command(cls=Command)
@click.option("--cluster", "head", type=parse_ray_address, metavar="ADDRESS", help="The head node to join.")
@click.option("--name", metavar="NAME", help="Run a training worker with this name. Optional on a head node.")
@click.option(
    "--listen",
    type=_parse_listen_address,
    default="127.0.0.1",
    metavar="IP",
    help="This machine's address on a trusted network. Ports then open on ALL interfaces. Default: loopback only.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=6379, help="The port of a head node. Default: 6379.")
@click.option(
    "--inputs",
    type=click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True),
    metavar="DIR",
    help="Local copies of a step's inputs, as ROLE/FILE, which are then not transferred.",
)
@jobs_option
@backend_option
def node(
    head: str | None, name: str | None, listen: str, jobs: int | None, backend: str | None, **options: Any
) -> None:
    """Run a head node or a worker node of a Ray cluster.

    With --cluster it joins as a worker, and otherwise it is the head. It runs until it is stopped.
    RAY_AUTH_TOKEN_PATH must name the file with the cluster's token.

    \b
    Examples:
      samebits node --listen 10.0.0.1
      samebits node --cluster 10.0.0.1:6379 --listen 10.0.0.2 --name gpu-a
    """
    from samebits._pinned.common.validation import convert_validation_errors
    from samebits._pinned.runtime.cache import Cache
    from samebits._pinned.runtime.process import count_usable_cores
    from samebits._pinned.toolchain.provider import Toolchain
    from samebits._reproduce.training.distributed.node_process import serve_node
    from samebits._verify.records.round_ledger import normalize_name

    if head and name is None:
        raise SamebitsError("--cluster requires --name, which identifies this worker's saved state")
    if head and ipaddress.ip_address(listen).is_loopback and not head.startswith(("127.", "localhost:", "[::1]")):
        raise SamebitsError(f"the head at {head} cannot reach {listen}; pass this machine's address with --listen")
    with convert_validation_errors("--name"):
        name = None if name is None else normalize_name(name)
    toolchain, threads = Toolchain(Cache.from_environment(), backend=backend), jobs or count_usable_cores()
    serve_node(toolchain, threads, name=name, workers=int(bool(name)), listen=listen, head=head, **options)


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(list(_COMPLETION_CLASSES), case_sensitive=False))
def completion(shell: str) -> None:
    """Print the tab completion script for a shell.

    \b
    Examples:
      eval "$(samebits completion bash)"
      samebits completion fish | source
    """
    root = click.get_current_context().find_root().command
    script = _COMPLETION_CLASSES[shell](root, {}, "samebits", "_SAMEBITS_COMPLETE").source()
    print_result(script, script=script)
