"""Which nodes CUDA leaves to the CPU. Only onnxruntime's verbose log says so in every release, and says why."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from epconfig.codes import Code
from epconfig.errors import Finding, warning
from epconfig.options.cpu import CPUProviderOptions
from epconfig.options.names import all_of

if TYPE_CHECKING:
    from epconfig.model.graph import Graph

NodeId = tuple[str, str]
"""The operator and the name. Names can be empty, so several nodes can share one."""

_QUANTIZED = re.compile("Integer|^QLinear|^DynamicQuantize")


def cpu_nodes(log: str, graph: "Graph | None") -> Counter[NodeId] | None:
    """The nodes on the CPU, less shape arithmetic, which belongs there. None if the log does not say."""
    log = re.sub(r"\x1b\[[0-9;]*m", "", log)
    if not re.search(r"(Node\(s\)|All nodes) placed on", log):
        return None
    no_kernel: Counter[NodeId] = Counter(
        re.findall(r"(?m)CUDA kernel not found in registries for Op type: (\S+) node name: (.*)$", log)
    )
    chosen = set(re.findall(r"Force fallback to CPU execution for node: (.*) because", log))
    everything = Counter((node.op_type, node.name) for node in graph.nodes) if graph else Counter()
    computing = Counter((n.op_type, n.name) for n in graph.nodes if not n.is_shape_arithmetic) if graph else Counter()
    placed = Counter(_listed_for_cpu(log))
    if f"All nodes placed on [{CPUProviderOptions.provider}]" in log:  # It then lists none.
        placed = no_kernel | computing
    return +Counter(
        {
            node: min(count, computing[node]) if node in everything else count
            for node, count in placed.items()
            if node in no_kernel or node[1] not in chosen
        }
    )


def runs_on_cpu(nodes: Counter[NodeId], *, after_tensorrt: bool) -> Finding:
    operators = Counter(operator for operator, _ in nodes.elements())
    counts = all_of((f"{count} {operator}" for operator, count in operators.most_common()), most=10)
    names = [name for operator, name in nodes if name and operator == operators.most_common()[0][0]]
    predicate = (
        f"has {counts} node{'s' * (nodes.total() > 1)} that CUDA leaves to the CPU"
        + (f", such as {names[0]}" if names else "")
        + (". Unless TensorRT takes them, each" if after_tensorrt else ". Each")
        + " run copies tensors to the CPU and back"
    )
    if any(map(_QUANTIZED.search, operators)):
        return warning(Code.RUNS_ON_CPU, "model", predicate, "it is quantized for CPUs: use its float or float16 form")
    return warning(Code.RUNS_ON_CPU, "model", predicate, "export it with operators, types and an opset that CUDA has")


def _listed_for_cpu(log: str) -> Iterator[NodeId]:
    provider = None
    for heading, operator, name in re.findall(r"(?m)Node\(s\) placed on \[(\w+)\]|Ep\] +(\w+) \((.*)\)$", log):
        provider = heading or provider
        if operator and provider == CPUProviderOptions.provider:
            yield operator, name
