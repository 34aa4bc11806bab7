"""Load a model's tokenizer and chat template."""

import json
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.data.documents import Chat
from samebits._reproduce.gguf.model_files import read_model_json

Tokens = NDArray[np.uint32]
_HASHED_KEYS = ("model", "added_tokens", "normalizer", "pre_tokenizer")
# Some chat templates insert the current date.
_FIXED_DATE = date(2000, 1, 1)


def _load_tokenizer(directory: Path) -> Any:
    import tokenizers

    if not (path := directory / "tokenizer.json").exists():
        raise SamebitsError(f"{directory}: tokenizer.json is missing; transformers' save_pretrained writes it")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:
        raise SamebitsError(f"{path}: {error}") from None


def _hash_tokenizer(tokenizer: Any) -> str:
    """Hash the parts that determine token IDs. They are serialized again, because files vary in formatting."""
    definition = json.loads(tokenizer.to_str())
    return compute_json_sha256([definition.get(key) for key in _HASHED_KEYS])


def compute_tokenizer_digest(directory: Path) -> str:
    """Return the digest of the tokenizer in `directory`."""
    return _hash_tokenizer(_load_tokenizer(directory))


class Tokenizer:
    """A Hugging Face tokenizer, with truncation and padding disabled."""

    def __init__(self, directory: Path) -> None:
        self._tokenizer, self._directory = _load_tokenizer(directory), directory
        self.digest = _hash_tokenizer(self._tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = read_model_json(directory / "special_tokens_map.json")
        self._config |= read_model_json(directory / "tokenizer_config.json")
        self.vocab_size: int = self._tokenizer.get_vocab_size()

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each special token, by a role such as `eos_token`."""
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in self._config.items()}
        return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    def get_special_token_id(self, role: str) -> int | None:
        """Return the ID of the special token for `role`, such as `eos_token`, or None."""
        token_id: int | None = self._tokenizer.token_to_id(self.special_tokens.get(role, ""))
        return token_id

    @cached_property
    def eos_token_id(self) -> int:
        if (token := self.get_special_token_id("eos_token")) is None:
            raise SamebitsError(f"{self._directory}: tokenizer_config.json has no eos_token to separate documents")
        return token

    def encode(self, texts: Sequence[str], *, markup: bool = False) -> list[Tokens]:
        """Tokenize `texts`. Unless `markup` is set, add the BOS token and encode special tokens as plain text."""
        self._tokenizer.encode_special_tokens = not markup
        encoded = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=not markup)
        return [np.array(encoding.ids, np.uint32) for encoding in encoded]

    def decode(self, tokens: Tokens) -> str:
        """Return the text of `tokens`, including special tokens."""
        return str(self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False))

    def render_chat(self, chat: Chat) -> str:
        """Apply the chat template to `chat`. Raises SamebitsError if there is none, or if it fails."""
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"chat_template": self._template, "strftime_now": _FIXED_DATE.strftime, **self.special_tokens}
        try:
            (text,), _ = render_jinja_template([chat["messages"]], chat["tools"], **options)
        except Exception as error:
            raise SamebitsError(f"the chat template fails on {str(chat['messages'])[:200]}: {error}") from None
        return str(text)

    @cached_property
    def _template(self) -> str:
        if (path := self._directory / "chat_template.jinja").exists():
            return path.read_text(encoding="utf-8")
        template: Any = self._config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if not isinstance(template, str):
            raise SamebitsError(f'{self._directory}: the tokenizer has no chat template; set render = "plain"')
        return template
