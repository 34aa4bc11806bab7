"""The files of a training run, and resumption after an interruption. Both kinds of training use it."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.checkpoints import read_checkpoint
from samebits._verify.records.ledger import Ledger
from samebits._verify.records.manifest import LEDGER_NAME


@dataclass(frozen=True, kw_only=True)
class RunStore:
    """A run writes its ledger and checkpoints to `resume_directory`, and links them into `output_directory`."""

    resume_directory: Path
    """Persists when the run is interrupted."""
    output_directory: Path
    replay_directory: Path
    """Has the published checkpoint files that a replay starts from, if any."""
    reference_ledger: Path | None
    """The ledger that a rebuild or replay must match."""

    def resume[L: Ledger[Any, Any]](
        self, ledger_type: type[L], select_resume_point: Callable[[L], tuple[L, Collection[str]]]
    ) -> L | None:
        """Return an interrupted run's ledger through its last checkpoint, or None if the run must start over.

        `select_resume_point` returns that prefix of the stored ledger, and the names of the checkpoint files that
        it requires. Their digests are verified, and all other checkpoints are deleted.
        """
        ledger = None
        names: Collection[str] = ()
        if (path := self.resume_directory / LEDGER_NAME).exists():
            try:
                ledger, names = select_resume_point(ledger_type.load(path, unfinished=True))
                for name in names:
                    read_checkpoint(self.resume_directory / name)
            except (SamebitsError, FileNotFoundError) as error:
                progress.log_info(f"Cannot resume the interrupted run, so it starts over: {error}.")
                names = ()
        self.prune_checkpoints(names)
        return ledger if names else None

    def write(self, name: str, content: bytes) -> None:
        """Atomically replace the file `name` in the resume directory."""
        write_atomically(self.resume_directory / name, content)

    def append(self, name: str, content: bytes, *, sync: bool = True) -> None:
        """Append to the file `name` in the resume directory, and fsync it if `sync`."""
        with (self.resume_directory / name).open("ab") as stream:
            stream.write(content)
            if sync:
                stream.flush()
                os.fsync(stream)

    def find_checkpoint(self, name: str) -> Path:
        """Return the path of the checkpoint `name`: in the replay directory if present, else in the resume one."""
        return path if (path := self.replay_directory / name).exists() else self.resume_directory / name

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint files in the resume directory."""
        return list(self.resume_directory.glob("*.safetensors"))

    def prune_checkpoints(self, required_names: Collection[str]) -> None:
        """Delete the checkpoints in the resume directory that are not in `required_names`."""
        for path in self.list_checkpoints():
            if path.name not in required_names:
                path.unlink()

    def publish(self, names: Collection[str]) -> None:
        """Hard-link the ledger and the files `names` into the output directory."""
        for name in (LEDGER_NAME, *names):
            (self.output_directory / name).hardlink_to(self.resume_directory / name)
