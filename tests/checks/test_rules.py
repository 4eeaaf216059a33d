import pytest

import epconfig
from tests.support.models import matmul

GPU = 'providers = ["tensorrt", "cuda", "cpu"]\n'
PROFILE = "{ min = [1, 64], opt = [2, 64], max = [4, 64] }"


def profiles(smallest, usual, largest):
    bounds = {"min": smallest, "opt": usual, "max": largest}
    return GPU + "".join(f'tensorrt.trt_profile_{bound}_shapes = "{text}"\n' for bound, text in bounds.items() if text)


def verdict(path, **options):
    return [f"{found.severity} {found.code} {found.key}" for found in epconfig.validate(path, **options)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('providers = ["cuda", "CUDAExecutionProvider"]', "error duplicate-provider providers"),
        ('providers = ["cpu"]\nrequire = ["cuda"]', "error require-not-listed require"),
        ('providers = ["cpu", "cuda"]', "warning provider-order providers"),
        ('providers = ["cuda", "tensorrt"]', "warning provider-order providers"),
        ('providers = ["tensorrt", "cpu"]', "warning provider-order providers"),
        (GPU + "tensorrt.device_id = 1", "warning device-mismatch tensorrt.device_id"),
        (GPU + "cuda.gpu_mem_limit = 2048", "warning suspicious-value cuda.gpu_mem_limit"),
        (GPU + "cuda.has_user_compute_stream = true", "error conflicting-options cuda.has_user_compute_stream"),
        (GPU + "cuda.tunable_op_tuning_enable = true", "warning ignored-option cuda.tunable_op_tuning_enable"),
        (GPU + 'tensorrt.trt_engine_cache_path = "e"', "warning ignored-option tensorrt.trt_engine_cache_path"),
        (
            GPU + 'tensorrt = { trt_dump_ep_context_model = true, trt_engine_cache_path = "../e" }',
            "error conflicting-options tensorrt.trt_engine_cache_path",
        ),
        (GPU + "session.inter_op_num_threads = 2", "warning ignored-option session.inter_op_num_threads"),
        (
            GPU + "session.entries.session.disable_cpu_ep_fallback = true",
            "error conflicting-options session.entries.session.disable_cpu_ep_fallback",
        ),
        (
            GPU + 'session = { intra_op_num_threads = 2, entries.session.intra_op_thread_affinities = "1;2" }',
            "error conflicting-options session.entries.session.intra_op_thread_affinities",
        ),
        (
            GPU + "session.entries.ep.cuda.fpa_intb_gemm = 1",
            "warning unknown-option session.entries.ep.cuda.fpa_intb_gemm",
        ),
        (GPU + "shapes.x = { min = [1], opt = [1, 1], max = [1, 1] }", "error invalid-profile shapes.x"),
        (GPU + "shapes.x = { min = [1], opt = [9], max = [8] }", "error invalid-profile shapes.x"),
        (GPU + f'shapes."x:0" = {PROFILE}', "error invalid-profile shapes.x:0"),
        (profiles("a:1", None, "a:2"), "error invalid-profile tensorrt.trt_profile_min_shapes"),
        (profiles("a:1,b:1", "a:1", "a:2,b:2"), "error invalid-profile tensorrt.trt_profile_opt_shapes"),
        (profiles("a:1,a:4", "a:1,a:3", "a:2,a:8"), "error invalid-profile tensorrt.trt_profile_min_shapes"),
        (
            profiles("a:1", "a:1", "a:2") + f"shapes.x = {PROFILE}",
            "error conflicting-options tensorrt.trt_profile_min_shapes",
        ),
        ('providers = ["cuda"]\ntensorrt.trt_fp16_enable = true', "warning ignored-option tensorrt"),
        (f'providers = ["cuda"]\nshapes.x = {PROFILE}', "warning ignored-option shapes"),
        (GPU + 'onnxruntime = ">=1.22"\ncuda.enable_cudnn = false', "error unsupported-release cuda.enable_cudnn"),
        (GPU + 'onnxruntime = "1.20"\ncuda.prefer_nhwc = true', "error unsupported-release cuda.prefer_nhwc"),
        (
            GPU + 'onnxruntime = "1.22"\nsession.entries.mlas.use_lut_gemm = true',
            "warning unsupported-release session.entries.mlas.use_lut_gemm",
        ),
        (
            GPU + "cuda.enable_skip_layer_norm_strict_mode = true",
            "warning ignored-option cuda.enable_skip_layer_norm_strict_mode",
        ),
        (
            GPU + 'onnxruntime = "1.26"\ntensorrt.trt_onnx_model_folder_path = "."',
            "warning unsupported-release tensorrt.trt_onnx_model_folder_path",
        ),
        (GPU + 'model = "absent.onnx"', "warning missing-file model"),
        (
            GPU + 'tensorrt = { trt_int8_enable = true, trt_int8_calibration_table_name = "absent" }',
            "warning missing-file tensorrt.trt_int8_calibration_table_name",
        ),
    ],
)
def test_a_mistake_gets_its_one_finding(write, text, expected):
    assert verdict(write(text)) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        GPU + "device_id = 1",
        GPU + "cuda.tunable_op_tuning_enable = false",
        GPU + 'tensorrt = { trt_engine_cache_enable = true, trt_engine_cache_path = "not/made/yet" }',
        GPU + 'tensorrt = { trt_dump_ep_context_model = true, trt_engine_cache_path = "e" }',
        GPU + 'session = { inter_op_num_threads = 2, execution_mode = "parallel" }',
        GPU + 'session = { intra_op_num_threads = 3, entries.session.intra_op_thread_affinities = "1;2" }',
        GPU + 'onnxruntime = "1.19"\ncuda.prefer_nhwc = false\ncuda.unchecked.enable_cudnn = "0"',
        profiles("a:1x0,a:4x0", "a:1x1,a:4x1", "a:2x9,a:8x9"),
        f'providers = ["cpu"]\nshapes.x = {PROFILE}\ncuda.use_tf32 = false\nenv.prod.providers = ["tensorrt", "cuda"]',
    ],
)
def test_a_config_that_works_gets_no_finding(write, text):
    assert verdict(write(text)) == []


