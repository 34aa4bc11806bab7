"""The vision and audio towers that a text-only step dropped, as a manifest records them."""

from samebits._verify.records.manifest import Manifest

DROPPED_TOWERS = "dropped_towers"
"""The fact key that a step with `text_only` records if its model had a tower."""


def describe_dropped_towers(manifest: Manifest) -> dict[str, str]:
    """Return one sentence for each step that dropped a tower, by step name."""
    return {
        name: f"The source model's {' and '.join(f'{tower} tower' for tower in towers)} "
        f"{'were' if len(towers) > 1 else 'was'} dropped, so the released model accepts text only."
        for name, step in manifest.steps.items()
        if isinstance(towers := step.facts.get(DROPPED_TOWERS), list) and towers
    }
