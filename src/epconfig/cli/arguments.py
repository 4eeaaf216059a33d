"""Options that several commands take."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from epconfig.config.limits import DEFAULT_TIMEOUT
from epconfig.errors import ConfigError
from epconfig.options.kinds import Kind

Command = TypeVar("Command", bound=Callable[..., None])


class Positive(click.FloatRange):
    def __init__(self, name: str, most: float, *, or_zero: bool = False) -> None:
        super().__init__(0, most, min_open=not or_zero)
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):  # It would pass every limit.
            self.fail(f"{value} is not a number.", param, ctx)
        return number


SECONDS = Positive("seconds", 86400)


def _pairs(parameter: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for written in values:
        name, equals, value = written.partition("=")
        if not equals or not name.strip():
            raise click.BadParameter(f"{written!r} is not of the form {parameter.metavar}")
        parsed.pop(name.strip(), None)  # The last one wins, and so must come last.
        parsed[name.strip()] = value.strip()
    return parsed


def parsed_as(kind: Kind) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    """A callback that reads a value as a config file does."""

    def parse(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
        try:
            return None if value is None else kind.parse(value)
        except ConfigError as refused:
            [found, *_] = refused.findings
            raise click.BadParameter(f"it {found.message}" + (f": {found.hint}" if found.hint else "")) from None

    return parse


def pairs_option(
    flag: str, name: str, metavar: str, help: str, kind: Kind | None = None
) -> Callable[[Command], Command]:
    """A repeatable NAME=VALUE. With no kind, the values stay text."""

    def parse(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, Any]:
        written = _pairs(parameter, values)
        return {key: parsed_as(kind)(context, parameter, text) if kind else text for key, text in written.items()}

    return click.option(flag, name, metavar=metavar, multiple=True, callback=parse, help=help)


def format_option(*formats: str) -> Callable[[Command], Command]:
    """The first format is the default."""
    return click.option(
        "--format", "output_format", type=click.Choice(formats, case_sensitive=False), default=formats[0]
    )


def timeout_option(job: str) -> Callable[[Command], Command]:
    return click.option(
        "--timeout",
        type=SECONDS,
        default=DEFAULT_TIMEOUT,
        help=f"Time allowed for {job}. Default: {DEFAULT_TIMEOUT}.",
    )


model_option = click.option("--model", metavar="FILE", help="Run this model, not the config's own.")
input_option = pairs_option(
    "--input", "inputs", "NAME=FILE.npy", "One of the model's inputs. Repeatable; those not given are generated."
)
env_option = click.option("--env", metavar="NAME", help="Lay [env.NAME] over the file. Default: $EPCONFIG_ENV.")
set_option = pairs_option("--set", "overrides", "KEY=VALUE", "Override one value, as in cuda.device_id=1. Repeatable.")