def test_the_table_of_a_provider_that_is_not_listed_is_still_checked(write):
    assert "error invalid-value cuda.device_id" in verdict(write('providers = ["cpu"]\ncuda.device_id = -1'))


def test_the_calibration_table_is_looked_for_in_the_engine_cache(write):
    write(b"table", "engines/int8.bin")
    options = 'trt_int8_enable = true, trt_engine_cache_path = "engines", trt_int8_calibration_table_name = "int8.bin"'
    assert verdict(write(GPU + f"tensorrt = {{ {options} }}")) == []


def test_the_releases_that_are_asked_for_replace_those_of_the_file(write):
    path = write(GPU + 'onnxruntime = "1.32"\ntensorrt.trt_bf16_enable = true')
    assert verdict(path, onnxruntime="1.22") == ["error unsupported-release tensorrt.trt_bf16_enable"]
    assert verdict(path, onnxruntime="1.23") == []


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (f"shapes.x = {PROFILE}", []),
        (f"shapes.p = {PROFILE}", []),
        (f"shapes.xx = {PROFILE}", ["warning model-mismatch shapes.xx"]),
        ("shapes.x = { min = [1], opt = [1], max = [1] }", ["error model-mismatch shapes.x"]),
        ("session.free_dimensions.batch = 2\nsession.free_dimension_denotations.data_batch = 2", []),
        ("session.free_dimensions.bacth = 2", ["warning model-mismatch session.free_dimensions.bacth"]),
        ('session.optimized_model_filepath = "m.onnx"', ["error overwrites-model session.optimized_model_filepath"]),
        ('session.optimized_model_filepath = "w.bin"', ["error overwrites-model session.optimized_model_filepath"]),
        ('session.entries.ep.context_file_path = "m.onnx"', []),
        (
            'session.entries.ep = { context_file_path = "m.onnx", context_enable = true }',
            ["error overwrites-model session.entries.ep.context_file_path"],
        ),
    ],
)
def test_settings_are_held_against_the_model(write, tmp_path, setting, expected):
    assert verdict(write(GPU + setting), model=matmul(tmp_path / "m.onnx", data_file="w.bin")) == expected


def test_saving_over_a_model_that_ci_lacks_is_still_an_error(write):
    path = write(GPU + 'model = "m.onnx"\nsession.optimized_model_filepath = "sub/../m.onnx"')
    assert verdict(path) == ["warning missing-file model", "error overwrites-model session.optimized_model_filepath"]
    with pytest.raises(epconfig.ConfigError, match="overwrites-model"):
        epconfig.load(path)


def test_a_damaged_model_is_an_error_but_one_that_was_not_fetched_is_a_warning(write, tmp_path):
    path = write(GPU + 'model = "m.onnx"')
    matmul(tmp_path / "m.onnx", data_file="w.bin")
    write(b"short", "w.bin")
    assert verdict(path) == ["error invalid-model model"]
    (tmp_path / "w.bin").unlink()
    assert verdict(path) == ["warning missing-file model"]
    write("version https://git-lfs.github.com/spec/v1\n", "m.onnx")
    assert verdict(path) == ["warning missing-file model"]
