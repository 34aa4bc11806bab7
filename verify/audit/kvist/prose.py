"""Extract numbers from the free-text fields of a Kvist manifest."""

import re

_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_NUMBER = rf"\b(\d[\d,]{{0,18}}|{'|'.join(_NUMBER_WORDS)})"


def extract_numbers(pattern: str, text: str | None) -> list[int]:
    """Return the numbers, in digits or words, that match each `#` of `pattern`, or [] if there is no match."""
    match = re.search(pattern.replace("#", _NUMBER), text or "", re.IGNORECASE)
    words = [word.lower() for word in match.groups()] if match else []
    return [_NUMBER_WORDS.index(word) + 1 if word in _NUMBER_WORDS else int(word.replace(",", "")) for word in words]


def extract_number(pattern: str, text: str | None) -> int | None:
    """Return the first result of `extract_numbers`, or None."""
    return next(iter(extract_numbers(pattern, text)), None)
