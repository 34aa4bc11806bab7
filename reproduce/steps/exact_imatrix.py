"""The `exact_imatrix` step."""

import sys

from pydantic import Field, PositiveInt

from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import INPUT_DIRECTORY, OUTPUT_DIRECTORY, Facts, Reference, StepContext
from samebits._reproduce.steps._model_base import ModelStep
from samebits._reproduce.training.config import ENVIRONMENTS


class ExactImatrixStep(ModelStep):
    """Compute an importance matrix in llama.cpp's format from a safetensors model, in exact arithmetic."""

    model: Reference
    """The safetensors model to run."""
    text: Reference
    """The calibration text."""
    chunks: PositiveInt
    """The number of chunks to read from the start of `text`."""
    context_length: PositiveInt = Field(512, serialization_alias="context")
    """The number of tokens per chunk."""
    process_output: bool = True
    """Include the output matrix, unless it is tied to the embedding."""

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(environments=ENVIRONMENTS, source=True, backend=True)

    def run(self, context: StepContext) -> Facts:
        from samebits._reproduce.training import imatrix
        from samebits._reproduce.training.arithmetic import use_arithmetic

        model, text = INPUT_DIRECTORY / "model", context.get_input_path("text")
        with convert_validation_errors(self.text):
            chunks = imatrix.tokenize_chunks(model, text, self.chunks, self.context_length)
        with use_arithmetic(backend=context.tools.backend, threads=context.threads) as arithmetic:
            sums = imatrix.sum_squared_inputs(model, arithmetic, chunks, process_output=self.process_output)
        # Use gguf-py from the pinned llama.cpp source, not an installed version.
        sys.path.insert(0, f"{context.tools.source}/gguf-py")
        imatrix.write_imatrix(OUTPUT_DIRECTORY / "imatrix.gguf", sums, self.chunks, self.context_length)
        return {"arithmetic": arithmetic.name}
