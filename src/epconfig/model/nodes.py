"""A graph's nodes, each with what its inputs are computed from."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import reduce
from math import prod
from operator import or_
from typing import NamedTuple

from epconfig.model.messages import FunctionProto, GraphProto, NodeProto, TensorProto

# A constant with more elements than this is no shape, axis list or index.
_LARGEST_SMALL_CONSTANT = 64
_RANDOM = ("Random", "Bernoulli", "Multinomial")
COUNTING = ("NonZero", "Unique", "Compress", "NonMaxSuppression")
"""Operators whose input's values decide their output's size."""


class Basis(Flag):
    SMALL_CONSTANTS = 0
    BULK = auto()
    """Weights, or other large tensors that are the same in each run of one shape."""
    SHAPES = auto()
    DATA = auto()
    COUNTS = auto()
    """Sizes that the data decides, such as that of NonZero's output."""


class Node(NamedTuple):
    op_type: str
    name: str
    basis: Basis
    has_subgraph: bool
    is_nested: bool
    """It lies in a subgraph. A function is none, as onnxruntime inlines it."""

    @property
    def is_shape_arithmetic(self) -> bool:
        return not self.basis & (Basis.BULK | Basis.DATA)

    @property
    def branches_on_data(self) -> bool:
        """Control flow that no optimizer can remove. An If on constants or on fixed shapes is folded away."""
        return self.has_subgraph and (self.op_type != "If" or Basis.DATA in self.basis)

    def may_branch(self, *, has_dynamic_inputs: bool) -> bool:
        """Control flow that an optimizer may be unable to remove."""
        on_sizes = bool(self.basis) if has_dynamic_inputs else Basis.COUNTS in self.basis
        return self.branches_on_data or (self.has_subgraph and on_sizes)


def nodes_of(graph: GraphProto, functions: Iterable[FunctionProto]) -> tuple[Node, ...]:
    """A function's nodes are listed once for each kind of input that it is called with."""
    walk = _Walk({(function.domain, function.name, function.overload): function for function in functions})
    walk.through(graph.node, ChainMap(_constants(graph)), is_nested=False)
    return tuple(walk.nodes)


def tensors_read(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from tensors_read_by(node)


def tensors_read_by(node: NodeProto) -> Iterator[str]:
    """A subgraph can read any tensor around it."""
    yield from node.input
    for subgraph in subgraphs_of(node):
        yield from tensors_read(subgraph)
        yield from (output.name for output in subgraph.output)


@dataclass
class _Walk:
    functions: dict[tuple[str, str, str], FunctionProto]
    nodes: list[Node] = field(default_factory=list)
    _calls: dict[object, list[Basis]] = field(default_factory=dict)

    def through(self, nodes: Iterable[NodeProto], known: ChainMap[str, Basis], *, is_nested: bool) -> None:
        """Fills in `known`. A tensor that is not in it is an input."""
        for node in nodes:
            if function := self.functions.get((node.domain, node.op_type, node.overload)):
                arguments = tuple(_basis_of([name], known) for name in node.input)
                known.update(zip(node.output, self._call(function, arguments, is_nested=is_nested), strict=False))
                continue
            basis = Basis.DATA if str(node.op_type).startswith(_RANDOM) else _basis_of(node.input, known)
            result, subgraphs = _result_of(node, basis), subgraphs_of(node)
            for subgraph in subgraphs:
                inner = known.new_child(_constants(subgraph))
                self.through(subgraph.node, inner, is_nested=True)
                result |= _basis_of((output.name for output in subgraph.output), inner)
            known.update(dict.fromkeys(node.output, result))
            self.nodes.append(Node(str(node.op_type), str(node.name), basis, bool(subgraphs), is_nested))

    def _call(self, function: FunctionProto, arguments: tuple[Basis, ...], *, is_nested: bool) -> list[Basis]:
        if (call := (id(function), arguments, is_nested)) not in self._calls:
            known = ChainMap(dict(zip(function.input, arguments, strict=False)))
            self.through(function.node, known, is_nested=is_nested)
            self._calls[call] = [_basis_of([name], known) for name in function.output]
        return self._calls[call]


def _result_of(node: NodeProto, basis: Basis) -> Basis:
    tensor = node.attribute[0].t if node.attribute else TensorProto()
    match node.op_type:
        case "Shape" | "Size":
            return Basis.SHAPES | basis & Basis.COUNTS
        case "Constant":
            return _constant(tensor.dims)
        case "ConstantOfShape" if tensor.data_type != TensorProto.INT64:  # Exporters build shapes with int64 ones.
            return basis | Basis.BULK
        case "Range" | "Expand" | "Tile":
            return basis | Basis.BULK
        case operator if operator in COUNTING and Basis.DATA in basis:
            return basis | Basis.COUNTS
    return basis


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _basis_of(tensors: Iterable[str], known: ChainMap[str, Basis]) -> Basis:
    return reduce(or_, (known.get(name, Basis.DATA) for name in tensors if name), Basis.SMALL_CONSTANTS)


def _constants(graph: GraphProto) -> dict[str, Basis]:
    return {tensor.name: _constant(tensor.dims) for tensor in graph.initializer}


def _constant(dims: Iterable[int]) -> Basis:
    return Basis.BULK if prod(dims) > _LARGEST_SMALL_CONSTANT else Basis.SMALL_CONSTANTS
