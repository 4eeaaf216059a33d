"""From a path to the values in that file."""

import os
from dataclasses import replace
from pathlib import Path

from epconfig.config import limits
from epconfig.config.source import Source
from epconfig.errors import Code, ConfigError, error
from epconfig.options.names import either

SUFFIXES = (".toml", ".yaml", ".yml")


def read_file(path: str) -> Source:
    try:
        source = _parse(path, read_text(path))
        limits.enforce(source.data)
    except ConfigError as refused:
        raise ConfigError(replace(found, file=path, line=found.line or 1) for found in refused.findings) from None
    return source


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(limits.MOST_BYTES + 1)
    except (OSError, ValueError) as failure:
        raise _unreadable(f"cannot be read: {getattr(failure, 'strerror', failure)}") from None
    if len(content) > limits.MOST_BYTES:
        raise limits.too_large()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as failure:
        line = content.count(b"\n", 0, failure.start) + 1
        raise _unreadable("is not UTF-8 text", "save it as UTF-8", line) from None


def _parse(path: str, text: str) -> Source:
    # The folder of the name that was given: a mounted file is often a link into a folder of no meaning.
    folder = os.path.realpath(Path(path).parent)
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise _unreadable(f"must end in {either(SUFFIXES)}, which gives its format")
    if suffix == ".toml":
        from epconfig.config.toml import read_toml

        return read_toml(path, folder, text)
    from epconfig.config.yaml import read_yaml

    return read_yaml(path, folder, text)


def _unreadable(predicate: str, hint: str | None = None, line: int | None = None) -> ConfigError:
    return ConfigError([replace(error(Code.UNREADABLE_FILE, "", f"the file {predicate}", hint), line=line)])
