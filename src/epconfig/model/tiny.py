"""A model for trying a provider or its options, apart from any model of the user's."""

from onnx import parser

_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[2, 2] x) => (float[2, 2] y) { product = MatMul(x, x) y = Relu(product) }
"""


def tiny_model() -> bytes:
    content: bytes = parser.parse_model(_GRAPH).SerializeToString()
    return content
