"""Options that several commands take."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from epconfig.config.limits import DEFAULT_TIMEOUT

Command = TypeVar("Command", bound=Callable[..., None])


def pairs(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for written in values:
        name, equals, value = written.partition("=")
        if not equals or not name.strip():
            raise click.BadParameter(f"{written!r} is not of the form {parameter.metavar}")
        parsed.pop(name.strip(), None)  # The last one wins, and so must come last.
        parsed[name.strip()] = value.strip()
    return parsed


def format_option(*formats: str) -> Callable[[Command], Command]:
    """The first format is the default."""
    return click.option(
        "--format", "output_format", type=click.Choice(formats, case_sensitive=False), default=formats[0]
    )


def timeout_option(job: str) -> Callable[[Command], Command]:
    return click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.FloatRange(0, 86400, min_open=True),
        default=DEFAULT_TIMEOUT,
        help=f"Time allowed for {job}. Default: {DEFAULT_TIMEOUT}.",
    )


env_option = click.option("--env", metavar="NAME", help="Lay [env.NAME] over the file. Default: $EPCONFIG_ENV.")
set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    callback=pairs,
    help="Override one value, as in cuda.device_id=1. Repeatable.",
)
