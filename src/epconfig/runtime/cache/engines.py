"""Folders for TensorRT's own caches. It tells engines apart by tensor names alone, so each key gets its own."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from epconfig.config.editing import with_values
from epconfig.config.setup import Setup
from epconfig.errors import EpconfigError
from epconfig.model.inspection import Inspection
from epconfig.options.tensorrt import ENGINE_CACHE, TIMING_CACHE, TensorRTCache
from epconfig.runtime.cache import machine
from epconfig.runtime.cache.digests import name_of
from epconfig.runtime.cache.keys import Sources, describe, why_absent
from epconfig.runtime.cache.start import Setback, Start, hit, rebuilding
from epconfig.runtime.cache.store import DamagedError, Entry, Manifest, Store, clear, our_files
from epconfig.runtime.fallback import Selection
from epconfig.runtime.installed import VERSION
from epconfig.runtime.report import CacheReport
from epconfig.runtime.session import Session

_PATIENCE = 3600


@dataclass(frozen=True)
class Folders:
    entries: dict[TensorRTCache, Entry]
    report: CacheReport

    def given_to(self, setup: Setup) -> Setup:
        values: dict[str, object] = {}
        for cache, entry in self.entries.items():
            values |= {f"tensorrt.{cache.switch}": True, f"tensorrt.{cache.folder}": str(entry.folder)}
        return with_values(setup, values | (setup.calibration_table() if ENGINE_CACHE in self.entries else {}))


def with_engines(
    selection: Selection, inspection: Inspection, store: Store, start: Start
) -> tuple[Session, CacheReport]:
    with folders_for(selection.active, inspection, store) as folders:
        try:
            session = start(selection.edited(folders.given_to), inspection)
        except EpconfigError as failure:  # TensorRT stops at a damaged file, and does not build it again.
            raise Setback.of("TensorRT failed with its cache", failure, *folders.entries.values()) from failure
    return session, folders.report


@contextmanager
def folders_for(setup: Setup, inspection: Inspection, store: Store) -> Iterator[Folders]:
    """TensorRT writes in place, so engines count only once the block has ended and the manifest lists them."""
    hardware = [machine.card(setup), os.environ.get("NVIDIA_TF32_OVERRIDE")]
    entries = {TIMING_CACHE: _timings(store, hardware)} if TIMING_CACHE in setup.tensorrt_caches else {}
    is_built = inspection.graph and "EPContext" in inspection.graph.op_types
    if is_built or ENGINE_CACHE not in setup.tensorrt_caches:
        reason = "the model holds its engines" if is_built else "the config has its own say on TensorRT's engine cache"
        yield Folders(entries, CacheReport("unused", reason))
        return
    sources = Sources(store.digests)
    wanted = describe("engines", setup, inspection, hardware, sources)
    entry = entries[ENGINE_CACHE] = Entry(store, wanted.name)
    with ExitStack() as lock:
        why_built = None
        if not _is_filled(entry):
            lock.enter_context(entry.locked(_PATIENCE))
            why_built = _why_empty(entry, wanted)
        if why_built is None:
            lock.close()
            yield Folders(entries, hit(entry, "TensorRT was given its engines"))
            return
        clear(entry.folder)
        entry.folder.mkdir(exist_ok=True)
        try:
            yield Folders(entries, CacheReport("miss", why_built, str(entry.folder)))
            if not sources.are_unchanged():
                raise Setback("the model changed while its engines were being built")
            entry.seal(entry.folder, wanted)
        except BaseException:
            clear(entry.folder)
            raise


def _is_filled(entry: Entry) -> bool:
    with suppress(DamagedError, FileNotFoundError):
        # One that was built during a run has no digest, but a writer that is stopped mostly leaves it empty.
        sizes = [file.stat().st_size for file in our_files(entry.folder) if ".engine" in file.suffixes]
        return entry.verified() is not None and min(sizes, default=0) > 0
    return False


def _why_empty(entry: Entry, wanted: Manifest) -> str | None:
    try:
        if entry.verified() is None:
            return why_absent(wanted, entry.store)
    except DamagedError as damage:
        return rebuilding(entry, f"the entry was damaged: {damage}")
    return None if _is_filled(entry) else "TensorRT has saved no engine for this model yet"


def _timings(store: Store, hardware: object) -> Entry:
    """They are of kernels, not of weights, so they serve every model and shorten the build of a retrained one."""
    manifest = Manifest(
        "timings", {"onnxruntime": name_of(machine.build()), "hardware": name_of(hardware)}, None, VERSION
    )
    entry = Entry(store, manifest.name)
    if not entry.folder.exists():
        with entry.locked(_PATIENCE), entry.staging() as part:
            if not entry.folder.exists():
                entry.publish(part, manifest)
    entry.touch()
    return entry
