"""The command classes, which handle `--json`, report files, progress, errors and the exit code."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from samebits._cli.display import create_display, ignore_broken_pipe, print_line
from samebits._cli.options import PATH
from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, from_os_error

if TYPE_CHECKING:
    from samebits._verify.core.checks import Report, Table
    from samebits._verify.reports.rendering import ReportFormat

_INTERRUPTED_EXIT_CODE = 130
_REPORT_FORMATS = {"html": "a self-contained HTML page", "markdown": "Markdown", "junit": "JUnit XML"}


class Command(click.Command):
    """A command whose callback prints its own result."""

    def __init__(self, name: str, **settings: Any) -> None:
        # click truncates a summary that it derives from `help`, but wraps an explicit one.
        super().__init__(name, short_help=(settings["help"] or "").partition("\n")[0], **settings)
        self.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object."))

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Under an ASCII locale, escape the characters that cannot be encoded.
            sys.stdout.reconfigure(errors="backslashreplace")
        ctx.meta["as_json"] = ctx.params.pop("as_json")
        with _exit_on_error(print_json=ctx.meta["as_json"]), progress.use_display(create_display()):
            return self.run_callback(ctx)

    def run_callback(self, context: click.Context) -> Any:
        """Call the command's function with the parsed parameters."""
        return super().invoke(context)


class ReportCommand(Command):
    """A command whose callback returns a report, or None if it printed its own result."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        self.params += (
            click.Option([f"--{key}"], type=PATH, metavar="FILE", help=f"Also write the report as {description}.")
            for key, description in _REPORT_FORMATS.items()
        )

    def invoke(self, ctx: click.Context) -> None:
        paths = ctx.meta["report_paths"] = {key: path for key in _REPORT_FORMATS if (path := ctx.params.pop(key))}
        if (report := super().invoke(ctx)) is not None:
            _print_report(report)
            if paths:
                from samebits._verify.reports.report_files import save_reports

                with _exit_on_error(print_json=False):
                    save_reports(report, paths)
            sys.exit(report.exit_code)
        if paths:
            print_line(f"samebits: no checks ran, so --{' and --'.join(paths)} wrote no report", sys.stderr)

    def run_callback(self, context: click.Context) -> Any:
        if not (paths := get_report_paths()):
            return super().run_callback(context)
        from samebits._verify.reports.report_files import guard_report_files

        with guard_report_files(paths, f"samebits {self.name}"):
            return super().run_callback(context)


def _is_json_requested() -> bool:
    return bool(click.get_current_context().meta["as_json"])


def is_report_requested() -> bool:
    """Return whether `--json` or a report file was requested."""
    return _is_json_requested() or bool(get_report_paths())


def get_report_paths() -> dict[ReportFormat, Path]:
    """Return the requested report files, keyed by format."""
    return dict(click.get_current_context().meta["report_paths"])


def print_result(message: str, /, *tables: Table, **details: object) -> None:
    """Print the result of a command that runs no checks: `tables` and `message`, or `details` with `--json`."""
    if _is_json_requested():
        message = json.dumps({"verdict": "ok", "checks": [], **details})
    elif tables:
        from samebits._verify.reports.terminal import create_console, draw_tables

        with ignore_broken_pipe(sys.stdout):
            draw_tables(tables, create_console())
    if message:
        print_line(message, sys.stdout)


def _print_report(report: Report) -> None:
    if _is_json_requested():
        from samebits._verify.reports.json import render_json

        print_line(render_json(report), sys.stdout)
    else:
        from samebits._verify.reports.terminal import create_console, draw_report

        with ignore_broken_pipe(sys.stdout):
            draw_report(report, create_console())


@contextmanager
def _exit_on_error(*, print_json: bool) -> Iterator[None]:
    try:
        yield
    except (SamebitsError, OSError) as exception:
        error = exception if isinstance(exception, SamebitsError) else from_os_error(exception)
        if print_json:
            verdict = "mismatch" if error.exit_code == 1 else "incomplete"
            print_line(json.dumps({"verdict": verdict, "checks": [], "error": str(error)}), sys.stdout)
        print_line(f"samebits: {error}", sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        print_line("samebits: interrupted; finished work is kept", sys.stderr)
        # Threads may be blocked in a download, and all their writes are atomic.
        os._exit(_INTERRUPTED_EXIT_CODE)
