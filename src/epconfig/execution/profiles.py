"""VariableProfileTableBuilder: from input shapes and output names to every variable's dtype and dims."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from epconfig.errors import BindingError, ModelError
from epconfig.model.data import ModelData, ModelLike, as_model
from epconfig.model.elements import is_numeric
from epconfig.model.ports import Port
from epconfig.model.variables import VariableProfile, VariableProfileTable
from epconfig.options.names import all_of
from epconfig.runtime.factory import SessionFactory

_MISFIT = re.compile(r"ShapeInferenceError|Incompatible dimensions")
_LARGEST_DIMENSION = 2**63 - 1


class VariableProfileTableBuilder:
    """Each method but `build` returns the builder."""

    def __init__(self) -> None:
        self._inputs: dict[str, VariableProfile] = {}
        self._outputs: dict[str, np.dtype[Any] | None] = {}

    def add_input_profile(self, name: str, dtype: Any, dims: Sequence[int]) -> "VariableProfileTableBuilder":
        """Fix an input's shape. Every input that the outputs depend on needs one."""
        _check_new("input", name, self._inputs)
        sizes: tuple[Any, ...] = tuple(dims) if isinstance(dims, Iterable) and not isinstance(dims, bytes) else (None,)
        if not all(
            isinstance(n, Integral) and not isinstance(n, bool) and 0 <= int(n) <= _LARGEST_DIMENSION for n in sizes
        ):
            raise BindingError(f"input {name} needs dims that are whole numbers, 0 or more, not {dims!r}")
        self._inputs[name] = VariableProfile(name, _dtype("input", name, dtype), tuple(map(int, sizes)))
        return self

    def add_output_name(self, name: str) -> "VariableProfileTableBuilder":
        """Make any tensor of the graph an output. With none named, the model's own outputs are taken."""
        _check_new("output", name, self._outputs)
        self._outputs[name] = None
        return self

    def add_output_profile(self, name: str, dtype: Any) -> "VariableProfileTableBuilder":
        """As `add_output_name`, and `build` checks the dtype."""
        _check_new("output", name, self._outputs)
        self._outputs[name] = _dtype("output", name, dtype)
        return self

    def build(self, data: ModelLike) -> VariableProfileTable:
        """Infer the outputs' dtypes and dims. The model is never run."""
        from epconfig.model.editing import Cut
        from epconfig.model.inference import inferred_outputs

        inputs = tuple(self._inputs.values())
        cut = Cut(as_model(data), inputs, list(self._outputs))
        skeleton = cut.without_weights()
        known: dict[str, list[Port]] = {name: [] for name in self._outputs or cut.declared}
        for port in inferred_outputs(skeleton):
            known[port.name].append(port)
        obstacle = None
        if not all(ports and ports[0].shape_for({}) is not None for ports in known.values()):
            try:
                for port in _folded_outputs(skeleton):
                    known[port.name].append(port)
            except ModelError as failure:  # A custom operator, or one with no CPU kernel, is no mistake.
                obstacle = str(failure).partition("as bytes: ")[2] or str(failure)
                if _MISFIT.search(obstacle):
                    shapes = all_of(f"{profile.name} {list(profile.dims or ())}" for profile in inputs)
                    raise BindingError(f"the model cannot take {shapes}: {obstacle}") from failure
        for name in known.keys() & cut.declared.keys():
            known[name].append(cut.declared[name])
        outputs = tuple(self._inputs.get(name) or _profile(name, ports, obstacle) for name, ports in known.items())
        for profile in outputs:
            if (wanted := self._outputs.get(profile.name)) is not None and wanted != profile.dtype:
                raise BindingError(f"output {profile.name} is {profile.dtype} in the model, not {wanted}")
        return VariableProfileTable(inputs, outputs)


def _check_new(role: str, name: object, added: Iterable[str]) -> None:
    if not isinstance(name, str) or not name:
        raise BindingError(f"an {role} needs a name, not {name!r}")
    if name in added:
        raise BindingError(f"{role} {name} is added twice")


def _dtype(role: str, name: str, given: Any) -> np.dtype[Any]:
    # To numpy, None and "float" mean float64. To ONNX, "float" is float32.
    if given is not None and not (isinstance(given, str) and given == "float"):
        with suppress(TypeError, ValueError, SyntaxError):
            dtype: np.dtype[Any] = np.dtype(given)
            if is_numeric(dtype):
                return dtype
    raise BindingError(f'{role} {name} needs a numeric dtype in native byte order, such as "float32", not {given!r}')


def _folded_outputs(skeleton: ModelData) -> list[Port]:
    """Constant folding settles the shapes that the graph computes, which onnx alone leaves symbolic."""
    settings = {"graph_optimization_level": "basic", "intra_op_num_threads": 1, "log_severity_level": 4}
    session = SessionFactory(["cpu"], session=settings).create(skeleton)
    return [Port.of(declared, "output") for declared in session.get_outputs()]


def _profile(name: str, ports: list[Port], obstacle: str | None) -> VariableProfile:
    """From all that is said of an output, the most trusted first. A dimension's mere name is never trusted."""
    typed = next((port for port in ports if port.type != "unknown"), None)
    if typed is None:
        raise ModelError(f"the type of output {name} cannot be inferred" + (f": {obstacle}" if obstacle else ""))
    if typed.dtype is None or not typed.is_bindable:
        raise BindingError(f"output {name} is a {typed.type}, which has no buffer: run the model with an Executor")
    shapes = [port.dims for port in ports if port.dims is not None]
    axes = zip(*(shape for shape in shapes if len(shape) == len(shapes[0])), strict=True)
    dims = tuple(next((size for size in sizes if isinstance(size, int)), None) for sizes in axes)
    return VariableProfile(name, typed.dtype, dims if shapes else None)
