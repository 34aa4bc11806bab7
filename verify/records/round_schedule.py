"""The learning rate schedule of distributed training, shared by round ledgers and cluster logs."""

from typing import NamedTuple

MIN_LR_RATIO = 0.1


class RoundSchedule(NamedTuple):
    """A warmup-stable-decay schedule over `batches` batches. `warmup` and `cooldown` are batch counts."""

    batches: int
    warmup: int
    cooldown: int
    epochs: int | None = None

    def compute_lr_factor(self, merged_count: int) -> float:
        """Return the learning rate factor after `merged_count` batches: linear warmup, constant, linear cooldown."""
        warmup_factor = (merged_count + 1) / self.warmup if self.warmup else 1
        remaining_count = self.batches - merged_count
        cooldown_factor = MIN_LR_RATIO + (1 - MIN_LR_RATIO) * remaining_count / self.cooldown if self.cooldown else 1
        return min(1.0, warmup_factor, cooldown_factor)
