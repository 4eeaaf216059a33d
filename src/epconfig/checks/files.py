"""The files that a config reads and writes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from epconfig.checks.model import inspect
from epconfig.codes import Code
from epconfig.config.additions import own_data_file
from epconfig.config.settings import Place
from epconfig.config.setup import Setup
from epconfig.errors import Finding, ModelError, Severity, error, warning
from epconfig.model.data import ModelData
from epconfig.model.inspection import Inspection
from epconfig.options.kinds import Role


def absent_inputs(setup: Setup, model_path: str | None, severity: Severity) -> Iterator[Finding]:
    for place in setup.places(model_path):
        is_input = place.role in (Role.READS, Role.READS_FOLDER, Role.LOADS)
        if is_input and not place.is_on_loader_path and not os.path.exists(place.path):
            predicate = f"names {place.path}, which does not exist here"
            found = error(Code.MISSING_FILE, place.key, predicate, "it must be there when the session is created")
            yield replace(found, severity=severity)


def blocked_folders(setup: Setup, model_path: str | None) -> Iterator[Finding]:
    needs = [(error, place.key, place.folder) for place in setup.places(model_path) if place.is_output]
    needs += [(warning, "cache_dir", setup.cache_dir)] if setup.cache_dir else []  # A start can do without it.
    for report, key, folder in needs:
        for file in filter(os.path.isfile, (Path(folder), *Path(folder).parents)):
            yield report(Code.UNWRITABLE_PATH, key, f"needs a folder at {file}, but that is a file")


def written_files(setup: Setup, model_path: str | None, inspection: Inspection | None) -> list[Place]:
    places = [place for place in setup.places(model_path) if place.role is Role.WRITES]
    if (name := own_data_file(setup)) and inspection and inspection.data_files:
        folder = os.path.dirname(setup.session.optimized_model_filepath or "")
        places.append(Place("session.optimized_model_filepath", Role.WRITES, os.path.join(folder, name)))
    return places


def overwrites(setup: Setup, model_path: str | None, inspection: Inspection | None) -> Iterator[Finding]:
    """Without an inspection, as where CI lacks the model, only the model's own path can be compared."""
    written = written_files(setup, model_path, inspection)
    sources = _sources(setup, model_path, inspection) if written else []
    content = inspection.model.content if inspection else None
    for index, place in enumerate(written):
        if any(same_file(place.path, source) for source in sources) or (content and _holds(place.path, content)):
            predicate = f"would overwrite {place.path}, which is the model or its external data"
            yield error(Code.OVERWRITES_MODEL, place.key, predicate, "choose another name")
        elif other := next((other for other in written[:index] if same_file(place.path, other.path)), None):
            yield error(Code.CONFLICTING_OPTIONS, place.key, f"names the same file as {other.key}")
        elif not os.path.basename(place.path) or (os.path.exists(place.path) and not os.path.isfile(place.path)):
            yield error(Code.UNWRITABLE_PATH, place.key, f"must name a file, but {place.path} is a folder or a device")


def _sources(setup: Setup, model_path: str | None, inspection: Inspection | None) -> list[str]:
    """The config's own model counts even while another is being loaded."""
    sources = [path for path in (model_path, setup.model) if path] + (inspection.files if inspection else [])
    if inspection and setup.model and not (model_path and same_file(model_path, setup.model)):
        with suppress(ModelError):
            sources += inspect(setup, ModelData.from_file(setup.model)).files
    return sources


def _holds(path: str, content: bytes) -> bool:
    """Whether this is the file that a model in memory was read from."""
    with suppress(OSError):
        return os.path.getsize(path) == len(content) and Path(path).read_bytes() == content
    return False


def same_file(first: str, second: str) -> bool:
    """Links count, hard ones too, and so do paths through folders that are yet to be made."""
    first, second = os.path.realpath(first), os.path.realpath(second)
    return first == second or (os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second))
