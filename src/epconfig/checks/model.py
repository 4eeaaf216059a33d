"""The rules that depend on the model, or on which providers load. Each reads the graph only if it applies."""

from collections.abc import Iterator

from epconfig.checks import capture, cuda, dimensions, openvino, profiles, providers, tensorrt
from epconfig.config.setup import Setup
from epconfig.errors import Finding
from epconfig.model.data import ModelData
from epconfig.model.inspection import Inspection
from epconfig.options.entries import EXTERNAL_DATA_FOLDER
from epconfig.options.session import native_entries


def inspect(setup: Setup, model: ModelData) -> Inspection:
    return Inspection(model, native_entries(setup.session).get(EXTERNAL_DATA_FOLDER))


def check_model(setup: Setup, inspection: Inspection) -> Iterator[Finding]:
    """Mistakes that onnxruntime would not stop on."""
    yield from dimensions.names_exist(setup, inspection)
    yield from profiles.fit_the_inputs(setup, inspection)
    yield from tensorrt.excluded_operators(setup, inspection)


def forecast(setup: Setup, inspection: Inspection | None) -> Iterator[Finding]:
    """What will go wrong once these providers load. At creation, onnxruntime has the last word on the errors."""
    yield from capture.has_the_whole_graph(setup)
    yield from providers.can_be_saved(setup)
    yield from tensorrt.can_start(setup)
    yield from tensorrt.context_model(setup, inspection)
    yield from tensorrt.int8_has_scales(setup, inspection)
    if inspection:
        yield from dimensions.sizes_agree(setup, inspection)
        yield from profiles.cover_the_dynamic_inputs(setup, inspection)
        yield from providers.have_fixed_shapes(setup, inspection)
        yield from openvino.fit_the_inputs(setup, inspection)
        yield from capture.suits_the_model(setup, inspection)
        yield from cuda.cudnn_is_allowed(setup, inspection)
