"""A number of threads, which may be left to the machine that the session is created on."""

from dataclasses import dataclass
from typing import Any

from epconfig.errors import ConfigError
from epconfig.options.kinds import Whole, refusal, shown
from epconfig.options.names import fold
from epconfig.options.table import Table, given, options_of

AUTO = "auto"
MOST_THREADS = 1024  # Creating a session with 2000 hangs.


@dataclass(frozen=True)
class ThreadCount(Whole):
    maximum: int = MOST_THREADS

    def parse(self, value: Any) -> Any:
        return AUTO if isinstance(value, str) and fold(value) == AUTO else super().parse(value)

    def describe(self) -> str:
        return f"{AUTO}, or {super().describe()}"

    def _unreadable(self, value: object) -> ConfigError:
        return refusal(f"must be a whole number or {AUTO}, not {shown(value)}")


def automatic(table: Table) -> list[str]:
    """The names of the thread counts that are left to the machine."""
    options = options_of(type(table))
    return [
        name for name, value in given(table).items() if value == AUTO and isinstance(options[name].kind, ThreadCount)
    ]
