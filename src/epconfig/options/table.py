"""The base of every table of settings: a pydantic model that reads keys loosely and raises only ConfigError."""

import ast
import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from epconfig.codes import Code
from epconfig.errors import ConfigError, Finding, Refusals, error, under
from epconfig.options.declaration import Option
from epconfig.options.kinds import Kind, Text, refusal, shown
from epconfig.options.names import fold, suggest

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)

AnyTable = TypeVar("AnyTable", bound="Table")

# A suggestion costs far more than reading a key, and nobody reads this many.
MOST_SUGGESTIONS = 100
MOST_PROVIDERS = 64


class _TableType(ModelMetaclass):
    # pydantic calls a custom __init__ for nested tables too, which would collapse their errors into one.
    if not TYPE_CHECKING:

        def __call__(cls, /, *positional, **values):
            if len(positional) > len(cls._positional) or values.keys() & cls._positional[: len(positional)]:
                raise TypeError(f"{cls.__name__}() takes its options by name, each once")
            return build(cls, dict(zip(cls._positional, positional, strict=False)) | values)


class Table(BaseModel, metaclass=_TableType):
    model_config = ConfigDict(defer_build=True)

    _positional: ClassVar[tuple[str, ...]] = ()
    _noun: ClassVar[str] = "a known key"

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, written: Any, validate_fields: Callable[[Any], Any]) -> Any:
        return cls._read(written, validate_fields)

    @classmethod
    def _read(cls, written: Any, validate_fields: Callable[[Any], Any]) -> Any:
        if isinstance(written, cls):
            return written._copy()
        if not isinstance(written, Mapping):
            raise refusal(f"must be a table, not {shown(written)}")
        values: dict[str, Any] = {}
        findings = Refusals()
        for key, value in written.items():
            name = option_name(cls, str(key))
            if name is None:
                findings.append(cls._unknown(str(key), with_hint=len(findings) < MOST_SUGGESTIONS))
            elif name in values:
                findings.append(duplicate(name))
            else:
                values[name] = value
        values = {name: value for name, value in values.items() if value is not None}
        findings += cls._clashes(values)
        undeclared = [name for name in values if name not in options_of(cls)]
        if len(undeclared) > MOST_PROVIDERS:
            raise too_many_providers()
        further = {name: findings.parse(name, option_of(cls, name).kind.parse, values.pop(name)) for name in undeclared}
        try:
            table = validate_fields(values)
        except ValidationError as invalid:
            raise ConfigError(findings + _findings_in(invalid)) from None
        except ConfigError as refused:
            raise ConfigError(findings + refused.findings) from None
        findings.raise_any()
        if further:
            table.__pydantic_extra__.update(further)
        table._remember(values)
        return table

    @classmethod
    def _further_option(cls, key: str) -> Option | None:
        """The option that `key` spells, of those that no field declares. Its table must allow pydantic's extras."""
        return None

    @classmethod
    def _unknown(cls, key: str, *, with_hint: bool) -> Finding:
        hint = suggest(key, options_of(cls)) if with_hint else None
        return error(Code.UNKNOWN_OPTION, key, f"is not {cls._noun}", hint)

    @classmethod
    def _clashes(cls, values: Mapping[str, Any]) -> list[Finding]:
        """Keys that are set twice by different routes."""
        return []

    @classmethod
    def _other_names(cls) -> tuple[str, ...]:
        """What the table may be called besides the name of its field."""
        return ()

    def _remember(self, values: Mapping[str, Any]) -> None:
        """Called with the values that were just set."""

    def _copy(self: AnyTable) -> AnyTable:
        # Built again from its values, which also catches a list or dict that was edited in place.
        return build(type(self), given(self))

    def _given_names(self) -> list[str]:
        chosen, defaults = self.model_fields_set, _defaults(type(self))
        return [
            name
            for name, value in self.__dict__.items()
            if value is not None and (name in chosen or value != defaults[name])
        ]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            assign(self, {name: value})

    def __delattr__(self, name: str) -> None:
        setattr(self, name, None)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Table) or type(self) is not type(other):
            return False
        return (self.__dict__, self.model_extra) == (other.__dict__, other.model_extra)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter(given(self).items())


