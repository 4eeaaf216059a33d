"""A place that values come from, and the way back from a value to its line."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from epconfig.errors import Finding

KeyPath = tuple[str, ...]

BLANK = (None, "")
"""What stands under a YAML heading that has nothing under it, or null."""


def is_table(value: object) -> bool:
    """A heading with nothing under it is an empty table, not an order to drop the layers below."""
    return isinstance(value, Mapping) or value in BLANK


@dataclass(eq=False)
class Source:
    """A file, a variable or a `--set`."""

    name: str
    folder: str
    """Where its relative paths start."""
    data: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    """Mistakes that did not stop the reading."""

    def line_of(self, path: KeyPath) -> int | None:
        return None


@dataclass(frozen=True)
class Origin:
    """Where one value was written."""

    source: Source
    path: KeyPath = ()
    """The keys that lead to it, as they were typed."""
    env: str | None = None

    @property
    def line(self) -> int | None:
        return self.source.line_of(self.path)

    def child(self, *keys: str) -> "Origin":
        return Origin(self.source, (*self.path, *keys), self.env)

    def stamp(self, finding: Finding) -> Finding:
        return replace(finding, file=self.source.name, line=self.line, env=self.env)
