"""One trial run of a session, on given or generated input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from epconfig.errors import BindingError, ModelError
from epconfig.execution.signature import Signature
from epconfig.model.elements import BFLOAT16, STRING
from epconfig.model.ports import Port
from epconfig.runtime.failures import cause_of


def run_once(session: Any, given: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Each output by name. An input that is not given is generated, in its shape from `shapes` if it has one."""
    signature = Signature(session)
    feeds = {name: _fitted(signature.input(name), array) for name, array in given.items()}
    inputs = [signature.inputs[declared.name] for declared in session.get_inputs()]
    missing = [port for port in inputs if port.name not in feeds]
    sizes = _named_sizes(inputs, {**shapes, **{name: array.shape for name, array in feeds.items()}})
    random = np.random.default_rng(0)
    for port in missing:
        if not port.is_optional:
            feeds[port.name] = _generated(port, shapes.get(port.name), sizes, random)
    try:
        outputs = session.run(None, feeds)
    except Exception as failure:
        advice = "; some input was generated and may not suit it: pass --input NAME=FILE.npy" if missing else ""
        raise ModelError(f"the model failed to run: {cause_of(failure).rstrip('.')}{advice}") from failure
    return {declared.name: output for declared, output in zip(session.get_outputs(), outputs, strict=True)}


def _fitted(port: Port, array: Any) -> Any:
    # onnxruntime reads the other byte order as garbage.
    array = array.astype(STRING if array.dtype.kind == "U" else array.dtype.newbyteorder("="), copy=False)
    port.check_dtype(array.dtype)
    port.check_shape(array.shape, {})
    return array


def _named_sizes(inputs: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> dict[str | None, int]:
    """Inputs that share a dimension's name must agree on its size."""
    declared_shapes = {port.name: port.dims or () for port in inputs}
    return {
        dimension: size
        for name, shape in shapes.items()
        for dimension, size in zip(declared_shapes.get(name, ()), shape, strict=False)
        if isinstance(dimension, str)
    }


def _generated(port: Port, usual: Sequence[int] | None, sizes: Mapping[str | None, int], random: Any) -> Any:
    if (dtype := port.dtype) is None or dtype == BFLOAT16:
        raise BindingError(f"{port} is a {port.type}, which cannot be generated or given as .npy")
    dims = port.dims or ()
    if usual is None or len(usual) != len(dims):
        usual = [1] * len(dims)
    shape = [
        dimension if isinstance(dimension, int) else sizes.get(dimension, size)
        for dimension, size in zip(dims, usual, strict=True)
    ]
    try:
        if dtype.kind == "f":
            return np.asarray(random.random(shape), dtype)
        # A one is a valid token, mask and length, where a random integer or a zero is often not.
        return np.full(shape, "text" if dtype.kind == "O" else 1, dtype)
    except (MemoryError, ValueError):
        raise BindingError(f"{port}, of shape {shape}, is too large to generate") from None
