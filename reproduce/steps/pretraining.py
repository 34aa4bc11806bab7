"""The `initialise` and `train` steps."""

from samebits._reproduce.engine.step import INPUT_DIRECTORY, OUTPUT_DIRECTORY, Facts, Reference, StepContext
from samebits._reproduce.steps._model_base import ModelStep
from samebits._reproduce.steps._training_base import CorpusTrainingStep
from samebits._reproduce.training.config import ModelConfig


class InitialiseStep(ModelStep, ModelConfig):
    """Create a model with seeded random weights."""

    tokenizer: Reference
    """The model or `tokenizer` step whose tokenizer is copied. It determines `vocab_size`."""

    uses_all_cores = False

    def run(self, context: StepContext) -> Facts:
        from samebits._reproduce.training.initialization import initialize_model

        return {"parameters": initialize_model(self, INPUT_DIRECTORY / "tokenizer", OUTPUT_DIRECTORY)}


class TrainStep(CorpusTrainingStep):
    """Pretrain a model on a corpus with next-token cross-entropy."""
