"""A setup with some keys changed. The one that is given stays as it is."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from epconfig.config.settings import Setting
from epconfig.config.setup import PLUGINS, Setup
from epconfig.options.declaration import NamesTensors
from epconfig.options.entries import TIED_TO_THE_MODEL
from epconfig.options.provider import short_name
from epconfig.options.table import AnyTable, build, given

_GROUPS = ("entries", "unchecked")


def without(setup: Setup, keys: Collection[str]) -> Setup:
    return with_values(setup, dict.fromkeys(keys))


def for_any_model(setup: Setup) -> Setup:
    """Without what would make creation fail with a model that is not its own."""
    keys = [setting.key for setting in setup.settings() if setting.option.mark(NamesTensors)]
    return without(setup, [*keys, *(f"session.{name}" for name in TIED_TO_THE_MODEL)])


def with_values(setup: Setup, values: Mapping[str, object]) -> Setup:
    """By dotted key, which stands for its option in either form, checked or unchecked. None unsets it."""
    return replace(
        setup,
        providers=tuple(_edited(table, short_name(table), values) for table in setup.providers),
        session=_edited(setup.session, "session", values),
        plugins={name: _edited(table, f"{PLUGINS}.{name}", values) for name, table in setup.plugins.items()},
        shapes={} if "shapes" in values else setup.shapes,
    )


def with_absolute_paths(setup: Setup) -> Setup:
    """For a process with another working directory. A file's paths are absolute already, but not those set in code."""
    anchored = {each.key: _absolute_value(each) for each in setup.settings() if each.starts_at_its_layer}
    model, cache_dir = (path and _absolute(path) for path in (setup.model, setup.cache_dir))
    return replace(with_values(setup, anchored), model=model, cache_dir=cache_dir)


def _absolute_value(setting: Setting) -> object:
    loads = setting.option.names_a_library
    # A library with no folder is looked up by the system.
    return setting.with_paths(lambda path: path if loads and not os.path.dirname(path) else _absolute(path))


def _absolute(path: str) -> str:
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)  # abspath would drop a prefix's last slash.


def _edited(table: AnyTable, prefix: str, changes: Mapping[str, object]) -> AnyTable:
    keys = [match for key in changes if (match := re.fullmatch(rf"{prefix}\.(?:({'|'.join(_GROUPS)})\.)?(.+)", key))]
    if not keys:
        return table
    values = given(table)
    values |= {group: dict(values[group]) for group in _GROUPS if group in values}
    for key in keys:
        group, name = key.groups()
        for holder in (values, *(values.get(each, {}) for each in _GROUPS)):
            holder.pop(name, None)
        if changes[key.string] is not None:
            (values.setdefault(group, {}) if group else values)[name] = changes[key.string]
    return build(type(table), values)
