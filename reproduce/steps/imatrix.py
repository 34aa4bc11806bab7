"""The `imatrix` step."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import ClassVar

from pydantic import Field, PositiveInt

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors
from samebits._pinned.runtime.process import CommandError
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, Drift, Facts, Reference, Step, StepContext
from samebits._verify.formats.imatrix import compute_imatrix_distance, read_imatrix
from samebits._verify.formats.reader import load_gguf_header
from samebits._verify.inference.llama_cpp import require_context_length
from samebits._verify.records.manifest import Tolerance
from samebits._verify.storage.local import read_local_file

_OUTPUT_NAME = "imatrix.gguf"
_MAX_OUTPUT_INTERVAL = 2**30


class ImatrixStep(Step):
    """Compute an importance matrix with llama-imatrix. The sums depend on the platform, so the output must be
    published.
    """

    model: Reference
    """The GGUF to run."""
    text: Reference
    """The calibration text."""
    chunks: PositiveInt | None = None
    """The number of chunks to read from the start of `text`. The default is all."""
    context_length: PositiveInt = Field(512, serialization_alias="context")
    """The number of tokens per chunk."""
    process_output: bool = True
    """Include the output matrix."""

    tolerance: ClassVar[Mapping[str, Tolerance]] = {"distance": Tolerance(absolute=0.1)}

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(programs=("llama-imatrix",), backend=True)

    def run(self, context: StepContext) -> Facts:
        model, source_text = context.get_input_path("model"), context.get_input_path("text")
        require_context_length(model, self.context_length)
        # llama-imatrix records this path in its output.
        text = Path("calibration.txt")
        with convert_validation_errors(source_text):
            text.write_text(source_text.read_text(encoding="utf-8-sig"), encoding="utf-8")
        options: dict[str, str | Path | int] = {
            "--model": model,
            "--file": text,
            "--output": OUTPUT_DIRECTORY / _OUTPUT_NAME,
            "--output-frequency": _MAX_OUTPUT_INTERVAL,
            "--chunks": self.chunks or -1,
            "--ctx-size": self.context_length,
            # The batch sizes and flash attention affect the sums.
            "--batch-size": self.context_length,
            "--ubatch-size": self.context_length,
            "--flash-attn": "off",
            "--fit": "off",
            "--threads": context.threads,
            "--gpu-layers": context.tools.gpu_layers,
            "--log-verbosity": 4,
        }
        flags = ["--no-ppl", "--no-escape", *["--process-output"] * self.process_output]
        try:
            log = context.run_program("llama-imatrix", *chain(*options.items()), *flags)
        except CommandError as failure:
            if "you need at least" not in failure.output:
                raise
            raise SamebitsError(
                f"{self.text} is too short: at least two chunks of {self.context_length} tokens are required"
            ) from None
        context.tools.require_offload(log)
        chunk_count = load_gguf_header(OUTPUT_DIRECTORY / _OUTPUT_NAME).get_value("imatrix.chunk_count")
        if self.chunks not in (None, chunk_count):
            raise SamebitsError(
                f"{self.text} has {chunk_count} chunks of {self.context_length} tokens; chunks = {self.chunks}"
            )
        return {} if self.chunks else {"chunks": chunk_count}

    def measure_drift(self, published: Mapping[str, Path], rebuilt: Mapping[str, Path]) -> Drift:
        imatrices = (read_local_file(read_imatrix, files[_OUTPUT_NAME]) for files in (published, rebuilt))
        return {"distance": (0.0, compute_imatrix_distance(*imatrices))}
