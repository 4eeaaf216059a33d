"""A setup with some keys changed. The one that is given stays as it is."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from epconfig.config.setup import Setup
from epconfig.options.provider import short_name
from epconfig.options.table import AnyTable, build, given

_GROUPS = ("entries", "unchecked")


def without(setup: Setup, keys: Collection[str]) -> Setup:
    return with_values(setup, dict.fromkeys(keys))


def with_values(setup: Setup, values: Mapping[str, object]) -> Setup:
    """By dotted key, which stands for its option in either form, checked or unchecked. None unsets it."""
    return replace(
        setup,
        providers=tuple(_edited(table, short_name(table), values) for table in setup.providers),
        session=_edited(setup.session, "session", values),
        shapes={} if "shapes" in values else setup.shapes,
    )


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
