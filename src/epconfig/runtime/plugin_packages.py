"""Installed packages that hold a plugin. By convention, each has get_library_path() and get_ep_names()."""

import pkgutil
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from epconfig.config.provenance import log
from epconfig.config.schema import PROVIDERS
from epconfig.options.provider import StringConfigProviderOptions, supply_of

_PREFIX = "onnxruntime_ep_"


def module_for(provider: StringConfigProviderOptions | type[StringConfigProviderOptions]) -> str | None:
    if declared := supply_of(provider).plugin:
        return declared if find_spec(declared) else None
    return undeclared_plugins().get(provider.provider)


def undeclared_plugins() -> dict[str, str]:
    """The module of each, by its provider's full name."""
    return _search(tuple(sys.path))


@cache
def _search(folders: tuple[str, ...]) -> dict[str, str]:
    # Importing a plugin's package can load hundreds of megabytes, so one whose provider we know is left alone.
    declared = {supply_of(kind).plugin for kind in PROVIDERS.values()}
    modules: dict[str, str] = {}
    for _, module, _ in pkgutil.iter_modules(folders):
        if module.startswith(_PREFIX) and module not in declared:
            try:
                modules = dict.fromkeys(import_module(module).get_ep_names(), module) | modules
            except Exception as failure:
                log.warning("the plugin package %s cannot be used: %r", module, failure)
    return modules
