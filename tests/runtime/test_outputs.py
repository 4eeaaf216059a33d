"""Saving models, and what a failed creation leaves."""

import gc
import os
from pathlib import Path

import onnxruntime
import pytest

from epconfig import (
    ConfigError,
    CUDAProviderOptions,
    EpconfigError,
    ModelData,
    SessionFactory,
    TensorRTProviderOptions,
)
from tests.support.findings import refused, summary
from tests.support.models import CPU, RELEASE, RELU, contents, first_output, matmul, since

DATA_FILE = "session.optimized_model_external_initializers_file_name"
DATA_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"


def saving(path, **settings):
    return SessionFactory(["cpu"], session={"optimized_model_filepath": path, **settings})


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
@pytest.mark.parametrize("data_file", [None, "w.bin"])
def test_a_saved_model_stands_alone_in_its_new_folder(tmp_path, data_file, name):
    source = matmul(tmp_path / "source/m.onnx", 2, data_file)
    saved = tmp_path / "new/folder" / name
    for _ in range(2):
        assert first_output(saving(saved).create(source)) == 129
    source.parent.rename(tmp_path / "gone")
    assert first_output(SessionFactory(["cpu"]).create(saved)) == 129
    has_data = data_file and name == "saved.onnx"
    assert sorted(os.listdir(saved.parent)) == ([name, "saved.onnx.data"] if has_data else [name])


def test_a_threshold_that_would_lose_weights_is_refused(tmp_path):
    source = matmul(tmp_path / "source/m.onnx", 2, "w.bin")
    factory = saving(tmp_path / "saved.onnx", entries={DATA_THRESHOLD: "1MiB"})
    if RELEASE < (1, 21):
        assert summary(refused(factory.create, source)) == [
            ("unsupported-release", f"session.entries.{DATA_THRESHOLD}")
        ]
    else:
        factory.create(source)
        assert first_output(SessionFactory(["cpu"]).create(tmp_path / "saved.onnx")) == 129


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        ("m.onnx", {}),
        ("absent/../m.onnx", {}),
        ("link.onnx", {}),
        ("hard.onnx", {}),
        ("other.onnx.data", {}),
        ("other.onnx", {}),  # The name that we would give to its weights is the source's.
        ("saved.onnx", {"entries": {DATA_FILE: "other.onnx.data"}}),
        ("saved.onnx", {"entries": {DATA_FILE: "m.onnx"}}),
        ("saved.onnx", {"unchecked": {DATA_FILE: "other.onnx.data"}}),
        ("saved.onnx", {"entries": {"session.collect_node_memory_stats_to_file": "m.onnx"}}),
    ],
)
@pytest.mark.parametrize("method", ["create", "to_kwargs"])
def test_the_source_and_its_data_are_never_overwritten(tmp_path, monkeypatch, path, settings, method):
    monkeypatch.chdir(tmp_path)
    matmul(tmp_path / "m.onnx", data_file="other.onnx.data")
    os.symlink("m.onnx", "link.onnx")
    os.link("m.onnx", "hard.onnx")
    before = contents(tmp_path)
    assert refused(getattr(saving(path, **settings), method), "m.onnx")[0].code == "overwrites-model"
    assert contents(tmp_path) == before


def test_not_even_an_unchecked_data_file_may_lead_out_of_its_folder():
    findings = refused(saving, "saved.onnx", unchecked={DATA_FILE: "../w.bin"})
    assert summary(findings) == [("invalid-value", f"session.unchecked.{DATA_FILE}")]


@since("1.21")
def test_the_data_of_a_model_in_memory_is_never_overwritten(tmp_path):
    model = ModelData.from_bytes(matmul(tmp_path / "m.onnx", data_file="w.bin").read_bytes(), tmp_path)
    assert refused(saving(tmp_path / "w.bin").create, model)[0].code == "overwrites-model"


def test_to_kwargs_will_not_save_over_a_file_that_may_be_the_model(tmp_path):
    existing = matmul(tmp_path / "m.onnx")
    assert refused(saving(existing).to_kwargs)[0].code == "overwrites-model"
    onnxruntime.InferenceSession(RELU, **saving(existing).to_kwargs(RELU))
    assert b"Relu" in existing.read_bytes()


