"""Where each value of a config came from, so that later findings can still name the line."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from epconfig.config.source import Origin
from epconfig.errors import ConfigError, Finding

log = logging.getLogger("epconfig")


@dataclass
class Provenance:
    origins: dict[str, Origin] = field(default_factory=dict)
    """By dotted key. The empty key stands for the file itself."""
    values: dict[str, Any] = field(default_factory=dict)
    """What each of those keys held when it was loaded."""
    edited: frozenset[str] = frozenset()
    """Keys that code has set since, which no line accounts for."""
    tables_for_others: set[str] = field(default_factory=set)
    _logged: set[tuple[str, str]] = field(default_factory=set)

    def after_edits(self, values: Mapping[str, Any]) -> "Provenance":
        edited = frozenset(key for key, value in values.items() if self.values.get(key) != value)
        return replace(self, edited=edited)

    def locate(self, finding: Finding, otherwise: str = "") -> Finding:
        """The finding, at the line of its key, or of the nearest table around it, or of the key `otherwise`."""
        if finding.file or not self.origins or finding.key in self.edited:
            return finding
        key = finding.key
        while key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key or otherwise, self.origins[""]).stamp(finding)

    def failure(self, *findings: Finding) -> ConfigError:
        return ConfigError(map(self.locate, findings))

    def enforce(self, findings: Iterable[Finding]) -> None:
        """Raise all the errors at once. Log each warning once, though loading and creating both find it."""
        findings = list(findings)
        if errors := [found for found in findings if found.severity == "error"]:
            raise self.failure(*errors)
        for found in findings:
            if found.severity == "warning" and (found.code, found.message) not in self._logged:
                self._logged.add((found.code, found.message))
                log.warning("%s", self.locate(found))
