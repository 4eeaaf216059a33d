"""Graph capture, which records one run and replays it."""

from collections.abc import Iterator

from epconfig.checks.dimensions import dynamic_inputs
from epconfig.checks.profiles import profiles_of
from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, warning
from epconfig.model.inspection import Inspection
from epconfig.options.names import all_of
from epconfig.options.provider import GPUProviderOptions, StringConfigProviderOptions, capture_switch, short_name
from epconfig.options.tensorrt import TensorRTProviderOptions

CUDA_CAPTURE = "cuda.enable_cuda_graph"
TENSORRT_CAPTURE = "tensorrt.trt_cuda_graph_enable"


def capture_switches(setup: Setup, kind: type[StringConfigProviderOptions] = StringConfigProviderOptions) -> list[str]:
    """The keys that turn it on, for the listed providers of that kind."""
    return [
        f"{short_name(provider)}.{switch}"
        for provider in setup.providers
        if isinstance(provider, kind) and (switch := capture_switch(type(provider))) and getattr(provider, switch)
    ]


def has_the_whole_graph(setup: Setup) -> Iterator[Finding]:
    switches, tensorrt = capture_switches(setup, GPUProviderOptions), setup.listed(TensorRTProviderOptions)
    if not tensorrt or not switches or not setup.knows(TENSORRT_CAPTURE):
        return
    if switches == [CUDA_CAPTURE] and setup.names.index("tensorrt") < setup.names.index("cuda"):
        predicate = "needs every computing node on CUDA, so creation fails wherever TensorRT takes one"
        yield error(Code.GRAPH_CAPTURE, CUDA_CAPTURE, predicate, f"set {TENSORRT_CAPTURE} too, or drop tensorrt")


def suits_the_model(setup: Setup, inspection: Inspection) -> Iterator[Finding]:
    switches = capture_switches(setup)
    if not switches or not (graph := inspection.graph):
        return
    key = switches[0]  # Only one provider captures.
    dynamic = dynamic_inputs(graph, setup)
    is_folded = setup.session.graph_optimization_level != "disabled"
    control = [node for node in graph.nodes if node.has_subgraph]
    certain = {node.op_type for node in control if not node.is_nested and (node.branches_on_data or not is_folded)}
    doubtful = {node.op_type for node in control if node.may_branch(has_dynamic_inputs=bool(dynamic))}
    hint = "turn it off, or export the model without control flow"
    if certain:
        predicate = f"cannot record a model with control flow, and this one has {all_of(sorted(certain))} nodes"
        yield error(Code.GRAPH_CAPTURE, key, predicate, hint)
    elif doubtful:
        predicate = f"makes creation fail unless the optimizer removes the model's {all_of(sorted(doubtful))} nodes"
        yield warning(Code.GRAPH_CAPTURE, key, predicate, hint)
    tensorrt = setup.listed(TensorRTProviderOptions) if key == TENSORRT_CAPTURE else None
    if tensorrt and (excluded := graph.op_types.intersection((tensorrt.trt_op_types_to_exclude or "").split(","))):
        predicate = f"needs every node on TensorRT, but trt_op_types_to_exclude keeps {all_of(sorted(excluded))} off it"
        yield warning(Code.GRAPH_CAPTURE, key, predicate, "remove one of the two")
    pinned = {name for _, name, ranges in profiles_of(setup) if all(len(set(sizes)) == 1 for sizes in ranges)}
    if varying := [name for name in dynamic if name not in pinned]:
        predicate = f"replays the shapes that it recorded, so results are wrong for another size of {all_of(varying)}"
        hint = "fix the sizes in session.free_dimensions, and run with an Executor, which refuses another"
        yield warning(Code.GRAPH_CAPTURE, key, predicate, hint)
