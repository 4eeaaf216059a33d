"""Settings that name things in the model. onnxruntime passes over a name that matches nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from epconfig.checks.shapes import written_bounds
from epconfig.config.setup import Setup
from epconfig.errors import Code, Finding, error, warning
from epconfig.model.data import ModelData
from epconfig.model.inspection import Inspection
from epconfig.options.entries import EXTERNAL_DATA_FOLDER
from epconfig.options.names import suggest
from epconfig.options.provider import profile_keys, short_name
from epconfig.options.session import native_entries

if TYPE_CHECKING:
    from epconfig.model.graph import Graph


def inspect(setup: Setup, model: ModelData) -> Inspection:
    return Inspection(model, native_entries(setup.session).get(EXTERNAL_DATA_FOLDER))


def check_model(setup: Setup, inspection: Inspection) -> Iterator[Finding]:
    """Reads the graph only if a setting names something in it."""
    profiles = list(_profiles(setup))
    is_needed = profiles or setup.session.free_dimensions or setup.session.free_dimension_denotations
    if is_needed and (graph := inspection.graph):
        yield from _free_dimensions(setup, graph)
        for key, name, rank in profiles:
            yield from _profile(graph, key, name, rank)


def _profiles(setup: Setup) -> Iterator[tuple[str, str, int]]:
    """The key, tensor name and rank of each profile that will be sent."""
    for provider in setup.providers:
        if keys := profile_keys(provider):
            for name, profile in setup.shapes.items():
                yield f"shapes.{name}", name, len(profile.min)
            for smallest in written_bounds(provider)[:1]:
                for name, shapes in smallest.items():
                    yield f"{short_name(provider)}.{keys[0]}", name, len(shapes[0])


def _profile(graph: "Graph", key: str, name: str, rank: int) -> Iterator[Finding]:
    if name not in graph.inputs and name not in graph.inner_tensors:  # A tensor that feeds a subgraph may have one.
        predicate = f"is ignored for {name}: the model has no such input"
        yield warning(Code.MODEL_MISMATCH, key, predicate, suggest(name, graph.inputs))
    # For an input that holds a shape, the profile's numbers are its values, one for each element.
    elif (dimensions := graph.inputs.get(name)) and rank != len(dimensions) and dimensions != [rank]:
        predicate = f"gives {name} {rank} dimensions, but in the model it has {len(dimensions)}"
        yield error(Code.MODEL_MISMATCH, key, predicate, "write every dimension, the fixed ones too")


def _free_dimensions(setup: Setup, graph: "Graph") -> Iterator[Finding]:
    predicate = "is ignored: no input of the model has such a dimension"
    for name in setup.session.free_dimensions:
        if name not in graph.dimension_names:
            key = f"session.free_dimensions.{name}"
            yield warning(Code.MODEL_MISMATCH, key, predicate, suggest(name, graph.dimension_names))
    for name in setup.session.free_dimension_denotations:
        if name.lower() not in map(str.lower, graph.denotations):  # onnxruntime ignores their case.
            key = f"session.free_dimension_denotations.{name}"
            yield warning(Code.MODEL_MISMATCH, key, predicate, suggest(name, graph.denotations))