@dataclass(frozen=True)
class Section(Kind):
    """A table inside another."""

    table: type[Table]

    def parse(self, value: Any) -> Table:
        return build(self.table, value)

    def describe(self) -> str:
        return "a table"


@dataclass(frozen=True)
class Named(Kind):
    """A table whose keys are not ours, and so stay exact: tensor names, entry keys."""

    item: Kind

    def parse(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise refusal(f"must be a table, not {shown(value)}")
        parsed: dict[str, Any] = {}
        refusals = Refusals()
        for parts, written in self.flatten(value):
            if (name := ".".join(parts)) in parsed:
                refusals.append(duplicate(name))
            parse = partial(self._parse_named, name, with_hint=len(refusals) < MOST_SUGGESTIONS)
            parsed[name] = refusals.parse(name, parse, written)
        refusals.raise_any()
        return {name: item for name, item in parsed.items() if item is not None}

    def _parse_named(self, name: str, value: Any, *, with_hint: bool) -> Any:
        if not name:
            raise refusal("has an empty name")
        return self.parse_item(Text().parse(name), value, with_hint=with_hint)

    def describe(self) -> str:
        return f"a table whose keys stay exactly as typed; each value is {self.item.describe()}"

    def parse_item(self, name: str, value: Any, *, with_hint: bool) -> Any:
        return None if value is None else self.item.parse(value)

    def flatten(self, table: Mapping[Any, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
        """Undo the nesting that TOML makes of a name with dots and no quotes."""
        for key, value in table.items():
            nested = isinstance(value, Mapping) and bool(value)
            if nested and isinstance(self.item, Section):
                nested = all(isinstance(inner, Mapping) for inner in value.values())
            if nested:
                yield from self.flatten(value, (*prefix, str(key)))
            else:
                yield (*prefix, str(key)), value


class Nested(Text):
    """Tables of any depth, which onnxruntime takes as one JSON text. Layers merge them, in either form."""

    def as_table(self, value: Any) -> Mapping[str, Any] | None:
        try:
            value = json.loads(value, object_pairs_hook=unique_keys) if isinstance(value, str) else value
        except ConfigError as repeated:
            [first, *_] = repeated.findings
            raise refusal(f"sets {shown(first.key)} twice", first.hint, Code.DUPLICATE_KEY) from None
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, Mapping) else None


def duplicate(key: str) -> Finding:
    return error(Code.DUPLICATE_KEY, key, "is set twice", "keep one of the two")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for JSON, whose parser would keep a repeated key's last value."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ConfigError(map(duplicate, repeated))
    return dict(pairs)


def too_many_providers() -> ConfigError:
    return refusal(f"names more than {MOST_PROVIDERS} providers", code=Code.LIMIT_EXCEEDED)


def _missing(key: str) -> Finding:
    return error(Code.MISSING_KEY, key, "is missing")


@cache
def options_of(table: type[Table]) -> dict[str, Option]:
    """Every option that a table declares."""
    options = {}
    for name, field in table.model_fields.items():
        kinds = [mark for mark in field.metadata if isinstance(mark, Kind)]
        kind = kinds[-1] if kinds else Section(field.annotation)  # type: ignore[arg-type]
        options[name] = Option(name, kind, partial(_description, table, name), tuple(field.metadata))
    return options


def _description(table: type[Table], name: str) -> str:
    """The docstring under the field, or else that of the table which it holds."""
    kind = options_of(table)[name].kind
    owner = next(base for base in table.__mro__ if name in inspect.get_annotations(base))
    text = _docstrings(owner).get(name) or (kind.table.__doc__ if isinstance(kind, Section) else None)
    return " ".join((text or "").split())


@cache
def _docstrings(table: type) -> dict[str, str]:
    docstrings = {}
    with suppress(OSError):  # An application may ship without source.
        for statements in pairwise(ast.parse(inspect.getsource(table)).body[0].body):  # type: ignore[attr-defined]
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = text
    return docstrings


@cache
def _spellings(table: type[Table]) -> dict[str, str]:
    spellings = {}
    for name, option in options_of(table).items():
        others = option.kind.table._other_names() if isinstance(option.kind, Section) else ()
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
        spellings.update(dict.fromkeys(map(fold, (name, snake_case, *others)), name))
    return spellings


@cache
def _defaults(table: type[Table]) -> dict[str, Any]:
    return {name: _default(field) for name, field in table.model_fields.items()}


def _default(field: Any) -> Any:
    factory = field.default_factory
    if isinstance(factory, _TableType):
        return _blank(factory)
    return factory() if factory else field.default


def _blank(table: Any) -> Any:
    """A config has a table for every provider, and fills few of them. Copying one is far quicker than building it."""
    model, containers = _model_of(table)
    blank = model.__copy__()
    blank.__dict__.update((name, factory()) for name, factory in containers)
    return blank


@cache
def _model_of(table: type[Table]) -> tuple[Table, list[tuple[str, Any]]]:
    fields = table.model_fields.items()
    return table(), [(name, field.default_factory) for name, field in fields if field.default_factory]


def option_name(table: type[Table], key: str) -> str | None:
    """The declared name that `key` is a spelling of."""
    spellings = _spellings(table)
    if name := spellings.get(key) or spellings.get(fold(key)):
        return name
    further = table._further_option(key)
    return further.name if further else None


def option_of(table: type[Table], name: str) -> Option:
    """`name` is one that option_name() gave."""
    return options_of(table).get(name) or table._further_option(name) or options_of(table)[name]


def given(table: Table) -> dict[str, Any]:
    """The values that were set, as against those left to onnxruntime."""
    return {name: table.__dict__[name] for name in table._given_names()} | (table.__pydantic_extra__ or {})


def flattened(table: Table | Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that was set, by dotted key."""
    for name, value in (given(table) if isinstance(table, Table) else table).items():
        if isinstance(value, Table | Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value.copy() if isinstance(value, list) else value


def build(table: type[AnyTable], values: object) -> AnyTable:
    """A new table from a mapping, or an independent copy of another table."""
    # Kinds do all the checking of our own tables, and having pydantic compile them takes longer than a cached start.
    if table.__module__.startswith("epconfig."):
        built: AnyTable = table._read(values, partial(_parsed, table))
        return built
    try:
        return table.model_validate(values)
    except ValidationError as invalid:
        raise ConfigError(_findings_in(invalid)) from None


def _parsed(table: type[AnyTable], values: Mapping[str, Any]) -> AnyTable:
    fields, refusals = {}, Refusals()
    for name, field in table.model_fields.items():
        if name in values:
            fields[name] = refusals.parse(name, options_of(table)[name].kind.parse, values[name])
        elif field.is_required():
            refusals.append(_missing(name))
        else:
            fields[name] = _default(field)
    refusals.raise_any()
    return table.model_construct(set(values), **fields)


def assign(table: Table, changes: Mapping[str, Any]) -> None:
    """Set all of `changes`, or raise and set none. None unsets an option."""
    changes = {option_name(type(table), key) or key: value for key, value in changes.items()}
    candidate = build(type(table), given(table) | changes)
    object.__setattr__(table, "__pydantic_extra__", candidate.__pydantic_extra__)
    for name in changes.keys() & candidate.__dict__.keys():
        table.__dict__[name] = candidate.__dict__[name]
        table.model_fields_set.discard(name)
    table.model_fields_set.update(changes.keys() & candidate.model_fields_set)
    table._remember(changes)


def _findings_in(invalid: ValidationError) -> list[Finding]:
    findings = []
    for problem in invalid.errors(include_url=False, include_input=False):
        key = ".".join(map(str, problem["loc"]))
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, ConfigError):
            findings += under(key, cause.findings)
        elif problem["type"] == "missing":
            findings.append(_missing(key))
        else:
            findings.append(error(Code.INVALID_VALUE, key, f"is not valid: {problem['msg']}"))
    return findings
