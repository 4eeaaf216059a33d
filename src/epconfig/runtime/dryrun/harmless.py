"""A setup that can be tried anywhere: it writes only in the working directory, and runs no code of the config's."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from epconfig.config.catalogue import catalogue
from epconfig.config.editing import without
from epconfig.config.provenance import Provenance
from epconfig.config.settings import Setting
from epconfig.config.setup import Setup
from epconfig.options.declaration import HoldsPaths, Needs
from epconfig.options.entries import ENTRIES, MINIMAL_BUILD
from epconfig.options.kinds import Address, Role
from epconfig.options.provider import StringConfigProviderOptions
from epconfig.options.table import build, given, options_of

# These rely on what the application sets up in its own process.
_OF_THE_PROCESS = ("use_per_session_threads", "has_user_compute_stream")
_PATH = re.compile(r"(?i)[/\\]|\.(so|dll|dylib)\b")
_ABOUT_FILES = re.compile(rf"{_PATH.pattern}|path|file|folder|dir|lib|dump")


def harmless(setup: Setup) -> Setup:
    """With no provenance, so that equal settings from different files are equal. No provider may be skipped."""
    unknown = {**setup.session.entries, **setup.session.unchecked}
    keys = {setting.key for setting in setup.settings() if _is_unsafe(setting)} | {
        setup.entry_key(name)
        for name, value in unknown.items()
        if name not in ENTRIES and _ABOUT_FILES.search(f"{name} {value}")
    }
    if unknown.get(MINIMAL_BUILD) == "save":  # Nothing is saved here.
        keys.add(setup.entry_key(MINIMAL_BUILD))
    kept = without(setup, keys)
    providers = tuple(map(_with_paths_hidden, kept.providers))
    return replace(
        kept,
        providers=providers,
        require=tuple(setup.names),
        unlisted=(),
        provenance=Provenance(),
        cache_dir=None,
        plugins={},
    )


def libraries_named(setup: Setup) -> list[str]:
    """With the keys that may have one, or a folder, inside their text."""
    used = [setting for setting in setup.settings() if setting.in_effect and setting.value]
    return [setting.key for setting in used if setting.option.names_a_library or setting.option.all_marks(HoldsPaths)]


def _is_unsafe(setting: Setting) -> bool:
    location = setting.option.location
    if location and location.role in (Role.READS, Role.READS_FOLDER):
        return bool(setting.relative_to) or not all(os.path.isabs(p) and os.path.exists(p) for p in setting.paths)
    is_named = setting.option.name in (*_OF_THE_PROCESS, *_switches())
    return bool(location or setting.option.mark(HoldsPaths)) or is_named or isinstance(setting.option.kind, Address)


def _switches() -> Iterator[str]:
    """Options that make onnxruntime write beside the model, or load a library, even with no path given."""
    for option in catalogue().values():
        if option.location and option.location.when:
            yield option.location.when
        if option.names_a_library and (needs := option.mark(Needs)):
            yield from needs.any_of


def _with_paths_hidden(provider: StringConfigProviderOptions) -> StringConfigProviderOptions:
    """The parser must still see a key that we do not know, but a newer release might act on its path."""
    declared = options_of(type(provider))
    paths = [name for name, value in provider.unchecked.items() if name not in declared and _PATH.search(str(value))]
    hidden = provider.unchecked | dict.fromkeys(paths, "left-out")
    return build(type(provider), given(provider) | {"unchecked": hidden})
