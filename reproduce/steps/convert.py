"""The `convert` step."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import Field

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import build_choice_validator, suggest_choice
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.step import INPUT_DIRECTORY, Facts, StepContext
from samebits._reproduce.gguf import converter_script
from samebits._reproduce.gguf.model_files import read_model_json, validate_model_files
from samebits._reproduce.steps._gguf_output import UNORDERED_PATH, finalize_gguf
from samebits._reproduce.steps._text_only_base import TextOnlyStep

_MODEL = INPUT_DIRECTORY / "model"


class ConvertStep(TextOnlyStep):
    """Convert a safetensors model to a GGUF in block order, with llama.cpp's converter."""

    name: Annotated[str, Field(pattern=r"^\w[\w .+-]*$", max_length=200)]
    """The model's name, from which the converter derives `general.name` and related keys."""
    type: Annotated[str, build_choice_validator(["BF16", "F16", "F32"])] = "BF16"
    """The type of the matrices: `BF16`, `F16` or `F32`."""
    pre_tokenizer: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """llama.cpp's name of the pre-tokenizer, such as `gpt-2`, for a BPE tokenizer whose hash the converter
    does not know."""

    uses_all_cores = False

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(environments=("converter",), source=True)

    def validate_input_names(self, role: str, names: Collection[str]) -> None:
        validate_model_files(names)

    def run(self, context: StepContext) -> Facts:
        assert context.tools.source
        for shard in read_model_json(_MODEL / "model.safetensors.index.json").get("weight_map", {}).values():
            if shard not in context.inputs["model"]:
                raise SamebitsError(f"model.safetensors.index.json names {shard}, which is not among the input's files")
        directory = Path("model") / self.name
        directory.parent.mkdir()
        directory.symlink_to(".." / _MODEL)
        script = self._build_script_arguments(context.tools.source)
        arguments: process.Command = [directory, "--outtype", self.type.lower(), "--outfile", UNORDERED_PATH]
        variables = context.tools.variables | {"PYTHONPATH": str(context.tools.environments["converter"])}
        try:
            process.run_command([context.tools.python, "-S", *script, *arguments], environment=variables)
        except process.CommandError as failure:
            if any("auto_map" in read_model_json(_MODEL / name) for name in ("config.json", "tokenizer_config.json")):
                reason = "the model declares remote code (auto_map), which samebits never runs, and without it"
                raise SamebitsError(f"{reason} {failure}") from None
            if "BPE pre-tokenizer was not recognized" in failure.output:
                hint = 'set `pre_tokenizer`, such as "gpt-2" or "llama-bpe"'
                raise SamebitsError(f"the converter does not recognize the BPE pre-tokenizer; {hint}") from None
            raise
        return finalize_gguf(self.type) | self.get_tower_facts(context)

    def _build_script_arguments(self, source_directory: Path) -> list[str | Path]:
        if self.pre_tokenizer:
            vocab = (source_directory / "src/llama-vocab.cpp").read_text("utf-8")
            if self.pre_tokenizer not in (known := re.findall(r'tokenizer_pre == "([^"]+)"', vocab)):
                hint = suggest_choice(self.pre_tokenizer, known)
                raise SamebitsError(f"llama.cpp has no pre_tokenizer {self.pre_tokenizer!r}; {hint}")
        return [converter_script.__file__, source_directory, self.pre_tokenizer or ""]
