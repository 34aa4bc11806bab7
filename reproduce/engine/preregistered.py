"""The base class of training steps that record the gates which will judge their result."""

from pydantic import Field

from samebits._pinned.common.validation import Digest
from samebits._reproduce.engine.step import Step


class PreregisteredStep(Step):
    """A step whose ledger commits to gate rules before training starts."""

    rules: dict[str, Digest] = Field(default_factory=dict)
    """The digest of each gate that depends on this step, by gate name. A recipe cannot set it."""
