"""Steps that only check a new release. They are sandboxed and cached like others, and are in no manifest."""

import re
from typing import ClassVar

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, Facts, Reference, Step, StepContext
from samebits._reproduce.steps._text_only_base import find_model_towers
from samebits._reproduce.steps.corpus import CorpusStep

_CONTEXT_LENGTH = 32
_IMATRIX_OPTIONS = (
    *("--chunks", 0, "--no-ppl", "--prompt", "a 1 " * 2 * _CONTEXT_LENGTH, "--threads", 1),
    *("--ctx-size", _CONTEXT_LENGTH, "--batch-size", _CONTEXT_LENGTH),
    # llama-imatrix aborts on a tokenizer that appends EOS, as an encoder's does.
    *("--override-kv", "tokenizer.ggml.add_eos_token=bool:false"),
)
# As variables, since an older pin ignores an unknown variable but rejects an unknown option.
_IMATRIX_VARIABLES = {"LLAMA_ARG_REPACK": "0", "LLAMA_ARG_FIT": "off"}
_ERROR_CAUSE = re.compile(r"(?:error loading model|failed to initialize the context): (.+)|(GGML_ASSERT.+)")


class _ModelCheck(Step):
    model: Reference

    uses_all_cores: ClassVar[bool] = False


class LoadCheck(_ModelCheck):
    """Fails unless the pinned llama.cpp loads `model` and creates a context. No token is evaluated.

    llama-imatrix runs first, because it can skip weight repacking, which copies most of a 4-bit model into
    memory. If it fails, samebits-logits decides: it needs no tokenizer, and its log is complete at exit.
    """

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(programs=("llama-imatrix", "samebits-logits"))

    def run(self, context: StepContext) -> Facts:
        model_path = context.get_input_path("model")
        try:
            process.run_command(
                [context.tools.programs["llama-imatrix"], "--model", model_path, *_IMATRIX_OPTIONS],
                environment=context.tools.variables | _IMATRIX_VARIABLES,
            )
        except process.CommandError:
            try:
                context.run_program("samebits-logits", "logits", model_path, _CONTEXT_LENGTH, _CONTEXT_LENGTH, 1, 0)
            except process.CommandError as failure:
                match = _ERROR_CAUSE.search(failure.output)
                raise SamebitsError(
                    f"llama.cpp {context.tools.llama_cpp} cannot load the GGUF of step {self.model}: "
                    f"{match[1] or match[2] if match else failure}"
                ) from None
        return _record_success()


class TowerCheck(_ModelCheck):
    """Fails if `model` has a vision or audio tower, which the step that reads it would drop."""

    def run(self, context: StepContext) -> Facts:
        if towers := find_model_towers(context):
            raise SamebitsError(
                f"{self.model} has {' and '.join(towers)} tower weights, which the release would omit "
                "(samebits writes no mmproj file); to accept that, set `text_only = true` on the step that reads it"
            )
        return _record_success()


class MessageWeightCheck(CorpusStep):
    """Fails if a message among a corpus step's documents has a `weight` other than 1."""

    uses_all_cores: ClassVar[bool] = False

    def run(self, context: StepContext) -> Facts:
        for _ in self._read_documents(context, reject_weights=True):
            pass
        return _record_success()


def _record_success() -> Facts:
    """Write an empty output file, since the store requires at least one."""
    (OUTPUT_DIRECTORY / "passed").touch()
    return {}