@pytest.mark.parametrize("path", [".", "new/", "m.onnx/saved.onnx"])
def test_a_path_that_cannot_be_written_is_named(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    findings = refused(saving(path).create, matmul(tmp_path / "m.onnx"))
    assert summary(findings) == [("unwritable-path", "session.optimized_model_filepath")]


def test_set_providers_still_works_and_does_not_save_again(tmp_path):
    session = saving(tmp_path / "saved.onnx").create(matmul(tmp_path / "m.onnx"))
    (tmp_path / "saved.onnx").unlink()
    session.set_providers([CPU])
    assert (first_output(session), os.listdir(tmp_path)) == (65, ["m.onnx"])


@pytest.mark.machine("full")
@pytest.mark.parametrize(
    ("cuda", "tensorrt", "model"),
    [
        pytest.param({}, {}, RELU[:30], id="while loading"),
        pytest.param({"no_such_key": "1"}, {}, RELU, id="while adding providers"),
        pytest.param({}, {"trt_max_workspace_size": "4GB"}, RELU, id="in the read-back, after saving"),
    ],
)
def test_a_failed_creation_leaves_nothing_behind(tmp_path, cuda, tensorrt, model):
    Path("saved.onnx").write_bytes(b"an earlier result")
    Path("trace_earlier.json").touch()
    cache = {"trt_engine_cache_enable": True, "trt_engine_cache_path": "cache/engines"}
    factory = SessionFactory.with_tensorrt(
        TensorRTProviderOptions(unchecked=tensorrt, **cache),
        cuda=CUDAProviderOptions(unchecked=cuda),
        session={"optimized_model_filepath": "saved.onnx", "enable_profiling": True, "profile_file_prefix": "trace"},
    )
    before = contents(tmp_path), dict(os.environ)
    with pytest.raises(EpconfigError):
        factory.create(model)
    gc.collect()
    assert (contents(tmp_path), dict(os.environ)) == before


@pytest.mark.machine("full", "no_tensorrt")
def test_cache_folders_are_made_for_the_providers_that_load(machine, tmp_path):
    options = {"trt_engine_cache_path": "a/engines", "trt_timing_cache_path": "b/timings"}
    tensorrt = TensorRTProviderOptions(trt_engine_cache_enable=True, trt_timing_cache_enable=True, **options)
    SessionFactory.with_tensorrt(tensorrt, require=[]).create(RELU)
    assert sorted(contents(tmp_path)) == (["a", "a/engines", "b", "b/timings"] if machine == "full" else [])


@pytest.mark.machine("full")
def test_the_engine_folder_goes_inside_the_context_models(tmp_path):
    options = {"trt_ep_context_file_path": "out/context", "trt_engine_cache_path": "x/y"}
    SessionFactory.with_tensorrt(TensorRTProviderOptions(trt_dump_ep_context_model=True, **options)).create(RELU)
    assert sorted(contents(tmp_path)) == ["out", "out/context", "out/context/x", "out/context/x/y"]


@pytest.mark.machine("full")
def test_a_named_file_that_is_absent_is_an_error_at_creation(tmp_path):
    factory = SessionFactory.with_tensorrt(TensorRTProviderOptions(trt_extra_plugin_lib_paths="./absent.so"))
    with pytest.raises(ConfigError, match=r"missing-file.*absent\.so"):
        factory.create(RELU)


def test_a_profile_is_written_into_a_folder_that_did_not_exist(tmp_path):
    settings = {"enable_profiling": True, "profile_file_prefix": tmp_path / "traces/run"}
    assert Path(SessionFactory(["cpu"], session=settings).create(RELU).end_profiling()).stat().st_size > 0


@pytest.mark.parametrize("target", ["own/m.onnx", "own/w.bin"])
def test_the_configs_own_model_is_safe_while_another_is_loaded(tmp_path, target):
    own = matmul(tmp_path / "own/m.onnx", data_file="w.bin")
    factory = SessionFactory(["cpu"], model=own, session={"optimized_model_filepath": tmp_path / target})
    for other in (RELU, matmul(tmp_path / "other.onnx")):
        assert refused(factory.create, other)[0].code == "overwrites-model"


def test_the_file_that_bytes_were_read_from_is_safe(tmp_path):
    source = matmul(tmp_path / "m.onnx")
    assert refused(saving(source).create, source.read_bytes())[0].code == "overwrites-model"


def test_to_kwargs_warns_from_the_first_start_that_saving_needs_the_model(tmp_path, caplog):
    saving(tmp_path / "saved.onnx").to_kwargs()
    assert "to_kwargs(model)" in caplog.text


@pytest.mark.machine("full")
def test_a_library_with_no_folder_is_looked_for_on_the_loader_path(tmp_path):
    def create(library):
        return SessionFactory.with_tensorrt(TensorRTProviderOptions(trt_extra_plugin_lib_paths=library)).create(RELU)

    assert create("libcuda.so.1").report.skipped == []
    Path("here.so").touch()
    assert summary(refused(create, "here.so")) == [("missing-file", "tensorrt.trt_extra_plugin_lib_paths")]
