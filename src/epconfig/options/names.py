"""Matching the names that people type with the names that we know."""

import difflib
from collections.abc import Iterable

_LONGEST_NAME = 100


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return name.strip().lower().replace("-", "_")


def suggest(name: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    """A hint that offers the known name nearest to `name`, if one is near."""
    found = nearest(name, known, cutoff)
    return found and f"did you mean {found}?"


def nearest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    spellings = {fold(candidate): candidate for candidate in known}
    typed = fold(name[:_LONGEST_NAME])
    lacks_prefix = [folded for folded in spellings if folded.endswith((f"_{typed}", f".{typed}"))]
    close = lacks_prefix or difflib.get_close_matches(typed, spellings, n=1, cutoff=cutoff)
    return spellings[close[0]] if close else None


def either(names: Iterable[str]) -> str:
    """`a, b or c`."""
    return _joined(names, "or")


def all_of(names: Iterable[str], most: int = 5) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    names = list(names)
    return _joined(names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most} more"], "and")


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or f'{noun}s'}"


def _joined(names: Iterable[str], word: str) -> str:
    *others, last = names
    return f"{', '.join(others)} {word} {last}" if others else last
