"""The base class of steps whose schedule depends on wall-clock time and is recorded in a ledger."""

from dataclasses import dataclass
from typing import ClassVar

from samebits._reproduce.engine.step import Facts, Step
from samebits._verify.records.manifest import LEDGER_NAME


class LiveStep(Step):
    """A step that replays its `ledger` input. Without one it runs live, and is recorded as not hermetic."""

    ledger: ClassVar[str | None] = LEDGER_NAME

    def get_worker_platform(self, facts: Facts) -> str:
        """Return the platform of the workers that ran a live, non-exact step, from its `facts`."""
        raise NotImplementedError

    def get_cluster_variables(self) -> dict[str, str]:
        """Return the environment variables that the step's process needs to join the user's cluster."""
        return {}


@dataclass(frozen=True)
class Placement:
    """Where the workers of a live step run. Neither field is part of its key."""

    address: str | None = None
    workers: int | None = None

    @property
    def is_single_process(self) -> bool:
        """Whether a run that replays a ledger needs no workers."""
        return not self.address and (self.workers or 1) == 1
