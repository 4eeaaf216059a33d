"""The few things that epconfig sends beyond the user's settings. None of them changes a result."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from epconfig.config.setup import Setup
from epconfig.options.entries import (
    ENTRIES,
    PARALLEL_PREPACKING,
    RECORD_PLACEMENT,
    SAVE_FORMAT,
    SAVED_DATA_FILE,
    SAVED_DATA_THRESHOLD,
    SHARE_ALLOCATORS,
    is_taken_for_ort,
)
from epconfig.options.names import all_of
from epconfig.options.provider import NumberedDeviceOptions, short_name
from epconfig.options.releases import Release
from epconfig.options.session import native_entries

SAVES_SMALL_EXTERNALS = Release(1, 21)
"""Earlier releases leave an external tensor below the threshold pointing at the source's data file."""


@dataclass(frozen=True)
class Addition:
    key: str
    value: str
    reason: str


def additions(setup: Setup) -> Iterator[Addition]:
    """All that may be added, each with the condition for it."""
    for provider in setup.all_listed(NumberedDeviceOptions):
        if (key := f"{short_name(provider)}.device_id") not in setup.provenance.origins:
            shared = "device_id" in setup.provenance.origins
            yield Addition(key, str(provider.device_id), "from device_id" if shared else "the default device")
    if RECORD_PLACEMENT not in native_entries(setup.session):
        reason = f"for the report's placement, from onnxruntime {ENTRIES[RECORD_PLACEMENT].since}"
        yield Addition(f"session.entries.{RECORD_PLACEMENT}", "1", reason)
    if setup.shared_arenas and SHARE_ALLOCATORS not in native_entries(setup.session):
        yield Addition(f"session.entries.{SHARE_ALLOCATORS}", "1", f"for {all_of(setup.shared_arenas)}")
    yield from _for_the_cache(setup) if setup.cache_dir else ()
    if name := own_data_file(setup):
        reason = "only for a model with external data, which the saved model could not find otherwise"
        yield Addition(f"session.entries.{SAVED_DATA_FILE}", name, reason)
    if saves_onnx(setup) and SAVED_DATA_THRESHOLD not in native_entries(setup.session):
        reason = f"only before onnxruntime {SAVES_SMALL_EXTERNALS}, which would not save that tensor otherwise"
        yield Addition(f"session.entries.{SAVED_DATA_THRESHOLD}", "the smallest external tensor's size", reason)


def _for_the_cache(setup: Setup) -> Iterator[Addition]:
    for cache in setup.tensorrt_caches if "tensorrt" in setup.names else ():
        yield Addition(f"tensorrt.{cache.switch}", "true", "for cache_dir")
        yield Addition(f"tensorrt.{cache.folder}", "a folder in cache_dir", "for cache_dir")
    if "cpu" in setup.names:
        reason = "only to load the graph that cache_dir holds for the CPU, which is optimized already"
        yield Addition("session.graph_optimization_level", "disabled", reason)
        if PARALLEL_PREPACKING not in native_entries(setup.session):
            reason = f"only to load that graph, from onnxruntime {ENTRIES[PARALLEL_PREPACKING].since}"
            yield Addition(f"session.entries.{PARALLEL_PREPACKING}", "1", reason)


def saves_onnx(setup: Setup) -> bool:
    """Whether an optimized model is saved, and not in the .ort format, which holds all its weights."""
    saved, chosen = setup.session.optimized_model_filepath, native_entries(setup.session).get(SAVE_FORMAT)
    return saved is not None and not is_taken_for_ort(chosen, saved)


def own_data_file(setup: Setup) -> str | None:
    """The name that we give to a saved model's weights, where it may need one and the user gave none."""
    if not saves_onnx(setup) or native_entries(setup.session).get(SAVED_DATA_FILE):
        return None
    return f"{os.path.basename(setup.session.optimized_model_filepath or '')}.data"
