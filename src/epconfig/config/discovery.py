"""Finding the configs in a folder."""

import os
from collections.abc import Iterator

from epconfig.config.files import SUFFIXES
from epconfig.config.schema import PROVIDERS
from epconfig.config.source import Source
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


def is_ours(source: Source) -> bool:
    """False only for a file with no trace of a config. One with a misspelt `providers` must still be checked."""
    keys = {fold(key): value for key, value in source.data.items()}
    envs = keys["env"].values() if isinstance(keys.get("env"), dict) else ()
    tables = [keys, *(env for env in envs if isinstance(env, dict))]
    return (
        str(keys.get("extends")).lower().endswith(SUFFIXES)
        or any(isinstance(keys.get(name), dict) for name in PROVIDERS)
        or any(suggest(key, ["providers"], cutoff=0.8) for table in tables for key in table)
    )
