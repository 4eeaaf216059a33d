import pytest

from epconfig.codes import Code
from epconfig.config.catalogue import catalogue
from tests.support.commands import as_json, epconfig


def test_every_option_and_code_is_explained():
    for name in [*catalogue(), *(code.value for code in Code)]:
        [match] = as_json("explain", name)["matches"]
        assert match["name"] == name
        assert match["description"].endswith(".")
        assert match["takes"] or match["fix"]


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("GPU-mem-limit", ["cuda.gpu_mem_limit", "rocm.gpu_mem_limit"]),
        ("plugins.qnn.device_metadata.vendor", ["plugins.NAME.device_metadata"]),
        ("CUDAExecutionProvider.use_tf32", ["cuda.use_tf32"]),
        (
            "user_compute_stream",
            [f"{name}.user_compute_stream" for name in ("tensorrt", "tensorrt_rtx", "cuda", "rocm")],
        ),
        ("session.disable_prepacking", ["session.entries.session.disable_prepacking"]),
        ("ep.cuda.anything", ["session.entries.ep.cuda.anything"]),
        ("env.prod.shapes.input.1.min", ["shapes.NAME.min"]),
        ("session.free_dimensions.batch", ["session.free_dimensions"]),
        ("trt_load_user_initializer", ["tensorrt.trt_load_user_initializer"]),
        ("Runs_On_CPU", ["runs-on-cpu"]),
    ],
)
def test_a_name_is_found_as_people_and_findings_write_it(typed, names):
    assert [match["name"] for match in as_json("explain", typed)["matches"]] == names


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cudnn_conv_algo_search", "Takes: EXHAUSTIVE, HEURISTIC or DEFAULT"),
        ("trt_bf16_enable", "Since: onnxruntime 1.23"),
        ("prefer_nhwc", "The value true needs onnxruntime 1.21"),
        ("trt_dla_core", "does nothing without trt_dla_enable"),
        ("trt_builder_optimization_level", "from 0 to 5"),
        ("tensorrt", "trt_fp16_enable"),
        ("provider-order", "Fix: list tensorrt, then cuda, then cpu"),
    ],
)
def test_the_text_holds_what_is_declared(name, words):
    assert words in " ".join(epconfig("explain", name).stdout.split())


def test_an_unknown_name_gets_the_nearest():
    result = epconfig("explain", "gpu_mem_limt")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "did you mean gpu_mem_limit?" in result.stderr
