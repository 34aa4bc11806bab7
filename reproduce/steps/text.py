"""The steps that write text files from documents: `text` and `join`."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import build_choice_validator
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.data.documents import (
    FORMATS,
    detect_format,
    extract_wiki_prose,
    read_documents,
    sample_documents,
)
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, Facts, Reference, Step, StepContext

# Multiplies the number of characters retained while sampling, because markup shrinks when it is converted to
# prose.
_MARKUP_BUDGET_FACTOR = 1000


class _DocumentStep(Step):
    """A step that reads the documents of a corpus."""

    corpus: Reference
    """The files to read."""
    format: Annotated[str, build_choice_validator(FORMATS)] = "plain"
    """`plain` (one document per line), `jsonl`, `parquet` or `mediawiki`."""
    column: str = "text"
    """The JSON key or Parquet column to read."""

    uses_all_cores = False

    def get_requirements(self) -> ToolRequirements:
        return ToolRequirements(environments=("text",) if self.format in ("parquet", "mediawiki") else ())

    def validate_for_release(self, names: Collection[str]) -> None:
        """Reject a table if `format` is unset, since its markup and other columns would be read as text."""
        for name in names if "format" not in self.model_fields_set else ():
            if (detected_format := detect_format(Path(name))) not in (None, "plain"):
                raise ValueError(f'{name} would be read as plain text; set format = "{detected_format}" or "plain"')


class TextStep(_DocumentStep):
    """Sample a held-out text and a calibration text from one corpus. No document is in both."""

    seed: int
    """The seed of the document order."""
    held_out_characters: PositiveInt = 8_000
    """The minimum length of held-out.txt."""
    calibration_characters: PositiveInt = 300_000
    """The minimum length of calibration.txt."""
    max_document_characters: PositiveInt = Field(2_000, serialization_alias="document_characters")
    """Truncate each document to this many characters."""

    def run(self, context: StepContext) -> Facts:
        sampled = self._sample_documents(context)
        # The held-out text is sampled first, so `calibration_characters` does not change it.
        character_counts = {"held-out": self.held_out_characters, "calibration": self.calibration_characters}
        counts = {}
        for name, characters in character_counts.items():
            documents, length = [], 0
            while length < characters:
                if (document := next(sampled, None)) is None:
                    raise SamebitsError(
                        f"{self.corpus} is too small: {length:,} characters remain for the {name} text, "
                        f"which needs {characters:,}"
                    )
                documents.append(document)
                length += len(document)
            text = "\n\n".join(documents) + "\n"
            (OUTPUT_DIRECTORY / f"{name}.txt").write_text(text, encoding="utf-8", errors="replace")
            counts[name] = len(documents)
        return {"documents": counts}

    def _sample_documents(self, context: StepContext) -> Iterator[str]:
        documents = map(str.strip, read_documents(context.get_input_paths("corpus"), self.format, self.column))
        max_length = self.max_document_characters
        budget = self.held_out_characters + self.calibration_characters + 2 * max_length
        if self.format != "mediawiki":
            return iter(sample_documents((text[:max_length] for text in documents), self.seed, budget))
        articles = sample_documents(documents, self.seed, budget * _MARKUP_BUDGET_FACTOR)
        return filter(None, (extract_wiki_prose(markup)[:max_length] for markup in articles))


class JoinStep(_DocumentStep):
    """Concatenate all documents of a corpus into one text file, in their original order."""

    format: Annotated[str, build_choice_validator(["plain", "jsonl", "parquet"])] = "plain"
    """`plain` (one document per line), `jsonl` or `parquet`."""
    separator: str = ""
    """The text between documents."""

    def run(self, context: StepContext) -> Facts:
        document_count = 0
        with (OUTPUT_DIRECTORY / "text.txt").open("w", encoding="utf-8", errors="replace") as text:
            for document in read_documents(context.get_input_paths("corpus"), self.format, self.column):
                text.write(self.separator * bool(document_count) + document)
                document_count += 1
        return {"documents": document_count}
