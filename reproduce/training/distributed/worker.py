"""The Ray actor. It shares no directory with the coordinator, and imports torch only after admission."""

# Ray evaluates the annotations of the methods, which name types that are imported only for type checking.
from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from samebits._pinned.common.digests import compute_file_sha256, has_sha256
from samebits._pinned.runtime.process import count_usable_cores, get_processor_name
from samebits._reproduce.training.distributed.config import DistributedConfig
from samebits._reproduce.training.distributed.environment import get_installed_versions
from samebits._reproduce.training.distributed.ray_nodes import SETTINGS_VARIABLE, WorkerSettings
from samebits._reproduce.training.distributed.scheduler import BatchAssignment

if TYPE_CHECKING:
    from samebits._reproduce.training.distributed.deltas import Arrays, RoundResult, WorkerState


class Worker:
    """`WorkerAdmission` calls the methods from `get_versions` through `initialize`, in order."""

    def __init__(self) -> None:
        self._settings = WorkerSettings.model_validate_json(os.environ.get(SETTINGS_VARIABLE, "{}"))
        self._private_directory = Path(tempfile.mkdtemp(prefix="samebits-", dir=self._settings.scratch_directory))
        self._transfer_directory = self._settings.scratch_directory or self._private_directory
        self._input_directory = self._private_directory / "in"
        self._exit_stack = ExitStack()

    def get_versions(self) -> dict[str, str]:
        return get_installed_versions()

    def list_missing_inputs(self, input_digests: Mapping[str, str]) -> list[str]:
        """Return the names to transfer. `input_digests` maps ROLE/FILE to sha256. A node caches transfers."""
        return [
            name
            for name, sha256 in input_digests.items()
            if not self._find_local_copy(name) and not has_sha256(self._transfer_directory / sha256, sha256)
        ]

    def receive_chunk(self, sha256: str, chunk: bytes, is_last: bool) -> None:
        with (self._private_directory / sha256).open("ab") as stream:
            stream.write(chunk)
        if is_last:
            (self._private_directory / sha256).replace(self._transfer_directory / sha256)

    def stage_inputs(self, input_digests: Mapping[str, str]) -> dict[str, str]:
        """Link the inputs into the private directory, and return their actual digests."""
        paths = {name: self._input_directory / name for name in input_digests}
        for name, path in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(self._find_local_copy(name) or self._transfer_directory / input_digests[name])
        return {name: compute_file_sha256(path) for name, path in paths.items()}

    def initialize(self, config: DistributedConfig, state: WorkerState | None) -> tuple[str, float]:
        """Load the model and `state`. Return the platform description and the duration of one step in seconds."""
        gc.disable()
        import torch

        from samebits._reproduce.training.arithmetic import use_arithmetic
        from samebits._reproduce.training.distributed.inner_trainer import InnerTrainer

        backend, threads = self._settings.backend, self._settings.threads or count_usable_cores()
        context = use_arithmetic(exact=config.exact, backend=backend, threads=threads)
        arithmetic = self._exit_stack.enter_context(context)
        self._trainer = InnerTrainer(config, self._input_directory, arithmetic)
        self._round_seconds = config.round_seconds
        # A garbage collection over all of torch's objects would take as long as many steps.
        gc.freeze()
        gc.enable()
        kernels = torch.backends.cpu.get_cpu_capability() if arithmetic.device == "cpu" else arithmetic.device
        platform = f"{arithmetic.name} on {backend}, {get_processor_name()}, {kernels} kernels, {threads} threads"
        step_seconds = self._trainer.warm_up()
        self._trainer.restore_state(state)
        return platform, step_seconds

    def train_round(self, weights: Arrays, assignment: BatchAssignment, include_state: bool) -> RoundResult:
        result = self._trainer.train_round(weights, assignment, self._round_seconds)
        return result._replace(state=self._trainer.copy_state()) if include_state else result

    def replay_round(self, weights: Arrays, assignment: BatchAssignment, state: WorkerState | None) -> RoundResult:
        return self._trainer.replay_round(weights, assignment, state)

    def _find_local_copy(self, name: str) -> Path | None:
        directory = self._settings.input_directory
        return directory / name if directory and (directory / name).exists() else None
