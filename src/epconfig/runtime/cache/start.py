"""What the two kinds of start from a cache share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from epconfig.config.provenance import log
from epconfig.errors import EpconfigError
from epconfig.model.inspection import Inspection
from epconfig.runtime.cache.store import Entry
from epconfig.runtime.fallback import Selection
from epconfig.runtime.report import CacheReport
from epconfig.runtime.session import Session

Start = Callable[[Selection, Inspection], Session]
"""Creates a session, and knows nothing of the cache."""


@dataclass
class Setback(Exception):
    """The cache cannot serve this start. Only a normal start that succeeds shows that the cache is to blame."""

    reason: str
    status: Literal["miss", "unused"] = "miss"
    suspects: tuple[Entry, ...] = ()

    @classmethod
    def of(cls, doing: str, failure: OSError | EpconfigError, *suspects: Entry) -> "Setback":
        cause = getattr(failure, "strerror", None) or str(failure)
        return cls(f"{doing}: {cause}", "miss", suspects)


def hit(entry: Entry, reason: str) -> CacheReport:
    entry.touch()
    return CacheReport("hit", reason, str(entry.folder))


def rebuilding(entry: Entry, reason: str) -> str:
    log.warning("cache_dir: %s, so %s is built again", reason, entry.folder)
    return reason
