"""Formatting and escaping of text in messages and reports."""


def escape_unprintable(text: str) -> str:
    """Escape control characters except newlines, so that text from a file cannot control the terminal."""
    if text.isprintable():
        return text
    chars = (char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode() for char in text)
    return "".join(chars)


def escape_line(text: str) -> str:
    """Escape control characters and newlines, so that a value cannot forge a line of the report."""
    return escape_unprintable(text).replace("\n", "\\n")


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, pluralized."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_name_list(names: list[str], max_shown: int = 6) -> str:
    """Join the first `max_shown` of `names`, and count the rest."""
    omitted_count = len(names) - max_shown
    return ", ".join(names[:max_shown]) + f" and {omitted_count:,} more" * (omitted_count > 0)
