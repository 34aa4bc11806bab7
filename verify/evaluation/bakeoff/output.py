"""Write a run's record however the run ends, without overwriting a file unless `replace` is set."""

import secrets
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.errors import SamebitsError
from samebits._verify.evaluation.bakeoff.record_builder import build_record
from samebits._verify.evaluation.bakeoff.run import BakeoffRun
from samebits._verify.formats.strict_json import format_json
from samebits._verify.records.bakeoff import SCHEMA
from samebits._verify.storage.local import LocalFile

_RECORD_PREFIX = format_json({"schema": SCHEMA}).removesuffix(b"\n}\n")
# A canceled CI job and a closed terminal keep the partial results, as Ctrl-C does.
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def write_record_on_exit(run: BakeoffRun, path: Path, *, replace: bool) -> Iterator[None]:
    """Write the record of `run` to `path` when the context exits, if it has any responses."""
    # Fail before the run, whose measurements cannot be repeated.
    _require_writable(path, replace)
    is_exiting = False

    def handle_signal(*_: object) -> None:
        """Raise KeyboardInterrupt once. A launcher forwards the same Ctrl-C, which must not abort the write."""
        nonlocal is_exiting
        if not is_exiting:
            is_exiting = bool(run.responses)
            raise KeyboardInterrupt

    with ExitStack() as handlers:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, handle_signal))
        try:
            yield
        finally:
            is_exiting = True
            if run.responses:
                _write_record(run, path, replace)


def _write_record(run: BakeoffRun, path: Path, replace: bool) -> None:
    content = format_json(build_record(run))
    try:
        _require_writable(path, replace)
    except SamebitsError:
        new_path = path.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
        write_atomically(new_path, content)
        raise SamebitsError(f"{path} was created during the run, so the record was written to {new_path}") from None
    write_atomically(path.resolve(), content)
    progress.log_info(f"Wrote {path}{'' if run.is_complete else ' with partial results'}.")


def _require_writable(path: Path, replace: bool) -> None:
    if path.exists():
        with LocalFile(path) as existing:
            prefix = existing.read(0, min(existing.size, len(_RECORD_PREFIX)))
        if prefix and prefix != _RECORD_PREFIX:
            raise SamebitsError(f"{path} exists and is not a bakeoff record from samebits; choose another path")
        if prefix and not replace:
            raise SamebitsError(f"{path} contains an earlier run; choose another path, or pass --replace")
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=path.resolve().parent).close()
