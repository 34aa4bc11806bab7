"""The base of the steps whose output omits the vision and audio towers of their `model`."""

from samebits._reproduce.engine.step import INPUT_DIRECTORY, Facts, Reference, Step, StepContext
from samebits._reproduce.gguf.towers import find_towers, read_tensor_names
from samebits._verify.records.towers import DROPPED_TOWERS
from samebits._verify.storage.local import LocalFile


class TextOnlyStep(Step):
    model: Reference
    """The safetensors model."""
    text_only: bool | None = None
    """Allow a new release to drop the model's vision and audio towers, and record which it had."""

    def get_tower_facts(self, context: StepContext) -> Facts:
        """Return the facts that list the dropped towers, if `text_only` is set and the model has any."""
        towers = find_model_towers(context) if self.text_only else []
        return {DROPPED_TOWERS: towers} if towers else {}


def find_model_towers(context: StepContext) -> list[str]:
    """Return the modalities of the towers in the step's `model` input."""
    names = read_tensor_names(context.inputs["model"], lambda name: LocalFile(INPUT_DIRECTORY / "model" / name))
    return find_towers(names)
