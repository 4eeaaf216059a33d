"""onnx's own shape inference."""

import onnx

from epconfig.model.data import ModelData
from epconfig.model.editing import port_of_value
from epconfig.model.ports import Port


def inferred_outputs(model: ModelData) -> list[Port]:
    """Empty where it gives up on the model as a whole, which onnxruntime may still take."""
    try:
        inferred = onnx.shape_inference.infer_shapes(model.content or b"", data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []
    return [port_of_value(value, "output") for value in inferred.graph.output]
