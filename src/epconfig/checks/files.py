"""The files that a config reads and writes."""

import os
from collections.abc import Iterator
from dataclasses import replace

from epconfig.config.additions import own_data_file
from epconfig.config.settings import Place
from epconfig.config.setup import Setup
from epconfig.errors import Code, Finding, Severity, error
from epconfig.model.inspection import Inspection
from epconfig.options.kinds import Role


def absent_inputs(setup: Setup, model_path: str | None, severity: Severity) -> Iterator[Finding]:
    for place in setup.places(model_path):
        if place.role in (Role.READS, Role.READS_FOLDER) and not os.path.exists(place.path):
            predicate = f"names {place.path}, which does not exist here"
            found = error(Code.MISSING_FILE, place.key, predicate, "it must be there when the session is created")
            yield replace(found, severity=severity)


def written_files(setup: Setup, model_path: str | None, inspection: Inspection | None) -> list[Place]:
    places = [place for place in setup.places(model_path) if place.role is Role.WRITES]
    if (name := own_data_file(setup)) and inspection and inspection.data_files:
        folder = os.path.dirname(setup.session.optimized_model_filepath or "")
        places.append(Place("session.optimized_model_filepath", Role.WRITES, os.path.join(folder, name)))
    return places


def overwrites(setup: Setup, model_path: str | None, inspection: Inspection | None) -> Iterator[Finding]:
    """Without an inspection, as where CI lacks the model, only the model's own path can be compared."""
    written = written_files(setup, model_path, inspection)
    sources = inspection.files if inspection and written else list(filter(None, [model_path]))
    for index, place in enumerate(written):
        if source := next((source for source in sources if same_file(place.path, source)), None):
            part = "the model" if source == model_path else "the model's external data"
            yield error(Code.OVERWRITES_MODEL, place.key, f"would overwrite {part}, {source}", "choose another name")
        elif other := next((other for other in written[:index] if same_file(place.path, other.path)), None):
            yield error(Code.CONFLICTING_OPTIONS, place.key, f"names the same file as {other.key}")
        elif not os.path.basename(place.path) or (os.path.exists(place.path) and not os.path.isfile(place.path)):
            yield error(Code.UNWRITABLE_PATH, place.key, f"must name a file, but {place.path} is a folder or a device")


def same_file(first: str, second: str) -> bool:
    """Links count, hard ones too, and so do paths through folders that are yet to be made."""
    first, second = os.path.realpath(first), os.path.realpath(second)
    return first == second or (os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second))
