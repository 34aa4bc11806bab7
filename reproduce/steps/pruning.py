"""The `capture` and `prune` steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from samebits._reproduce.engine.step import INPUT_DIRECTORY, OUTPUT_DIRECTORY, Drift, Facts, Reference, StepContext
from samebits._reproduce.steps._model_base import CorpusInferenceStep, ModelStep
from samebits._reproduce.steps._text_only_base import TextOnlyStep
from samebits._reproduce.training.config import PruningConfig
from samebits._verify.records.manifest import Tolerance

if TYPE_CHECKING:
    from samebits._reproduce.training.arithmetic import Arithmetic

_OUTPUT_NAME = "activations.safetensors"


class CaptureStep(CorpusInferenceStep):
    """Record the mean activations by which `prune` ranks channels, neurons and heads."""

    native_tolerance: ClassVar[Mapping[str, Tolerance]] = {"distance": Tolerance(absolute=0.1)}

    def compute_outputs(self, context: StepContext, arithmetic: Arithmetic) -> Facts:
        from samebits._reproduce.data.splits import Splits
        from samebits._reproduce.training.network import load_network
        from samebits._reproduce.training.pruning import capture_activations

        model = INPUT_DIRECTORY / "model"
        sequences = Splits(INPUT_DIRECTORY / "corpus", model).read_train_sequences(self.num_sequences)
        capture_activations(load_network(model, arithmetic), sequences, OUTPUT_DIRECTORY / _OUTPUT_NAME)
        return {"tokens": sequences.size}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        from samebits._verify.formats.arrays import read_arrays
        from samebits._verify.formats.imatrix import compute_imatrix_distance

        distance = compute_imatrix_distance(read_arrays(published[_OUTPUT_NAME]), read_arrays(rebuilt[_OUTPUT_NAME]))
        return {"distance": (0.0, distance)}


class PruneStep(ModelStep, TextOnlyStep, PruningConfig):
    """Reduce a model's width by structured pruning, without training. All layers and KV heads are kept; a
    vision tower is dropped.
    """

    activations: Reference
    """The `capture` step of `model`."""

    uses_all_cores = False

    def run(self, context: StepContext) -> Facts:
        from samebits._reproduce.training.pruning import prune_model

        facts = prune_model(self, INPUT_DIRECTORY / "model", context.get_input_path("activations"), OUTPUT_DIRECTORY)
        return facts | self.get_tower_facts(context)
