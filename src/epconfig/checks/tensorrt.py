"""Rules that are TensorRT's alone."""

from collections.abc import Iterator
from pathlib import PureWindowsPath

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, info, warning
from epconfig.model.inspection import Inspection
from epconfig.options.entries import WRITE_CONTEXT_MODEL
from epconfig.options.names import all_of
from epconfig.options.tensorrt import TensorRTProviderOptions

_INT8 = "tensorrt.trt_int8_enable"
_DUMP = "tensorrt.trt_dump_ep_context_model"


def caches(setup: Setup) -> Iterator[Finding]:
    tensorrt = setup.table(TensorRTProviderOptions)
    if not tensorrt or not setup.knows_table("tensorrt"):
        return
    key, folder = "tensorrt.trt_engine_cache_path", tensorrt.trt_engine_cache_path
    if tensorrt.trt_dump_ep_context_model:
        path = PureWindowsPath(folder or "")  # It understands both kinds of slash.
        if (path.anchor or ".." in path.parts) and not tensorrt.trt_ep_context_embed_mode:
            predicate = "must lie inside the context model's folder, or that model is refused when it is loaded"
            yield error(Code.CONFLICTING_OPTIONS, key, predicate, "use a relative path with no '..'")
        if tensorrt.trt_engine_cache_enable is False and not tensorrt.trt_ep_context_embed_mode:
            predicate = "is turned on again, since the context model points to the cached engine"
            hint = "remove it, or set trt_ep_context_embed_mode = 1"
            yield warning(Code.IGNORED_OPTION, "tensorrt.trt_engine_cache_enable", predicate, hint)
    elif folder and not tensorrt.trt_engine_cache_enable and not tensorrt.unchecked:
        has_timings, has_int8 = tensorrt.trt_timing_cache_enable, tensorrt.trt_int8_enable
        holds_timings = has_timings and not tensorrt.trt_timing_cache_path
        holds_table = has_int8 and tensorrt.trt_int8_calibration_table_name
        has_another_cache = has_timings or has_int8 or setup.tensorrt_caches  # With none, its Needs reports it.
        if has_another_cache and not holds_timings and not holds_table:
            predicate = "does nothing without trt_engine_cache_enable: engines are built at every start"
            yield warning(Code.IGNORED_OPTION, key, predicate, "set that too, or remove this")


def tactics(setup: Setup) -> Iterator[Finding]:
    tensorrt = setup.table(TensorRTProviderOptions)
    sources = (tensorrt.trt_tactic_sources or "").upper().split(",") if tensorrt else []
    reasons = {
        "TensorRT 10 no longer uses cuBLAS or cuDNN": [name for name in sources if name.startswith("+CU")],
        "onnxruntime cannot drop a default source": [name for name in sources if name.startswith(("-EDGE", "-JIT"))],
    }
    for reason, idle in reasons.items():
        if idle:
            predicate = f"holds {all_of(idle)} to no effect: {reason}"
            yield warning(Code.IGNORED_OPTION, "tensorrt.trt_tactic_sources", predicate, "take that out")


def can_start(setup: Setup) -> Iterator[Finding]:
    if not (tensorrt := setup.listed(TensorRTProviderOptions)):
        return
    library = "trt_engine_decryption_lib_path"
    if tensorrt.trt_engine_decryption_enable and library not in tensorrt.options and setup.knows_table("tensorrt"):
        predicate = f"makes creation fail without {library}"
        yield error(Code.CONFLICTING_OPTIONS, "tensorrt.trt_engine_decryption_enable", predicate, "name that library")


def context_model(setup: Setup, inspection: Inspection | None) -> Iterator[Finding]:
    tensorrt = setup.listed(TensorRTProviderOptions)
    if not tensorrt or "trt_dump_ep_context_model" in tensorrt.unchecked or not setup.knows(_DUMP):
        return
    if tensorrt.trt_dump_ep_context_model:
        return
    if setup.session.entries.get(WRITE_CONTEXT_MODEL):
        predicate = "does not reach TensorRT from Python, so no engine is written"
        yield warning(Code.IGNORED_OPTION, setup.entry_key(WRITE_CONTEXT_MODEL), predicate, f"set {_DUMP} instead")
    if tensorrt.trt_ep_context_file_path and not (inspection and inspection.model.content):
        predicate = "does nothing without trt_dump_ep_context_model, unless a context model is passed as bytes"
        yield warning(
            Code.IGNORED_OPTION, "tensorrt.trt_ep_context_file_path", predicate, "set that too, or remove this"
        )


def int8_has_scales(setup: Setup, inspection: Inspection | None) -> Iterator[Finding]:
    tensorrt, table = setup.listed(TensorRTProviderOptions), "trt_int8_calibration_table_name"
    if not tensorrt or not tensorrt.trt_int8_enable or not setup.knows(f"tensorrt.{table}"):
        return
    graph = inspection.graph if inspection else None
    has_table = table in tensorrt.options
    if graph is None:
        if not has_table:
            hint = "pass --model, with an ONNX file, to have that checked"
            yield info(Code.INT8_CALIBRATION, _INT8, "has no calibration table, so the model needs Q/DQ nodes", hint)
    elif graph.op_types & {"QuantizeLinear", "DequantizeLinear"}:
        if has_table:
            predicate = "clashes with the scales in the model's Q/DQ nodes, and can fail the engine build"
            yield warning(Code.INT8_CALIBRATION, setup.option_key(tensorrt, table), predicate, "remove it")
    elif not has_table and "EPContext" not in graph.op_types:
        predicate = "has no scales to use, so the engine build fails or runs nothing in int8"
        yield warning(Code.INT8_CALIBRATION, _INT8, predicate, f"use a model with Q/DQ nodes, or set {table}")


def excluded_operators(setup: Setup, inspection: Inspection) -> Iterator[Finding]:
    """A name that the model lacks is harmless, unless it is there in another letter case."""
    tensorrt = setup.listed(TensorRTProviderOptions)
    if tensorrt and tensorrt.trt_op_types_to_exclude and (graph := inspection.graph):
        spellings = {name.lower(): name for name in graph.op_types}
        for name in tensorrt.trt_op_types_to_exclude.split(","):
            if name not in graph.op_types and name.lower() in spellings:
                predicate = f"holds {name}, which excludes nothing: letter case matters"
                hint = f"write {spellings[name.lower()]}"
                yield warning(Code.MODEL_MISMATCH, "tensorrt.trt_op_types_to_exclude", predicate, hint)
