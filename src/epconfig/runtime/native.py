"""A setup, as onnxruntime's own objects."""

from collections.abc import Iterator
from typing import Any

from epconfig.codes import Code
from epconfig.config.additions import SAVES_SMALL_EXTERNALS, own_data_file, saves_onnx
from epconfig.config.setup import Setup
from epconfig.errors import error
from epconfig.model.inspection import Inspection
from epconfig.options.entries import (
    ENTRIES,
    EXTERNAL_DATA_FOLDER,
    LONGEST_VALUE,
    RECORD_PLACEMENT,
    SAVED_DATA_FILE,
    SAVED_DATA_THRESHOLD,
    SHARE_ALLOCATORS,
)
from epconfig.options.kinds import Items
from epconfig.options.provider import entry_prefix
from epconfig.options.session import NativeEnum, SessionSettings, native_entries
from epconfig.options.table import Named, given, options_of
from epconfig.runtime import plugins
from epconfig.runtime.failures import refused
from epconfig.runtime.installed import RELEASE, onnxruntime
from epconfig.runtime.source import needs_a_file

_DEFAULT_THRESHOLD = 1024


def session_arguments(setup: Setup, inspection: Inspection | None) -> dict[str, Any]:
    """The arguments of InferenceSession, new on each call: onnxruntime edits the SessionOptions that it is given."""
    return {
        "sess_options": _session_options(setup, inspection),
        "providers": [provider.provider for provider in setup.providers],
        "provider_options": [setup.native_options(provider) for provider in setup.providers],
    }


def native_attributes(settings: SessionSettings) -> Iterator[tuple[str, Any]]:
    """The settings that are attributes of SessionOptions, with their native values."""
    defaults = onnxruntime.SessionOptions()
    for name, value in given(settings).items():
        kind = options_of(SessionSettings)[name].kind
        if isinstance(kind, NativeEnum):
            yield name, getattr(type(getattr(defaults, name)), kind.members[value])
        elif not isinstance(kind, Named | Items):
            yield name, value


def _session_options(setup: Setup, inspection: Inspection | None) -> Any:
    settings = setup.session
    entries = _entries(setup, inspection)
    options = onnxruntime.SessionOptions()
    for name, value in native_attributes(settings):
        setattr(options, name, value)
    for name, size in settings.free_dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    for name, size in settings.free_dimension_denotations.items():
        options.add_free_dimension_override_by_denotation(name, size)
    key = ""
    try:
        for name, value in entries.items():
            key = setup.entry_key(name)
            options.add_session_config_entry(name, value)
        key = "session.custom_op_libraries"
        for library in settings.custom_op_libraries:
            options.register_custom_ops_library(library)
    except Exception as failure:
        raise setup.provenance.failure(refused(key, failure)) from failure
    return options


def _entries(setup: Setup, inspection: Inspection | None) -> dict[str, str]:
    entries = native_entries(setup.session)
    if ENTRIES[RECORD_PLACEMENT].since <= RELEASE:
        entries.setdefault(RECORD_PLACEMENT, "1")
    if setup.shared_arenas:
        entries[SHARE_ALLOCATORS] = "1"
    entries |= _options_as_entries(setup)
    if inspection is None:
        return entries
    if saves_onnx(setup) and inspection.data_files:
        entries |= _entries_for_saving(setup, inspection)
    if inspection.model.content and inspection.data_folder and inspection.data_files and not needs_a_file(inspection):
        entries.setdefault(EXTERNAL_DATA_FOLDER, inspection.data_folder)
    return entries


def _options_as_entries(setup: Setup) -> dict[str, str]:
    return {
        entry_prefix(provider.provider) + name: text
        for provider in setup.providers
        if provider._reads_entries and plugins.is_built_in(provider, setup)
        for name, text in setup.native_options(provider).items()
        if len(text.encode()) <= LONGEST_VALUE.at(RELEASE)  # A longer one still goes in the provider's own map.
    }


def _entries_for_saving(setup: Setup, inspection: Inspection) -> dict[str, str]:
    """What lets the saved copy of a model with external data load without its source."""
    entries = {SAVED_DATA_FILE: name} if (name := own_data_file(setup)) else {}
    smallest = inspection.graph.smallest_external if inspection.graph else None
    chosen = native_entries(setup.session).get(SAVED_DATA_THRESHOLD, "")
    threshold = int(chosen) if chosen.isdecimal() else _DEFAULT_THRESHOLD
    if RELEASE < SAVES_SMALL_EXTERNALS and smallest is not None and smallest < threshold:
        if chosen:
            predicate = f"would leave weights out of the saved model, before onnxruntime {SAVES_SMALL_EXTERNALS}"
            found = error(Code.UNSUPPORTED_RELEASE, setup.entry_key(SAVED_DATA_THRESHOLD), predicate, "remove it")
            raise setup.provenance.failure(found)
        entries[SAVED_DATA_THRESHOLD] = str(smallest)
    return entries
