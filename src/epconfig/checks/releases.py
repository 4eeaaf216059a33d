"""Settings that a release of onnxruntime does not have."""

import os
from collections.abc import Iterator, Sequence

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, warning
from epconfig.options.declaration import IgnoredFrom, RelativeOnlyBefore, Since, Until
from epconfig.options.entries import LONGEST_KEY, LONGEST_VALUE
from epconfig.options.kinds import shown
from epconfig.options.provider import short_name, supply_of
from epconfig.options.releases import Release
from epconfig.options.session import native_entries
from epconfig.options.supply import FIRST_WITH_PLUGINS

_ALWAYS_FIXES_DIMENSIONS = Release(1, 23)


def check_releases(setup: Setup, releases: Sequence[Release], *, unlisted: bool = True) -> Iterator[Finding]:
    oldest, newest = min(releases), max(releases)
    yield from _providers(setup, oldest, newest)
    yield from _entry_lengths(setup, oldest)
    yield from _unoptimized_free_dimensions(setup, oldest)
    for setting in setup.settings(unlisted=unlisted):
        since, until, ignored = (
            setting.option.mark(Since),
            setting.option.mark(Until),
            setting.option.mark(IgnoredFrom),
        )
        if not setting.checked:
            continue
        if since and since.value in (None, setting.value) and oldest < Release.of(since.version):
            value = "" if since.value is None else f"= {shown(setting.value)} "
            hint = f"remove it, or use onnxruntime {since.version} or later"
            is_ignored = since.ignored_before or "entries" in setting.path
            yield _lacked(setting.key, f"{value}came in onnxruntime {since.version}; {oldest}", is_ignored, hint)
        if until and newest > Release.of(until.version):
            hint = f"{f'use {until.instead}' if until.instead else 'remove it'}, or {_pinning(until.version)}"
            yield _lacked(setting.key, f"went after onnxruntime {until.version}; {newest}", until.ignored_after, hint)
        relative = setting.option.mark(RelativeOnlyBefore)
        if relative and oldest < Release.of(relative.version) and os.path.isabs(setting.value):
            predicate = f"is sent as an absolute path, which onnxruntime {oldest} refuses when {relative.when}"
            hint = f"give it under unchecked, relative to the working directory, or use {relative.version} or later"
            yield warning(Code.UNSUPPORTED_RELEASE, setting.key, predicate, hint)
        if ignored and newest >= Release.of(ignored.version):
            predicate = f"does nothing from onnxruntime {ignored.version} on"
            yield warning(Code.IGNORED_OPTION, setting.key, predicate, "remove it")


def _lacked(key: str, start: str, is_ignored: bool, hint: str) -> Finding:
    predicate = f"{start} {'ignores' if is_ignored else 'refuses'} it"
    return (warning if is_ignored else error)(Code.UNSUPPORTED_RELEASE, key, predicate, hint)


def _pinning(last: object) -> str:
    return f'set onnxruntime = "{last}"'


def _providers(setup: Setup, oldest: Release, newest: Release) -> Iterator[Finding]:
    for provider in setup.providers:
        name, supply = short_name(provider), supply_of(provider)
        first = max(supply.first, FIRST_WITH_PLUGINS) if setup.plugin_of(provider)[1].library else supply.first
        if oldest < first:
            lacking, hint = oldest, f"use onnxruntime {first} or later"
        elif newest > supply.last:
            lacking, hint = newest, f"{supply.advice} and {_pinning(supply.last)}"
        else:
            continue
        is_skipped = setup.may_skip(name)
        predicate = f"lists {name}, which onnxruntime {lacking} cannot load" + ", so it is always skipped" * is_skipped
        yield (warning if is_skipped else error)(Code.UNSUPPORTED_RELEASE, "providers", predicate, hint)


def _entry_lengths(setup: Setup, oldest: Release) -> Iterator[Finding]:
    for name, value in native_entries(setup.session).items():
        for part, text, ceiling in (("key", name, LONGEST_KEY), ("value", value, LONGEST_VALUE)):
            if (length := len(text.encode())) > ceiling.at(oldest):
                predicate = (
                    f"has a {part} of {length} bytes; onnxruntime {oldest} refuses one over {ceiling.at(oldest)}"
                )
                hint = f"shorten it, or use onnxruntime {ceiling.first_with(length)} or later"
                yield error(Code.UNSUPPORTED_RELEASE, setup.entry_key(name), predicate, hint)


def _unoptimized_free_dimensions(setup: Setup, oldest: Release) -> Iterator[Finding]:
    if setup.session.graph_optimization_level == "disabled" and oldest < _ALWAYS_FIXES_DIMENSIONS:
        for name in ("free_dimensions", "free_dimension_denotations"):
            if getattr(setup.session, name):
                predicate = f"is ignored by onnxruntime {oldest} while graph_optimization_level is disabled"
                hint = f'use the level "basic", or onnxruntime {_ALWAYS_FIXES_DIMENSIONS} or later'
                yield warning(Code.UNSUPPORTED_RELEASE, f"session.{name}", predicate, hint)
