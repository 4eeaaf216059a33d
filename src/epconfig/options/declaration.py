"""What is declared about an option besides its kind of value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from epconfig.codes import Code
from epconfig.options.kinds import Address, Boolean, Items, Kind, Location, Role, Size, Whole
from epconfig.options.releases import OLDEST, Release

Mark = TypeVar("Mark")


@dataclass(frozen=True)
class Since:
    """The first release that has the option or, with `value`, that value of it."""

    version: str
    value: object = None
    ignored_before: bool = False
    """Earlier releases pass over it, where most providers refuse a key that they do not know."""


@dataclass(frozen=True)
class Until:
    """The last release that has the option."""

    version: str
    instead: str | None = None
    ignored_after: bool = False


@dataclass(frozen=True)
class IgnoredFrom:
    """The first release that accepts the option and does nothing with it."""

    version: str


@dataclass(frozen=True)
class RelativeOnlyBefore:
    """Releases before this one can refuse an absolute path here."""

    version: str
    when: str


class Needs:
    """The option acts only while at least one of these options of its table is on."""

    def __init__(self, *any_of: str) -> None:
        self.any_of = any_of


class Overrides:
    """While the option is set, these of its table do nothing. With none named, all the others."""

    def __init__(self, *names: str) -> None:
        self.names = names


@dataclass(frozen=True)
class Excludes:
    """The option and this one of its table cannot both be on."""

    other: str


@dataclass(frozen=True)
class Requires:
    """Creation fails if the option is on while this one of its table is not."""

    other: str


@dataclass(frozen=True)
class NotInThePlugin:
    """Only the provider that is built in reads the option. Its plugin may have a property of load_config for it."""

    property: str | None = None


class HoldsPaths:
    """Text that may have paths inside it, which are sent as written."""


class NamesTensors:
    """The option would make creation fail with any model but its own."""


class FixesShapes:
    """The switch that keeps a provider to nodes whose shapes are fixed."""


@dataclass(frozen=True)
class UnlessOff:
    """The option does nothing once this one of its table, which is on by default, is turned off."""

    switch: str


@dataclass(frozen=True)
class Caution:
    """A value that onnxruntime takes, but that is known to be slow, unsafe or idle."""

    value: object
    predicate: str
    hint: str = "remove it"
    code: Code = Code.SUSPICIOUS_VALUE


@dataclass(frozen=True)
class MemoryLimit:
    """A size in bytes, where people tend to write megabytes or gigabytes."""

    zero_lifts_it: bool = False


class Captures:
    """The switch that makes a provider record a run and replay it."""


class ProcessWide:
    """The option sets up a device that the process's sessions share, so only the first session's value counts."""


class LeavesTheGraph:
    """The option has no say in the optimized graph or a built engine, so one cache entry serves all its values."""


class Tunable:
    """The values that `tune` tries. The first is onnxruntime's default, and is tried only against another."""

    def __init__(self, *values: object, lowers_precision: bool = False, needs_threads: bool = False) -> None:
        self.values = values
        self.lowers_precision = lowers_precision
        self.needs_threads = needs_threads


class RelativeTo:
    """onnxruntime itself starts this path at the folder of the first of these options that is set.

    With `when`, it does so only while that option is on.
    """

    def __init__(self, *first_of: str, when: str | None = None) -> None:
        self.first_of = first_of
        self.when = when


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    described_by: str | Callable[[], str]
    """Reading every docstring from the source would be a tenth of the time that a validation takes."""
    marks: tuple[object, ...] = ()

    @property
    def description(self) -> str:
        return self.described_by if isinstance(self.described_by, str) else self.described_by()

    def mark(self, mark_type: type[Mark]) -> Mark | None:
        return next((mark for mark in self.marks if isinstance(mark, mark_type)), None)

    def all_marks(self, mark_type: type[Mark]) -> list[Mark]:
        return [mark for mark in self.marks if isinstance(mark, mark_type)]

    @property
    def since(self) -> Release:
        """The first release that has the option at all."""
        since = self.mark(Since)
        return Release.of(since.version) if since and since.value is None else OLDEST

    @property
    def location(self) -> Location | None:
        """The kind of the path or paths that the option holds, if it holds any."""
        kind = self.kind.item if isinstance(self.kind, Items) else self.kind
        return kind if isinstance(kind, Location) else None

    @property
    def names_a_library(self) -> bool:
        return bool(self.location and self.location.role is Role.LOADS)


LOSSY_SWITCH = Tunable(False, True, lowers_precision=True)

Flag = Annotated[bool | None, Boolean()]
RunFlag = Annotated[Flag, LeavesTheGraph()]
Count = Annotated[int | None, Whole()]
Bytes = Annotated[int | None, Size()]
Pointer = Annotated[int | None, Address()]
