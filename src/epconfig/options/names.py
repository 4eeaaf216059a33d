"""Matching the names that people type with the names that we know."""

import difflib
from collections.abc import Iterable

_LONGEST_NAME = 100


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return name.strip().lower().replace("-", "_")


def suggest(name: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    """A hint that offers the known name nearest to `name`, if one is near."""
    spellings = {fold(candidate): candidate for candidate in known}
    typed = fold(name[:_LONGEST_NAME])
    lacks_prefix = [folded for folded in spellings if folded.endswith((f"_{typed}", f".{typed}"))]
    nearest = lacks_prefix or difflib.get_close_matches(typed, spellings, n=1, cutoff=cutoff)
    return f"did you mean {spellings[nearest[0]]}?" if nearest else None


def either(names: Iterable[str]) -> str:
    """`a, b or c`."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
