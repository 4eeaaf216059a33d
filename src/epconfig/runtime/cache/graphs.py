"""The CPU's optimized graph: saved once, and from then on loaded with optimization off."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from epconfig.config.editing import with_values
from epconfig.config.setup import Setup
from epconfig.errors import EpconfigError, ModelError
from epconfig.model.data import ModelData, is_ort_format
from epconfig.model.inspection import Inspection
from epconfig.options.entries import (
    ENTRIES,
    EXTERNAL_DATA_FOLDER,
    PARALLEL_PREPACKING,
    RECORD_PLACEMENT,
    SAVE_FORMAT,
    SAVE_PREPACKED,
    SAVED_DATA_FILE,
    SAVED_DATA_THRESHOLD,
    WRITING_SWITCHES,
)
from epconfig.options.kinds import Role
from epconfig.options.session import native_entries
from epconfig.runtime.cache import machine
from epconfig.runtime.cache.keys import Sources, describe, why_absent
from epconfig.runtime.cache.start import Setback, Start, hit, rebuilding
from epconfig.runtime.cache.store import GRAPH, DamagedError, Entry, Manifest, Store, clear, token
from epconfig.runtime.fallback import Selection
from epconfig.runtime.installed import RELEASE
from epconfig.runtime.native import session_arguments
from epconfig.runtime.report import CacheReport
from epconfig.runtime.session import Session

_PATIENCE = 300
_QUIET = {"session.enable_profiling": False, "session.log_severity_level": 4}


def from_graph(selection: Selection, inspection: Inspection, store: Store, start: Start) -> tuple[Session, CacheReport]:
    setup = selection.active
    if obstacle := _obstacle(setup, inspection.model):
        raise Setback(obstacle, "unused")
    sources = Sources(store.digests)
    wanted = describe("graph", setup, inspection, machine.processor(), sources)
    entry, manifest, why_built = Entry(store, wanted.name), None, None
    with suppress(DamagedError):
        manifest = entry.verified()
    if manifest is None:
        with entry.locked(_PATIENCE):
            try:
                manifest = entry.verified()  # Another process may have built it meanwhile.
                why_built = None if manifest else _why_missing(entry, wanted)
            except DamagedError as damage:
                why_built = rebuilding(entry, f"the entry was damaged: {damage}")
            manifest = manifest or _build(entry, wanted, sources, setup, inspection, start)
    if manifest.refusal:
        entry.touch()
        raise Setback(manifest.refusal, "unused")
    try:
        session = start(selection.edited(_for_loading), Inspection(ModelData(str(entry.folder / GRAPH))))
    except EpconfigError as failure:
        raise Setback.of("the entry does not load", failure, entry) from failure
    session._stand_for(inspection.model, session_arguments(setup, inspection)["sess_options"])
    session.report = replace(session.report, placement=manifest.placement)
    if why_built:
        return session, CacheReport("miss", why_built, str(entry.folder))
    return session, hit(entry, "the optimized graph was loaded")


def _obstacle(setup: Setup, model: ModelData) -> str | None:
    if is_ort_format(model):
        return "a .ort model is optimized already"
    entries = native_entries(setup.session)
    writers = [place.key for place in setup.places(model.path) if place.role is Role.WRITES]
    writers += [setup.entry_key(name) for name in WRITING_SWITCHES if entries.get(name, "") not in ("", "0")]
    return f"{writers[0]} needs the source model to be optimized at every start" if writers else None


def _why_missing(entry: Entry, wanted: Manifest) -> str:
    if not entry.remove_parts():
        return why_absent(wanted, entry.store)
    return rebuilding(entry, "an earlier start was stopped while it wrote the entry")


def _build(
    entry: Entry, wanted: Manifest, sources: Sources, setup: Setup, inspection: Inspection, start: Start
) -> Manifest:
    with entry.staging() as part:
        graph = Inspection(ModelData(str(part / GRAPH)))
        saver = start(Selection(_for_saving(setup, part)), inspection)
        signature, placement = _signature(saver), saver.report.placement
        del saver  # It holds every weight twice.
        try:
            graph.check_whole()  # Some releases take no notice of a write that fails.
        except ModelError as failure:
            raise Setback("the entry could not be written whole: the disk may be full") from failure
        if not sources.are_unchanged():
            raise Setback("the model changed while it was being optimized")
        if refusal := _refusal(partial(start, Selection(with_values(_for_loading(setup), _QUIET)), graph), signature):
            clear(part)
            part.mkdir(exist_ok=True)
        manifest = replace(wanted, placement=placement, refusal=refusal)
        entry.publish(part, manifest)
    return manifest


def _refusal(load: "partial[Session]", signature: object) -> str | None:
    try:
        if _signature(load()) != signature:
            return "the saved graph of this model has other inputs or outputs than the model"
    except ModelError as failure:
        return f"the saved graph of this model does not load: {str(failure).partition(f'{GRAPH}: ')[2] or failure}"
    return None


def _signature(session: Session) -> object:
    groups = (session.get_inputs(), session.get_overridable_initializers(), session.get_outputs())
    return [[(tensor.name, tensor.type, tensor.shape) for tensor in group] for group in groups]


def _for_saving(setup: Setup, folder: Path) -> Setup:
    values: dict[str, object] = {
        "session.optimized_model_filepath": str(folder / GRAPH),
        # A name of its own, so that no graph can ever be read with another build's weights.
        f"session.entries.{SAVED_DATA_FILE}": f"{token()}.data",
    }
    values |= dict.fromkeys(f"session.entries.{name}" for name in (SAVE_FORMAT, SAVED_DATA_THRESHOLD))
    return with_values(setup, values | _unless_set(setup, {SAVE_PREPACKED: True}) | _QUIET)


def _for_loading(setup: Setup) -> Setup:
    # onnxruntime packs each weight again to find its saved copy, and that is most of what is left of a start.
    entries = _unless_set(setup, {PARALLEL_PREPACKING: True, RECORD_PLACEMENT: False})
    entries[f"session.entries.{EXTERNAL_DATA_FOLDER}"] = None
    return with_values(setup, {"session.graph_optimization_level": "disabled", **entries})


def _unless_set(setup: Setup, entries: dict[str, bool]) -> dict[str, object]:
    chosen = native_entries(setup.session)
    return {
        f"session.entries.{name}": value
        for name, value in entries.items()
        if ENTRIES[name].since <= RELEASE and name not in chosen
    }
