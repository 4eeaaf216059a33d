"""A model cut down to chosen outputs, at fixed input shapes. External weights stay where they are."""

import os
from collections.abc import Callable, Collection, Iterable, MutableSequence, Sequence
from math import prod
from typing import TypeVar

from epconfig.errors import BindingError, ModelError
from epconfig.model.data import ModelData, check_data_file, is_ort_format
from epconfig.model.elements import onnx_type_of
from epconfig.model.graph import extents_in, external_tensors, read_proto
from epconfig.model.inspection import Inspection, lacks_folder
from epconfig.model.messages import TensorProto, ValueInfoProto
from epconfig.model.nodes import tensors_read_by
from epconfig.model.ports import Port, Sizes, check_given, no_such
from epconfig.model.variables import VariableProfile, VariableProfileTable, check_table

Item = TypeVar("Item")

_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# Before this version of the format, every weight must be listed as an input too.
_IR_WITH_UNLISTED_WEIGHTS = 4
# A constant with more elements than this decides no shape.
_LARGEST_SHAPE_DATA = 1024


def optimize(model: ModelData, table: VariableProfileTable) -> ModelData:
    check_table(table)
    if model._optimized_for == table:
        return model
    cut = Cut(model, table.inputs, [profile.name for profile in table.outputs], fixes_shapes=table._fixes_shapes)
    for value, profile in zip(cut.proto.graph.output, table.outputs, strict=True):
        if declared := cut.declared.get(profile.name):
            declared.check_dtype(profile.dtype)
        _describe(value, onnx_type_of(profile.dtype), profile.dims)
    return cut.as_data(table)


