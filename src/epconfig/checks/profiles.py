"""TensorRT's shape profiles, against the model's inputs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from epconfig.checks.dimensions import dynamic_inputs, size_of
from epconfig.checks.shapes import written_bounds
from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, info, warning
from epconfig.model.inspection import Inspection
from epconfig.options.names import all_of, suggest
from epconfig.options.provider import profile_keys, short_name
from epconfig.options.tensorrt import TensorRTProviderOptions

if TYPE_CHECKING:
    from epconfig.model.graph import Input


class Profile(NamedTuple):
    key: str
    tensor: str
    ranges: list[tuple[int, ...]]
    """The min, opt and max of each dimension."""


def profiles_of(setup: Setup) -> Iterator[Profile]:
    """Each profile that will be sent. Of several for one tensor, the first: onnxruntime selects no other."""
    for provider in setup.providers:
        if keys := profile_keys(provider):
            for name, profile in setup.shapes.items():
                yield Profile(f"shapes.{name}", name, list(zip(profile.min, profile.opt, profile.max, strict=False)))
            bounds = written_bounds(provider)
            for name in bounds[0] if bounds else ():
                ranges = zip(*(bound[name][0] for bound in bounds if name in bound), strict=False)
                yield Profile(f"{short_name(provider)}.{keys[0]}", name, list(ranges))


def fit_the_inputs(setup: Setup, inspection: Inspection) -> Iterator[Finding]:
    profiles = list(profiles_of(setup))
    if not profiles or not (graph := inspection.graph):
        return
    first_with_name: dict[str, tuple[str, tuple[int, ...]]] = {}
    for count, (key, name, ranges) in enumerate(profiles):
        tensor = graph.inputs.get(name)
        if tensor is None and name not in graph.inner_tensors:  # A tensor that feeds a subgraph may have one.
            hint = suggest(name, graph.inputs) if count < len(graph.inputs) else None
            hint = hint or (f"it has {all_of(graph.inputs)}" if graph.inputs else None)
            yield warning(Code.MODEL_MISMATCH, key, f"is ignored for {name}: the model has no such input", hint)
        if not tensor or not tensor.dimensions or _may_hold_a_shape(tensor, len(ranges)):
            continue
        if len(ranges) != len(tensor.dimensions):
            predicate = f"gives {name} {len(ranges)} dimensions, but in the model it has {len(tensor.dimensions)}"
            yield error(Code.MODEL_MISMATCH, key, predicate, "write every dimension, the fixed ones too")
            continue
        for axis, (dimension, sizes) in enumerate(zip(tensor.dimensions, ranges, strict=True)):
            if (size := size_of(dimension, setup)) is not None:
                if set(sizes) != {size}:
                    predicate = f"is ignored for dimension {axis} of {name}, which is fixed at {size}"
                    yield warning(Code.MODEL_MISMATCH, key, predicate, f"write {size} there in min, opt and max")
            elif dimension.name:
                other, other_sizes = first_with_name.setdefault(dimension.name, (name, sizes))
                if other_sizes != sizes:
                    predicate = (
                        f"gives {dimension.name} the sizes {sizes} in {name}, but {other_sizes} in {other}; "
                        "TensorRT takes dimensions of one name to be equal, and can fail the build"
                    )
                    yield warning(Code.MODEL_MISMATCH, key, predicate, "give both the same min, opt and max")


def cover_the_dynamic_inputs(setup: Setup, inspection: Inspection) -> Iterator[Finding]:
    tensorrt = setup.listed(TensorRTProviderOptions)
    if not tensorrt or any(key.startswith(("shapes", "tensorrt.trt_profile")) for key in setup.refused):
        return
    written = [setup.option_key(tensorrt, key) for key in profile_keys(tensorrt) if key in tensorrt.options]
    profiled = {profile.tensor for profile in profiles_of(setup)}
    graph = None if written and not profiled else inspection.graph  # Those strings are unchecked, or incomplete.
    if not graph or "EPContext" in graph.op_types:  # A context model's engine is already built.
        return
    if not (left_out := [name for name in dynamic_inputs(graph, setup) if name not in profiled]):
        return
    key, names = written[0] if written else "shapes", all_of(left_out)
    hint = f"give a min, opt and max for {'each' if left_out[1:] else 'it'}"
    if not profiled:
        predicate = f"is not set, so TensorRT builds its engine in the first run, and again for a new size of {names}"
        found = warning(Code.MISSING_PROFILE, key, predicate, f"{hint} under shapes")
        yield setup.provenance.locate(found, otherwise="providers")
    elif tensorrt.trt_op_types_to_exclude or profiled & graph.inner_tensors:  # TensorRT is to take only a part.
        yield info(Code.MISSING_PROFILE, key, f"leaves out {names}, which works only outside TensorRT's part", hint)
    else:
        predicate = f"leaves out {names}; once one dynamic input has a profile, TensorRT refuses to build without all"
        yield error(Code.MISSING_PROFILE, key, predicate, hint)


def _may_hold_a_shape(tensor: "Input", length: int) -> bool:
    """For such an input, the profile's numbers are its values, one for each element."""
    return tensor.is_integer and [dimension.size for dimension in tensor.dimensions or ()] == [length]
