"""One trial run of a session, on given or generated input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from epconfig.errors import BindingError, ModelError
from epconfig.execution.signature import Signature
from epconfig.model.elements import BFLOAT16, STRING, dtype_of
from epconfig.model.ports import Port
from epconfig.runtime.failures import cause_of


def run_once(session: Any, given: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Each output by name. An input that is not given is generated, in its shape from `shapes` if it has one."""
    signature = Signature(session)
    feeds = {name: _fitted(signature.input(name), array) for name, array in given.items()}
    missing = [declared for declared in session.get_inputs() if declared.name not in feeds]
    sizes = _named_sizes(session.get_inputs(), {**shapes, **{name: array.shape for name, array in feeds.items()}})
    random = np.random.default_rng(0)
    for declared in missing:
        if not declared.type.startswith("optional"):
            feeds[declared.name] = _generated(declared, shapes.get(declared.name), sizes, random)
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


def _is_fixed(dimension: object) -> bool:
    return isinstance(dimension, int) and dimension >= 0


def _named_sizes(inputs: Sequence[Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Inputs that share a dimension's name must agree on its size."""
    declared_shapes = {declared.name: declared.shape for declared in inputs}
    return {
        dimension: size
        for name, shape in shapes.items()
        for dimension, size in zip(declared_shapes.get(name, ()), shape, strict=False)
        if isinstance(dimension, str)
    }


def _generated(declared: Any, usual: Sequence[int] | None, sizes: Mapping[str, int], random: Any) -> Any:
    if (dtype := dtype_of(declared.type)) is None or dtype == BFLOAT16:
        raise BindingError(f"input {declared.name} is a {declared.type}, which cannot be generated or given as .npy")
    if usual is None or len(usual) != len(declared.shape):
        usual = [1] * len(declared.shape)
    shape = [
        dimension if _is_fixed(dimension) else sizes.get(dimension, size)
        for dimension, size in zip(declared.shape, usual, strict=True)
    ]
    try:
        if dtype.kind == "f":
            return np.asarray(random.random(shape), dtype)
        # A one is a valid token, mask and length, where a random integer or a zero is often not.
        return np.full(shape, "text" if dtype.kind == "O" else 1, dtype)
    except (MemoryError, ValueError):
        raise BindingError(f"input {declared.name}, of shape {shape}, is too large to generate") from None