class Cut:
    def __init__(
        self, model: ModelData, inputs: Sequence[VariableProfile], outputs: Sequence[str], *, fixes_shapes: bool = True
    ) -> None:
        """With no outputs named, the model's own are kept."""
        if is_ort_format(model):
            raise ModelError(f"{model} is in the .ort format, whose graph cannot be edited: use its ONNX form")
        self._model, self.proto = model, read_proto(model)
        graph = self.proto.graph
        self.declared = {value.name: port_of_value(value, "output") for value in graph.output}
        """The model's own outputs, as its author wrote them."""
        self._folder = Inspection(model).data_folder
        self._has_data_files = any(True for _ in external_tensors(self.proto))
        self._sources = (*model._sources, *filter(None, [model.path]), *self._data_files())
        self._fix_inputs(inputs, fixes_shapes)
        self._keep(outputs or list(self.declared), {profile.name for profile in inputs})
        for path, size in self._data_files().items():
            if self._folder is None:
                raise lacks_folder(model, path)
            check_data_file(path, size, model)
        self._follow_links()

    def without_weights(self) -> ModelData:
        """Large weights become inputs, which is all that shape inference needs of them. This cannot be undone."""
        graph = self.proto.graph
        listed = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if prod(tensor.dims) > _LARGEST_SHAPE_DATA and tensor.name not in listed:
                _describe(graph.input.add(name=tensor.name), _type_named(tensor.data_type), tensor.dims)
        _filter(graph.initializer, lambda tensor: prod(tensor.dims) <= _LARGEST_SHAPE_DATA)
        return self.as_data(None)

    def as_data(self, table: VariableProfileTable | None) -> ModelData:
        folder = self._folder if self._data_files() else None
        return ModelData(None, self.proto.SerializeToString(), folder, _sources=self._sources, _optimized_for=table)

    def _data_files(self) -> dict[str, int]:
        extents = extents_in(self.proto, self._model) if self._has_data_files else ()
        return {os.path.join(self._folder or "", name): end for name, end, _ in extents}

    def _fix_inputs(self, profiles: Iterable[VariableProfile], fixes_shapes: bool) -> None:
        values = {value.name: value for value in self.proto.graph.input}
        sizes: Sizes = {}
        for profile in profiles:
            if profile.name not in values:
                weights = self._weights()
                raise no_such("input", profile.name, [name for name in values if name not in weights])
            port = port_of_value(values[profile.name], "input")
            port.check_dtype(profile.dtype)
            port.check_shape(tuple(size or 0 for size in profile.dims or ()), sizes)
            if fixes_shapes:
                _describe(values[profile.name], port.type, profile.dims)

    def _weights(self) -> set[str]:
        graph = self.proto.graph
        return {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}

    def _keep(self, outputs: Sequence[str], fed: Collection[str]) -> None:
        graph, weights = self.proto.graph, self._weights()
        makers = {name: node for node in graph.node for name in node.output if name}
        tensors = dict.fromkeys([*self.declared, *makers, *(value.name for value in graph.input), *weights])
        needed, pending = set(), list(outputs)
        for name in outputs:
            if name not in tensors:
                raise no_such("tensor", name, tensors)
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += tensors_read_by(makers[name]) if name in makers else ()
        required = [value.name for value in graph.input if value.name in needed and value.name not in weights]
        check_given(required, fed, "the outputs depend on it, so call add_input_profile")

        _filter(graph.node, lambda node: not needed.isdisjoint(filter(None, node.output)))
        kept = needed.intersection(weights).difference(fed)
        _filter(graph.initializer, lambda tensor: tensor.name in kept)
        _filter(graph.sparse_initializer, lambda tensor: tensor.values.name in kept)
        # A weight that is listed as an input could be overridden, so nothing would be inferred from its value.
        listed = kept if self.proto.ir_version < _IR_WITH_UNLISTED_WEIGHTS else set()
        _filter(graph.input, lambda value: value.name in fed or value.name in listed)
        # Exporters record the shapes of their trial input. Only a custom operator's cannot be worked out afresh.
        known = {*_KNOWN_DOMAINS, *(function.domain for function in self.proto.functions)}
        custom = {name for node in graph.node if node.domain not in known for name in node.output}
        _filter(graph.value_info, lambda value: value.name in custom)
        del graph.output[:]
        for name in outputs:
            graph.output.add(name=name)

    def _follow_links(self) -> None:
        """A hub's cache links each file into one folder. onnxruntime allows that for a path, but not for bytes."""
        if not (self._model.path and self._folder and self._has_data_files):
            return
        real_folder = os.path.dirname(os.path.realpath(self._model.path))
        real_files = {path: os.path.realpath(path) for path in self._data_files()}
        if all(path.startswith(os.path.join(real_folder, "")) for path in real_files.values()):
            for tensor in external_tensors(self.proto):
                for entry in tensor.external_data:
                    if entry.key == "location":
                        entry.value = os.path.relpath(real_files[os.path.join(self._folder, entry.value)], real_folder)
            self._folder = real_folder


def port_of_value(value: ValueInfoProto, role: str) -> Port:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return Port(value.name, role, (value.type.WhichOneof("value") or "unknown_type").removesuffix("_type"), None)
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Port(value.name, role, _type_named(tensor.elem_type), dims if tensor.HasField("shape") else None)


def _type_named(element: int) -> str:
    try:
        return f"tensor({TensorProto.DataType.Name(element).lower()})"
    except ValueError:
        raise BindingError(f"the model has an element type, {element}, that this onnx lacks: upgrade it") from None


def _describe(value: ValueInfoProto, onnx_type: str, dims: Iterable[int | None] | None) -> None:
    value.type.Clear()
    tensor = value.type.tensor_type
    tensor.elem_type = TensorProto.DataType.Value(onnx_type.removeprefix("tensor(").rstrip(")").upper())
    if dims is not None:
        tensor.shape.SetInParent()
        for size in dims:
            tensor.shape.dim.add(dim_value=size)


def _filter(items: MutableSequence[Item], is_kept: Callable[[Item], bool]) -> None:
    """In place, since assigning to a repeated field would copy every weight."""
    for index in reversed(range(len(items))):
        if not is_kept(items[index]):
            del items[index]
