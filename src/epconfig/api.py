"""The three calls that start from a file."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from epconfig.checks.files import overwrites
from epconfig.checks.survey import Survey, survey
from epconfig.checks.validation import check_layers
from epconfig.config.limits import DEFAULT_TIMEOUT
from epconfig.config.overrides import chosen_env, from_overrides, from_variables
from epconfig.config.schema import SessionConfig
from epconfig.config.setup import Setup
from epconfig.config.stack import override_layers, read_stack
from epconfig.errors import Finding
from epconfig.model.data import ModelLike
from epconfig.options.table import flattened
from epconfig.runtime.factory import SessionFactory

if TYPE_CHECKING:
    from epconfig.runtime.session import Session

PathLike = str | os.PathLike[str]


def load(path: PathLike, *, env: str | None = None, overrides: Mapping[str, object] | None = None) -> SessionConfig:
    """Read a config through all its layers. Raises ConfigError with every error at once, and logs the warnings.

    `overrides` is the top layer, by dotted key: `{"cuda.device_id": 1}`.
    """
    stack = read_stack(os.fspath(path))
    layers = stack.layers(chosen_env(env))
    above = override_layers([*from_variables(os.environ), *from_overrides(overrides or {})])
    resolved = check_layers(stack, layers + above)
    setup = resolved.setup
    setup.provenance.enforce([*resolved.findings, *overwrites(setup, setup.model, None)])
    setup.provenance.values = dict(flattened(resolved.config))
    return resolved.config


def create_session(
    path: PathLike,
    model: ModelLike | None = None,
    *,
    env: str | None = None,
    overrides: Mapping[str, object] | None = None,
) -> "Session":
    """Load a config and create its session, for `model` or else for the config's own."""
    return SessionFactory._of_checked(Setup.of(load(path, env=env, overrides=overrides))).create(model)


def validate(
    *paths: PathLike,
    model: PathLike | None = None,
    onnxruntime: str | None = None,
    dry_run: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[Finding]:
    """Check files and folders: the base and every environment. It needs no onnxruntime, and reads no variable.

    `dry_run` also creates each session in a child process, which gets `timeout` seconds.
    """
    return check_paths(paths, model, onnxruntime, timeout if dry_run else None).findings


def check_paths(
    paths: Sequence[PathLike],
    model: PathLike | None,
    onnxruntime: str | None,
    dry_run_timeout: float | None,
    ignored: Collection[str] = (),
) -> Survey:
    arguments = ([os.fspath(path) for path in paths], None if model is None else os.fspath(model), onnxruntime, ignored)
    if dry_run_timeout is None:
        return survey(*arguments)
    from epconfig.runtime.dryrun.runner import DryRunner

    with DryRunner(dry_run_timeout) as dry_run:
        return survey(*arguments, dry_run)
