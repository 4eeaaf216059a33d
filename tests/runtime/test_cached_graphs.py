"""Graphs that are hard to save and load again. Releases differ here, so this runs on each of them."""

import numpy as np
import onnx
import pytest

from epconfig import SessionFactory
from tests.support.findings import logged
from tests.support.models import RELEASE, parse

RANDOM = np.random.default_rng(0)
FOUR_BITS = "com.microsoft.MatMulNBits <K = 64, N = 64, bits = 4, block_size = 32, accuracy_level = 4>"


def floats(*shape):
    return RANDOM.normal(0, 0.2, shape).astype(np.float32)


def two_layers(layer, **weights):
    """Two, so that one layer could be given the other's packed weights."""
    own = [{name: f"{name}{index}" for name in weights} for index in range(2)]
    body = layer.format(x="x", y="h", **own[0]) + " " + layer.format(x="h", y="y", **own[1])
    return body, {names[name]: make() for names in own for name, make in weights.items()}


def square():
    return floats(64, 64)


def octets(*shape):
    return lambda: RANDOM.integers(0, 256, shape, np.uint8)


AS_SEQUENCE = "{y}a = Constant <value_ints = [4, 1, 64]> () {y}s = Reshape({x}, {y}a) {y}b = Shape({x})"
PACKERS = {
    "MatMul": two_layers("{y} = MatMul({x}, {w})", w=square),
    "FusedMatMul": two_layers("{y} = com.microsoft.FusedMatMul <alpha = 0.5> ({x}, {w})", w=square),
    "Gemm": two_layers("{y} = Gemm <transB = 1> ({x}, {w})", w=square),
    "FusedGemm": two_layers("{y}g = Gemm({x}, {w}) {y} = Relu({y}g)", w=square),
    "ConvTranspose": two_layers(
        AS_SEQUENCE
        + " {y}t = Transpose <perm = [0, 2, 1]> ({y}s) {y}c = ConvTranspose({y}t, {w}) {y} = Reshape({y}c, {y}b)",
        w=lambda: floats(64, 64, 1),
    ),
    "LSTM": two_layers(
        AS_SEQUENCE + " {y}c = LSTM <hidden_size = 64> ({y}s, {w}, {r}) {y} = Reshape({y}c, {y}b)",
        w=lambda: floats(1, 256, 64),
        r=lambda: floats(1, 256, 64),
    ),
    "MatMulNBits": two_layers("{y} = " + FOUR_BITS + " ({x}, {w}, {s})", w=octets(64, 2, 16), s=lambda: floats(128)),
    "DynamicQuantizeMatMul": two_layers(
        "{y} = com.microsoft.DynamicQuantizeMatMul({x}, {w}, {s})", w=octets(64, 64), s=lambda: floats(1) / 100
    ),
}
BRANCH = "t () => (float[4, 64] a) { a = MatMul(x, inner) }"
ODD = {
    "strings": ("y = Relu(x) z = Identity(words)", {"words": np.array(["word"] * 2000, object)}),
    "branch": (f"y = If(c) <then_branch = {BRANCH}, else_branch = e () => (float[4, 64] b) {{ b = Abs(x) }}>", {}),
}


def saved(path, body, weights):
    extra = ", string[2000] z" * ("words" in weights)
    model = parse(f"g (float[4, 64] x, bool c) => (float[4, 64] y{extra}) {{ {body} }}")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    if "inner" in body:
        model.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(square(), "inner"))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


@pytest.mark.parametrize("name", PACKERS | ODD)
def test_the_cache_gives_the_same_bits_or_says_once_and_for_all_why_it_cannot(tmp_path, name):
    model, feeds = saved(tmp_path / "model.onnx", *(PACKERS | ODD)[name]), {"x": floats(4, 64), "c": np.array(True)}
    if name == "strings" and RELEASE in ((1, 24), (1, 25)):
        pytest.skip("these releases do not load the model at all")
    expected = SessionFactory(["cpu"]).create(model).run(None, feeds)
    assert np.isfinite(expected[0]).all()
    with logged() as warnings:
        sessions = [SessionFactory(["cpu"], cache_dir=tmp_path / "cache").create(model) for _ in range(2)]
    for session in sessions:
        np.testing.assert_equal(session.run(None, feeds), expected)
    assert sessions[1].report.cache.status in (["hit"] if name in PACKERS else ["hit", "unused"]), warnings
    assert not [warning for warning in warnings if "full" in warning or ".part" in warning]
