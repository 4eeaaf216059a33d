"""A graph's nodes, each with what its inputs are computed from."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from enum import Flag, auto
from functools import reduce
from math import prod
from operator import or_
from typing import NamedTuple

from epconfig.model.messages import GraphProto, NodeProto

# A constant with more elements than this is no shape, axis list or index.
_LARGEST_SMALL_CONSTANT = 64
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Basis(Flag):
    SMALL_CONSTANTS = 0
    BULK = auto()
    """Weights, or other large tensors that are the same in each run of one shape."""
    SHAPES = auto()
    DATA = auto()


class Node(NamedTuple):
    op_type: str
    name: str
    basis: Basis
    has_subgraph: bool
    is_nested: bool
    """It lies in a subgraph or a function."""

    @property
    def is_shape_arithmetic(self) -> bool:
        return not self.basis & (Basis.BULK | Basis.DATA)

    @property
    def branches_on_data(self) -> bool:
        """Control flow that no optimizer can remove. An If on constants or on fixed shapes is folded away."""
        return self.has_subgraph and (self.op_type != "If" or Basis.DATA in self.basis)


def nodes_of(graph: GraphProto, functions: Iterable[Iterable[NodeProto]]) -> tuple[Node, ...]:
    nodes = list(_walk(graph.node, ChainMap(_constants(graph)), is_nested=False))
    for body in functions:
        nodes += _walk(body, ChainMap(), is_nested=True)
    return tuple(nodes)


def tensors_read(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for subgraph in _subgraphs(node):
            yield from tensors_read(subgraph)


def _walk(nodes: Iterable[NodeProto], known: ChainMap[str, Basis], *, is_nested: bool) -> Iterator[Node]:
    """Fills in `known`. A tensor that is not in it is an input."""
    for node in nodes:
        basis = result = _basis_of(node.input, known)
        subgraphs = _subgraphs(node)
        for subgraph in subgraphs:
            inner = known.new_child(_constants(subgraph))
            yield from _walk(subgraph.node, inner, is_nested=True)
            result |= _basis_of((output.name for output in subgraph.output), inner)
        op_type = str(node.op_type)
        if op_type in ("Shape", "Size"):
            result = Basis.SHAPES
        elif op_type.startswith(_RANDOM):
            basis = result = Basis.DATA
        elif op_type == "Range":
            result |= Basis.BULK
        elif op_type == "Constant":
            result = _constant(node.attribute[0].t.dims if node.attribute else ())
        known.update(dict.fromkeys(node.output, result))
        yield Node(op_type, str(node.name), basis, bool(subgraphs), is_nested)


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _basis_of(tensors: Iterable[str], known: ChainMap[str, Basis]) -> Basis:
    return reduce(or_, (known.get(name, Basis.DATA) for name in tensors if name), Basis.SMALL_CONSTANTS)


def _constants(graph: GraphProto) -> dict[str, Basis]:
    return {tensor.name: _constant(tensor.dims) for tensor in graph.initializer}


def _constant(dims: Iterable[int]) -> Basis:
    return Basis.BULK if prod(dims) > _LARGEST_SMALL_CONSTANT else Basis.SMALL_CONSTANTS
