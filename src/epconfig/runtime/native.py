"""A setup, as onnxruntime's own objects."""

from collections.abc import Iterator
from typing import Any

from epconfig.config.additions import own_data_file
from epconfig.config.setup import Setup
from epconfig.errors import ModelError
from epconfig.model.inspection import Inspection
from epconfig.options.entries import ENTRIES, EXTERNAL_DATA_FOLDER, RECORD_PLACEMENT, SAVED_DATA_FILE
from epconfig.options.kinds import Items
from epconfig.options.session import NativeEnum, SessionSettings, native_entries
from epconfig.options.table import Named, given, options_of
from epconfig.runtime.failures import refused
from epconfig.runtime.installed import RELEASE, onnxruntime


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
    if inspection is None:
        return entries
    if (name := own_data_file(setup)) and inspection.data_files:
        entries[SAVED_DATA_FILE] = name
    if inspection.model.content and inspection.data_folder and inspection.data_files:
        if (since := ENTRIES[EXTERNAL_DATA_FOLDER].since) > RELEASE:
            raise ModelError(f"bytes with external data need onnxruntime {since} or later: pass the model's path")
        entries.setdefault(EXTERNAL_DATA_FOLDER, inspection.data_folder)
    return entries
