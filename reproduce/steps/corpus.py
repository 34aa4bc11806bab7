"""The `corpus` step."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.data.config import HELD_OUT_TEXT, METADATA_NAME, CorpusConfig
from samebits._reproduce.data.documents import Chat, read_texts_and_chats
from samebits._reproduce.engine.step import INPUT_DIRECTORY, OUTPUT_DIRECTORY, Facts, Reference, Step, StepContext

_References = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class CorpusStep(Step, CorpusConfig):
    """Tokenize documents and pack them into held-out, dev and train splits of fixed-length sequences."""

    documents: Annotated[_References, Field(min_length=1)]
    """The input or step that has the documents, or a list of them."""
    tokenizer: Reference
    """The model or `tokenizer` step whose tokenizer is used."""
    exclude: _References = Field(default_factory=list)
    """Additional text that the train split must not share an n-gram with: files, or `corpus` steps for their
    held-out text."""

    def get_requirements(self) -> ToolRequirements:
        needs_text_parsers = self.format not in ("plain", "jsonl") or self.exclude
        return ToolRequirements(environments=("converter", "text") if needs_text_parsers else ("converter",))

    def get_references(self) -> dict[str, str]:
        return super().get_references() | self._get_roles("documents") | self._get_roles("exclude")

    def get_parameters(self) -> dict[str, Any]:
        return {key: value for key, value in super().get_parameters().items() if key != "exclude"}

    def _get_roles(self, key: str) -> dict[str, str]:
        references = enumerate(getattr(self, key), 1)
        return {f"{key}-{number}" if number > 1 else key: reference for number, reference in references}

    def run(self, context: StepContext) -> Facts:
        from samebits._reproduce.data.packing import CorpusWriter

        excluded_paths = []
        for role in self._get_roles("exclude"):
            is_corpus = METADATA_NAME in context.inputs[role]
            excluded_paths += [INPUT_DIRECTORY / role / HELD_OUT_TEXT] if is_corpus else context.get_input_paths(role)
        writer = CorpusWriter(self, INPUT_DIRECTORY / "tokenizer", OUTPUT_DIRECTORY)
        return writer.write_splits(self._read_documents(context), excluded_paths)

    def _read_documents(self, context: StepContext, *, reject_weights: bool = False) -> Iterator[str | Chat]:
        for role in self._get_roles("documents"):
            for path in context.get_input_paths(role):
                yield from read_texts_and_chats(path, self.format, self.column, reject_weights=reject_weights)
