"""The `tokenizer` step."""

import re
from typing import Annotated

from pydantic import Field

from samebits._pinned.common.validation import convert_validation_errors
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, Facts, OptionalReference, Reference, Step, StepContext
from samebits._reproduce.training.post_training.bpe import build_tokenizer_files, train_bpe
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tasks.examples import read_examples
from samebits._verify.inference.chat_formats import FormatName, get_chat_format

_MergeCount = Annotated[int, Field(ge=0, le=1_000_000)]


class TokenizerStep(Step):
    """Train a BPE tokenizer on examples and text, with a chat format's special tokens and chat template."""

    examples: Reference
    """The conversations to train on, usually an `examples` step."""
    text: OptionalReference = None
    """Additional plain text, with one document per line."""
    format: FormatName = "muse"
    """The chat format."""
    environment: Environment | None = None
    """A tool environment whose cities and days are not merged into phrases, so that a small model can copy
    them."""
    word_merges: _MergeCount
    """The maximum number of BPE merges within words."""
    phrase_merges: _MergeCount = 0
    """The maximum number of additional merges across words."""

    uses_all_cores = False

    def run(self, context: StepContext) -> Facts:
        chat_format, path = get_chat_format(self.format), context.get_input_path("examples")
        texts = [chat_format.render(example.conversation) for example in read_examples(path, chat_format)]
        for path in context.get_input_paths("text") if self.text else []:
            with convert_validation_errors(path.name):
                texts += path.read_text(encoding="utf-8-sig").split("\n")
        # A prompt ends with the assistant's opening, so no token may extend past it.
        isolated_words = set(re.findall(r"\w+$", chat_format.generation_prompt))
        if self.environment:
            isolated_words.update(self.environment.list_vocabulary())
        merges = train_bpe(texts, chat_format.special_tokens, isolated_words, self.word_merges, self.phrase_merges)
        files, vocab_size = build_tokenizer_files(merges, chat_format)
        for name, content in files.items():
            (OUTPUT_DIRECTORY / name).write_bytes(content)
        return {"vocabulary": vocab_size, "merges": len(merges)}
