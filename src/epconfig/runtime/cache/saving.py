"""Having onnxruntime save an optimized graph that is safe to load again."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from epconfig.config.additions import SAVES_SMALL_EXTERNALS
from epconfig.config.editing import with_values
from epconfig.config.setup import Setup
from epconfig.errors import EpconfigError, ModelError
from epconfig.model.data import ModelData, NotFetchedError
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
)
from epconfig.options.session import native_entries
from epconfig.runtime.cache.start import Setback, Start
from epconfig.runtime.cache.store import GRAPH, our_files, token
from epconfig.runtime.failures import cause_of, native_failure
from epconfig.runtime.fallback import Selection
from epconfig.runtime.installed import RELEASE
from epconfig.runtime.session import Session

Placement = dict[str, int] | None

_QUIET = {"session.enable_profiling": False, "session.log_severity_level": 4}
# Not every kernel can take its packed weights from a file: from 1.28 to 1.31, MatMulNBits then computes garbage.
_CHECKED_PACKERS = frozenset(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "ConvTranspose", "LSTM"))
# Shape inference cannot read a constant from external data.
_LARGEST_SHAPE_CONSTANT = 2**16
_OF_THE_MACHINE = re.compile(r"(?i)failed to (write|open|allocate)|serialization failed|bad_alloc|no space|errno")


class _Unfit(Exception):
    """This model's graph does not come back whole."""


def save_graph(folder: Path, setup: Setup, inspection: Inspection, start: Start) -> tuple[Placement, str | None]:
    """Gives the placement, or why there can be no graph. Raises if a later try might do better."""
    cautious: dict[str, object] = {f"session.entries.{SAVED_DATA_THRESHOLD}": _LARGEST_SHAPE_CONSTANT}
    ways = [_unless_set(setup, {SAVE_PREPACKED: True}), cautious] if RELEASE >= SAVES_SMALL_EXTERNALS else [{}]
    refusal = None
    for entries in ways:
        try:
            return _save(folder, setup, entries, inspection, start), None
        except _Unfit as unfit:
            reason = str(unfit)
        for file in our_files(folder):
            file.unlink()
        if refusal is None:  # This raises if the model does not load at all.
            start(Selection(with_values(setup, _QUIET)), inspection)
        refusal = reason
    return None, refusal


def _save(folder: Path, setup: Setup, entries: Mapping[str, object], inspection: Inspection, start: Start) -> Placement:
    from epconfig.model.prepacked import keep_prepacked

    values = {
        "session.optimized_model_filepath": str(folder / GRAPH),
        # A name of its own, so that no graph can ever be read with another build's weights.
        f"session.entries.{SAVED_DATA_FILE}": f"{token()}.data",
        **dict.fromkeys(f"session.entries.{name}" for name in (SAVE_FORMAT, SAVED_DATA_THRESHOLD)),
    }
    with _judged("onnxruntime cannot save this model's graph", folder):
        saver = start(Selection(with_values(setup, {**values, **entries, **_QUIET})), inspection)
    signature, placement = _signature(saver), saver.report.placement
    del saver  # It holds every weight twice.
    graph = Inspection(ModelData(str(folder / GRAPH)))
    try:
        graph.check_whole()  # Some releases take no notice of a write that fails.
    except NotFetchedError:
        raise _Unfit("onnxruntime leaves some of this model's external data out of the saved graph") from None
    except ModelError:
        raise Setback("the entry could not be written whole: the disk may be full") from None
    keep_prepacked(folder / GRAPH, _CHECKED_PACKERS)
    with _judged("the saved graph of this model does not load", folder):
        if _signature(start(Selection(with_values(for_loading(setup), _QUIET)), graph)) != signature:
            raise _Unfit("the saved graph of this model has other inputs or outputs than the model")
    return placement


@contextmanager
def _judged(trouble: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except EpconfigError as failure:
        cause = cause_of(native_failure(failure)).replace(f"Load model from {folder / GRAPH} failed:", "")
        if _OF_THE_MACHINE.search(cause) or isinstance(failure.__cause__, OSError | MemoryError):
            raise Setback(f"the entry could not be written, as the disk or the memory may be full ({cause})") from None
        raise _Unfit(f"{trouble} ({cause})") from None


def _signature(session: Session) -> object:
    groups = (session.get_inputs(), session.get_overridable_initializers(), session.get_outputs())
    return [[(tensor.name, tensor.type, tensor.shape) for tensor in group] for group in groups]


def for_loading(setup: Setup) -> Setup:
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
