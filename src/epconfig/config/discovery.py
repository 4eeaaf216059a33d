"""Finding the configs in a folder."""

import os
import re
from collections.abc import Callable, Iterator

from epconfig.config.files import SUFFIXES, read_text
from epconfig.config.schema import PROVIDERS
from epconfig.config.source import Source
from epconfig.errors import Code, ConfigError
from epconfig.options.names import fold, suggest


def files_under(folder: str) -> Iterator[str]:
    """TOML and YAML files, leaving out hidden folders and installed packages."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".")
            and name != "node_modules"
            and not os.path.exists(os.path.join(parent, name, "pyvenv.cfg"))
        )
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES):
                yield os.path.normpath(os.path.join(parent, name))


def is_ours(path: str, read: Callable[[str], Source]) -> bool:
    """False only for a valid file with no trace of a config. One with a misspelt `providers` must still be checked."""
    try:
        source = read(path)
    except ConfigError as refused:
        if refused.findings[0].code != Code.UNSUPPORTED_YAML.value:
            return True
        return any(map(_resembles_providers, re.findall(r"(?m)^[\"']?([\w-]+)", read_text(path))))
    keys = {fold(key): value for key, value in source.data.items()}
    envs = keys["env"].values() if isinstance(keys.get("env"), dict) else ()
    tables = [keys, *(env for env in envs if isinstance(env, dict))]
    return (
        str(keys.get("extends")).lower().endswith(SUFFIXES)
        or any(isinstance(keys.get(name), dict) for name in PROVIDERS)
        or any(_resembles_providers(key) for table in tables for key in table)
    )


def _resembles_providers(key: str) -> bool:
    return suggest(key, ["providers"], cutoff=0.8) is not None
