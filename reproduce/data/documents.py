"""Read the documents of a corpus file. Parquet and MediaWiki need the pinned `text` environment."""

import bz2
import gzip
import hashlib
import heapq
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from samebits._pinned.common.validation import convert_validation_errors

FORMATS = ("plain", "jsonl", "parquet", "mediawiki")
Chat = dict[str, Any]
"""A conversation in chat template form: `messages` and, optionally, `tools`."""

_Row = tuple[str, dict[str, Any]]
_OPENERS: dict[str, Callable[..., IO[str]]] = {".bz2": bz2.open, ".gz": gzip.open}
_FORMAT_BY_SUFFIX = {"": "plain", ".txt": "plain", ".parquet": "parquet"}
_FORMAT_BY_SUFFIX |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_NON_PROSE_PREFIX = re.compile(r"\[\[(File|Image|Category):|<ref|\{\|", re.IGNORECASE)
_MIN_ARTICLE_CHARACTERS = 2000
_MIN_PARAGRAPH_CHARACTERS = 200


def read_documents(paths: Iterable[Path], text_format: str, column: str) -> Iterator[str]:
    """Yield the non-empty documents in `paths`.

    MediaWiki articles are yielded as markup, because `extract_wiki_prose` is slow and few are used.
    """
    for path in paths:
        with convert_validation_errors(path.name):
            for location, row in _read_rows(path, text_format, [column]):
                if not isinstance(text := row.get(column), str) and text_format == "jsonl":
                    raise ValueError(f"{location} is not a JSON object with a string {column!r}")
                if text:
                    yield str(text)


def read_texts_and_chats(
    path: Path, text_format: str | None, column: str | None, *, reject_weights: bool = False
) -> Iterator[str | Chat]:
    """Yield each row's `column`, which defaults to `messages` and then `text`.

    `text_format` defaults to that of the file's suffix. An unknown suffix is an error, so that a table or a
    README is not read as plain text.
    """
    with convert_validation_errors(path.name):
        if not (text_format := text_format or detect_format(path)):
            raise ValueError(f"cannot infer the format from the suffix; set `format` to one of {', '.join(FORMATS)}")
        if column and text_format not in ("jsonl", "parquet"):
            raise ValueError(f"column = {column!r} is set, but the {text_format} format has no columns")
        columns = [column] if column else ["messages", "text"]
        for location, row in _read_rows(path, text_format, columns, "tools"):
            match next((row[name] for name in columns if row.get(name) is not None), None):
                case str(text):
                    yield text
                case list(messages) if all(isinstance(message, dict) and "role" in message for message in messages):
                    if reject_weights:
                        _require_unit_weights(location, messages)
                    yield {"messages": messages, "tools": row.get("tools")}
                case None if text_format == "parquet":
                    pass
                case _:
                    names = " or ".join(map(repr, columns))
                    raise ValueError(f"{location} has no {names} that is a string or a list of messages with roles")


def sample_documents(documents: Iterable[str], seed: int, character_budget: int) -> list[str]:
    """Return the first distinct documents by seeded digest, until they have `character_budget` characters.

    The result depends on no library RNG and no file order.
    """
    max_heap: list[int] = []
    retained: dict[int, str] = {}
    length = 0
    for document in filter(None, documents):
        rank = int.from_bytes(hashlib.sha256(f"{seed} {document}".encode(errors="replace")).digest())
        if rank not in retained:
            heapq.heappush(max_heap, -rank)
            retained[rank] = document
            length += len(document)
        while length - len(retained[-max_heap[0]]) >= character_budget:
            length -= len(retained.pop(-heapq.heappop(max_heap)))
    return [retained[rank] for rank in sorted(retained)]


def _require_unit_weights(location: str, messages: list[dict[str, Any]]) -> None:
    for number, message in enumerate(messages, 1):
        for key, value in message.items():
            if key.lower() == "weight" and value not in (None, 1):
                raise ValueError(
                    f"{location}: message {number} has `weight` {value!r}, but a corpus has no loss mask and "
                    "every token is trained on; remove the message, or use `own` in an `examples` step"
                )


def detect_format(path: Path) -> str | None:
    """Return the format for the suffix of `path`, ignoring a compression suffix, or None."""
    return _FORMAT_BY_SUFFIX.get((path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower())


def _read_rows(path: Path, text_format: str, columns: list[str], *optional_columns: str) -> Iterator[_Row]:
    """Yield each row with its location. A Parquet file must have one of `columns`."""
    if text_format == "parquet":
        yield from _read_parquet_rows(path, columns, optional_columns)
        return
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as stream:
            if text_format == "jsonl":
                yield from _read_json_rows(stream)
            else:
                texts = stream if text_format == "plain" else _read_articles(stream)
                yield from (("", {columns[-1]: text}) for text in texts)
    except (EOFError, OSError, SyntaxError, zlib.error) as error:
        raise ValueError(f"cannot be read as {text_format}: {error}") from None


def extract_wiki_prose(markup: str) -> str:
    """Return the body text of a MediaWiki article, without tables, captions, references and headings."""
    import mwparserfromhell

    tree = mwparserfromhell.parse(markup)
    prose_nodes = [node for node in tree.nodes if not _NON_PROSE_PREFIX.match(str(node)[:12])]
    lines = mwparserfromhell.wikicode.Wikicode(prose_nodes).strip_code().split("\n")
    return "\n".join(line.strip() for line in lines if len(line) >= _MIN_PARAGRAPH_CHARACTERS)


def _read_json_rows(stream: IO[str]) -> Iterator[_Row]:
    for number, line in enumerate(stream, 1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not valid JSON: {error.msg}") from None
            yield f"line {number}", row if isinstance(row, dict) else {}


def _read_parquet_rows(path: Path, columns: list[str], optional_columns: Iterable[str]) -> Iterator[_Row]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(path)
    if set(columns).isdisjoint(names := table.schema_arrow.names):
        raise ValueError(f"no column {' or '.join(map(repr, columns))}; the columns are {', '.join(names)}")
    batches = table.iter_batches(columns=[name for name in (*columns, *optional_columns) if name in names])
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"row {number}", row


def _read_articles(stream: IO[str]) -> Iterator[str]:
    from xml.etree import ElementTree  # Deferred: `verify` imports this module to read a recipe.

    for _, element in ElementTree.iterparse(stream):
        if element.tag.rpartition("}")[2] == "text" and len(text := element.text or "") >= _MIN_ARTICLE_CHARACTERS:
            yield text
        element.clear()
