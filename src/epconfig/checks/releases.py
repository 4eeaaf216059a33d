"""Settings that a release of onnxruntime does not have."""

import os
from collections.abc import Iterator, Sequence

from epconfig.config.setup import Setup
from epconfig.errors import Code, Finding, error, warning
from epconfig.options.declaration import IgnoredFrom, RelativeOnlyBefore, Since
from epconfig.options.kinds import shown
from epconfig.options.releases import Release


def check_releases(setup: Setup, releases: Sequence[Release], *, unlisted: bool = True) -> Iterator[Finding]:
    oldest, newest = min(releases), max(releases)
    for setting in setup.settings(unlisted=unlisted):
        since, ignored = setting.option.mark(Since), setting.option.mark(IgnoredFrom)
        if not setting.checked:
            continue
        if since and since.value in (None, setting.value) and oldest < Release.of(since.version):
            value = "" if since.value is None else f"= {shown(setting.value)} "
            is_entry = "entries" in setting.path
            predicate = (
                f"{value}came in onnxruntime {since.version}; {oldest} {'ignores' if is_entry else 'refuses'} it"
            )
            hint = f"remove it, or use onnxruntime {since.version} or later"
            yield (warning if is_entry else error)(Code.UNSUPPORTED_RELEASE, setting.key, predicate, hint)
        relative = setting.option.mark(RelativeOnlyBefore)
        if relative and oldest < Release.of(relative.version) and os.path.isabs(setting.value):
            predicate = f"is sent as an absolute path, which onnxruntime {oldest} refuses when {relative.when}"
            hint = f"give it under unchecked, relative to the working directory, or use {relative.version} or later"
            yield warning(Code.UNSUPPORTED_RELEASE, setting.key, predicate, hint)
        if ignored and newest >= Release.of(ignored.version):
            predicate = f"does nothing from onnxruntime {ignored.version} on"
            yield warning(Code.IGNORED_OPTION, setting.key, predicate, "remove it")
