"""Reads values that a record omits from the published GGUF headers: model name, model card and imatrix paths."""

from collections.abc import Iterator
from contextlib import suppress

from gguf import LlamaFileType

from samebits._verify.formats.header import CorruptHeaderError, Header, PrefixBuffer
from samebits._verify.formats.reader import read_complete_gguf_header
from samebits._verify.records.manifest import Manifest
from samebits._verify.storage.base import Directory

_MODEL_CARD_KEYS = ("general.license", "general.tags", "general.languages", "general.base_model", "general.dataset")
_IMATRIX_PATH_KEYS = {"imatrix_path": "quantize.imatrix.file", "imatrix_text_path": "quantize.imatrix.dataset"}


def read_published_headers(manifest: Manifest, directory: Directory) -> Iterator[tuple[str, Header]]:
    """Yield the step name and header of each published GGUF that is in `directory`."""
    for step_name, step in manifest.steps.items():
        name = next(iter(step.published.values()), "")
        if step.kind in ("convert", "quantize") and name and (source := directory.open(name)):
            # A clone without Git LFS has pointer files in place of the files that were not fetched.
            with source, suppress(CorruptHeaderError):
                yield step_name, read_complete_gguf_header(PrefixBuffer(source))


def infer_directory_name(header: Header) -> str | None:
    """Invert the converter's title-casing of the directory name. Other keys have the original case."""
    if not isinstance(title := header.get_value("general.name"), str):
        return None
    parts = (header.get_value(f"general.{key}") for key in ("basename", "finetune", "version"))
    original_spellings = {word.title(): word for part in parts if isinstance(part, str) for word in part.split("-")}
    return "-".join(original_spellings.get(word, word) if word.istitle() else word for word in title.split())


def has_model_card_keys(header: Header) -> bool:
    """Return whether the converter read a model card."""
    return any(field.key.startswith(_MODEL_CARD_KEYS) for field in header.fields)


def get_imatrix_paths(header: Header) -> dict[str, str]:
    """Return the imatrix paths in `header`, by quantize parameter."""
    return {name: value for name, key in _IMATRIX_PATH_KEYS.items() if isinstance(value := header.get_value(key), str)}


def get_requested_type(header: Header) -> dict[str, str]:
    """Return the `type` parameter that `general.file_type` implies, if it is known."""
    names = {file_type.value: file_type.name.removeprefix("MOSTLY_") for file_type in LlamaFileType}
    number = header.get_value("general.file_type")
    return {"type": names[number]} if isinstance(number, int) and number in names else {}
