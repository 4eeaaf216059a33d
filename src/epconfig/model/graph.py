"""The facts about a graph that settings depend on. External weights are never read."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from google.protobuf.message import DecodeError

from epconfig.model.data import ModelData, damaged


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, list[int | None] | None]
    """Each input's dimensions: None for a dynamic one, and for the whole shape if even its rank is unknown."""
    inner_tensors: frozenset[str]
    dimension_names: frozenset[str]
    denotations: frozenset[str]
    external_data: dict[str, int]
    """Each external file, as the model names it, with the least size that it can have."""
    smallest_external: int | None
    """The size of the smallest tensor in those files."""


def read_graph(model: ModelData) -> Graph:
    try:
        if model.path:
            proto = onnx.load_model(model.path, format="protobuf", load_external_data=False)
        else:
            proto = onnx.load_model_from_string(model.content or b"")
        stored = list(_stored_outside(proto))
    except (DecodeError, ValueError) as failure:
        raise damaged(model) from failure
    if not proto.HasField("graph") or not proto.opset_import:
        raise damaged(model)
    graph = proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    tensors = {value.name: value.type.tensor_type for value in graph.input if value.name not in weights}
    dimensions = [dimension for tensor in tensors.values() for dimension in tensor.shape.dim]
    return Graph(
        inputs={
            name: [dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor.shape.dim]
            if tensor.HasField("shape")
            else None
            for name, tensor in tensors.items()
        },
        inner_tensors=frozenset(name for node in graph.node for name in node.output),
        dimension_names=frozenset(filter(None, (dimension.dim_param for dimension in dimensions))),
        denotations=frozenset(filter(None, (dimension.denotation for dimension in dimensions))),
        external_data={file: end for file, end, _ in sorted(stored)},
        smallest_external=min((length for _, _, length in stored), default=None),
    )


def _stored_outside(proto: onnx.ModelProto) -> Iterator[tuple[str, int, int]]:
    """The file, end and length of each external tensor."""
    nodes = [node for function in proto.functions for node in function.node]
    for tensor in (*_tensors_of_graph(proto.graph), *(tensor for node in nodes for tensor in _tensors_of_node(node))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            stored = {entry.key: entry.value for entry in tensor.external_data}
            length = int(stored.get("length", 0))
            yield stored.get("location", ""), int(stored.get("offset", 0)) + length, length


def _tensors_of_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _tensors_of_node(node)


def _tensors_of_node(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        for graph in (attribute.g, *attribute.graphs):
            yield from _tensors_of_graph(graph)
