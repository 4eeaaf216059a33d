"""The facts about a graph that settings depend on. External weights are never read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from epconfig.model.data import ModelData, damaged
from epconfig.model.messages import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto
from epconfig.model.nodes import Node, nodes_of, tensors_read


class Dimension(NamedTuple):
    size: int | None
    """None for a dynamic one."""
    name: str
    denotation: str


class Input(NamedTuple):
    dimensions: tuple[Dimension, ...] | None
    """None if even the rank is unknown."""
    is_integer: bool
    feeds_kernels: bool
    """It is a tensor of numbers, and some node reads it."""


@dataclass(frozen=True)
class Graph:
    ir_version: int
    opsets: dict[str, int]
    inputs: dict[str, Input]
    inner_tensors: frozenset[str]
    nodes: tuple[Node, ...]
    external_data: dict[str, int]
    """Each external file, as the model names it, with the least size that it can have."""
    smallest_external: int | None
    """The size of the smallest tensor in those files."""

    @cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op_type for node in self.nodes)

    @property
    def dimensions(self) -> list[Dimension]:
        return [dimension for tensor in self.inputs.values() for dimension in tensor.dimensions or ()]


def read_proto(model: ModelData) -> ModelProto:
    try:
        proto: ModelProto = ModelProto.FromString(Path(model.path).read_bytes() if model.path else model.content or b"")
    except (DecodeError, ValueError) as failure:
        raise damaged(model) from failure
    if not proto.HasField("graph") or not proto.opset_import:
        raise damaged(model)
    return proto


def read_graph(model: ModelData) -> Graph:
    proto = read_proto(model)
    stored = extents_in(proto, model)
    try:
        nodes = nodes_of(proto.graph, proto.functions)
    except (ValueError, RecursionError) as failure:  # The last is from a function that calls itself.
        raise damaged(model) from failure
    graph = proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    read = set(tensors_read(graph))
    return Graph(
        ir_version=proto.ir_version,
        opsets={opset.domain or "ai.onnx": opset.version for opset in proto.opset_import},
        inputs={
            str(value.name): _input(value.type.tensor_type, is_read=value.name in read)
            for value in graph.input
            if value.name not in weights
        },
        inner_tensors=frozenset(name for node in graph.node for name in node.output),
        nodes=nodes,
        external_data={file: end for file, end, _ in stored},
        smallest_external=min((length for _, _, length in stored), default=None),
    )


def _input(tensor: TypeProto.Tensor, *, is_read: bool) -> Input:
    dimensions = tuple(
        Dimension(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None,
            str(dim.dim_param),
            str(dim.denotation),
        )
        for dim in tensor.shape.dim
    )
    return Input(
        dimensions if tensor.HasField("shape") else None,
        is_integer=tensor.elem_type in (TensorProto.INT32, TensorProto.INT64),
        feeds_kernels=is_read and tensor.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING),
    )


def extents_in(proto: ModelProto, model: ModelData) -> list[tuple[str, int, int]]:
    """The file, end and length of each external tensor, in that order."""
    extents = []
    try:
        for tensor in external_tensors(proto):
            stored = {entry.key: entry.value for entry in tensor.external_data}
            length = int(stored.get("length", 0))
            extents.append((stored.get("location", ""), int(stored.get("offset", 0)) + length, length))
    except ValueError as failure:
        raise damaged(model) from failure
    return sorted(extents)


def external_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    nodes = [node for function in proto.functions for node in function.node]
    for tensor in (*_tensors_of_graph(proto.graph), *(tensor for node in nodes for tensor in _tensors_of_node(node))):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield tensor


def _tensors_of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _tensors_of_node(node)


def _tensors_of_node(node: NodeProto) -> Iterator[TensorProto]:
    for attribute in node.attribute:
        yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        for graph in (attribute.g, *attribute.graphs):
            yield from _tensors_of_graph(graph)
