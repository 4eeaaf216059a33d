"""How a format declares a setting once, for both directions."""

from collections.abc import Mapping
from typing import NamedTuple

SESSION = "session"
ENTRIES = "session.entries"
ENTRY_GROUPS = ("entries", "unchecked")
"""The two tables of a session that onnxruntime gets as one."""


class Slot(NamedTuple):
    """The setting that another tool's flag or parameter stands for."""

    table: str
    """Dotted. Empty for the top level."""
    name: str
    words: Mapping[str, str] | None = None
    """The tool's words for values, each with ours. None where it takes ours."""


def numbered(*names: str) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(names)}


def dotted(table: str, name: str) -> str:
    return f"{table}.{name}" if table else name


CUDNN_SEARCH = Slot("cuda", "cudnn_conv_algo_search", numbered("EXHAUSTIVE", "HEURISTIC", "DEFAULT"))
CUSTOM_OPS = Slot(SESSION, "custom_op_libraries")
