import pytest

from tests.interop.support import export, imported
from tests.support.commands import epconfig

BOTH = """
    providers = ["tensorrt", "cuda"]
    tensorrt.trt_fp16_enable = true
    cuda.use_tf32 = false
    session.intra_op_num_threads = 2
"""


def test_the_string_is_the_first_providers_unless_another_is_named():
    threads = "session.intra_op_num_threads"
    assert export(BOTH, "java") == ("device_id=0;trt_fp16_enable=true;\n", ["providers", "cuda.use_tf32", threads])
    assert export(BOTH, "java", "--provider", "CUDAExecutionProvider") == (
        "device_id=0;use_tf32=0;\n",
        ["providers", "tensorrt.trt_fp16_enable", threads],
    )


def test_a_value_that_java_would_cut_is_reported_and_one_with_spaces_stays():
    config = """
        providers = ["tensorrt"]
        tensorrt.trt_extra_plugin_lib_paths = ["/a.so", "/b.so"]
        tensorrt.unchecked = { equal = "a=b", empty = "", spaced = "a b " }
    """
    text, lost = export(config, "java")
    assert text == "device_id=0;spaced=a b ;\n"
    assert lost == ["tensorrt.trt_extra_plugin_lib_paths", "tensorrt.unchecked.equal", "tensorrt.unchecked.empty"]


@pytest.mark.parametrize(
    ("text", "provider"),
    [
        ("device_id=1;gpu_mem_limit=2147483648;", "cuda"),
        ("device_id=1;trt_fp16_enable=1", "tensorrt"),
        ('"use_tf32=0;"\n', "cuda"),
        ("OrtTensorRTProviderOptions(device_id=1;)", "tensorrt"),
        (";", "cpu"),
        ("MLComputeUnits=ALL;", "coreml"),
    ],
)
def test_the_provider_is_told_from_the_keys(text, provider):
    config, findings = imported(text, "java")
    assert (config["providers"][0], findings) == (provider, [])


def test_keys_that_several_providers_have_need_the_provider_named(write):
    result = epconfig("import", write("device_id=1;", "options"), "--from", "java")
    assert (result.exit_code, "--provider" in result.stderr) == (2, True)
    assert imported("device_id=1;", "java", "--provider", "cuda")[0]["cuda"] == {"device_id": 1}


@pytest.mark.parametrize(
    ("pair", "finding"),
    [
        ("gpu_mem_limit=4GiB", "error invalid-value cuda.gpu_mem_limit"),
        ("prefer_nhwc=yes", "error invalid-value cuda.prefer_nhwc"),
        ("cudnn_conv_algo_search=heuristic", "error invalid-value cuda.cudnn_conv_algo_search"),
        (" device_id=1", "error unknown-option cuda. device_id"),
        ("device_id=", "error syntax-error"),
        ("device_id=1=2", "error syntax-error"),
        ("unchecked=1", "error unknown-option cuda.unchecked"),
        ("user_compute_stream=1234", "error library-only cuda.user_compute_stream"),
        ("prefer_nhwc", "warning ignored-option"),
        ("use_tf32=1", "warning duplicate-key cuda.use_tf32"),
    ],
)
def test_what_java_would_refuse_or_skip_is_found(pair, finding):
    assert imported(f"use_tf32=0;{pair};", "java")[1] == [f"1 {finding}"]
