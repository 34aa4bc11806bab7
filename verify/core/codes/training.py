"""Check codes for training ledgers and for `samebits replay`."""

from samebits._verify.core.checks import CheckCode


class LedgerCode(CheckCode):
    """Checks of a ledger against itself and its manifest. They run no training."""

    PRESENCE = "ledger.presence"
    """A training step has a published ledger."""
    FORMAT = "ledger.format"
    """The ledger can be parsed. For a round ledger, this includes its hash chain and the order of its events."""
    CHAIN = "ledger.chain"
    """The hash chain and step numbers of a step ledger are unbroken."""
    FACT = "ledger.fact"
    """The manifest's fact `target` equals the value computed from the ledger."""
    PARAMETER = "ledger.parameter"
    """The ledger agrees with the step's recorded parameter `target`."""
    OUTPUTS = "ledger.outputs"
    """The step's outputs are exactly the files that the ledger and the parameters imply."""
    PUBLISHED_OUTPUTS = "ledger.published_outputs"
    """All outputs of the training step are published."""
    LOG = "ledger.log"
    """The training log equals the log generated from the ledger."""
    CHECKPOINT = "ledger.checkpoint"
    """A checkpoint's weights have the digest that the ledger records. `target` is the first tensor that differs."""


class ReplayCode(CheckCode):
    """Checks of recomputed training against its ledger."""

    RECIPE = "replay.recipe"
    """The recipe defines the step and its dependencies as the manifest records them."""
    PLATFORM = "replay.platform"
    """The step is not replayed, because its native arithmetic is not reproducible on this platform."""
    INPUT = "replay.input"
    """The rebuilt dependency `target` has its recorded outputs."""
    REUSED_INPUTS = "replay.reused_inputs"
    """A note that lists the dependencies whose published files were used without a rebuild."""
    FIELD = "replay.field"
    """The recomputed field `target` of a ledger line equals the recorded one."""
    WEIGHTS = "replay.weights"
    """The weights after a step or round have the recorded digest. `target` is the first tensor that differs."""
    VALIDATION = "replay.validation"
    """The recomputed validation scores of a round's checkpoint equal the recorded ones."""
    LAST_STEP = "replay.last_step"
    """The replay ended at the requested step, which the ledger contains."""
    OUTPUT = "replay.output"
    """A file that the replay wrote has its recorded sha256."""
    SCOPE = "replay.scope"
    """A note that states which steps or rounds were run."""
