"""What only a real card can show."""

import numpy as np
import pytest

from epconfig import CUDAProviderOptions, Executor, SessionFactory, TensorRTProviderOptions, validate
from epconfig.config.schema import SessionConfig
from epconfig.config.setup import Setup
from epconfig.options.provider import capture_switch
from epconfig.runtime.availability import probe
from tests.runtime.test_factory import minilm_input, plain_minilm
from tests.support.commands import as_json
from tests.support.models import CUDA, RELU, TENSORRT, X, first_output, matmul
from tests.support.running import on

pytestmark = pytest.mark.gpu


def on_a_card(options):
    if obstacle := probe(options, Setup.of(SessionConfig(providers="cpu"))).obstacle:
        pytest.skip(f"needs a real card: {obstacle.reason}")
    return options


def test_cuda_computes_the_right_values(tmp_path):
    session = SessionFactory([on_a_card(CUDAProviderOptions(gpu_mem_limit="1GiB"))]).create(matmul(tmp_path / "m.onnx"))
    assert (session.report.providers[0], first_output(session)) == (CUDA, 65)


@pytest.mark.network
def test_minilm_on_cuda_matches_the_cpu(minilm):
    session = SessionFactory([on_a_card(CUDAProviderOptions(use_tf32=False))]).create(minilm)
    np.testing.assert_allclose(session.run(None, minilm_input())[0], plain_minilm(minilm), atol=1e-3)


def test_tensorrt_builds_an_engine_for_the_profile_and_caches_it(tmp_path):
    tensorrt = TensorRTProviderOptions(trt_engine_cache_enable=True, trt_engine_cache_path=tmp_path / "a/b")
    shapes = {"x": {"min": [1, 64], "opt": [2, 64], "max": [4, 64]}}
    session = SessionFactory.with_tensorrt(on_a_card(tensorrt), shapes=shapes).create(matmul(tmp_path / "m.onnx"))
    assert first_output(session) == 65
    assert list(tmp_path.glob("a/b/*.engine"))


def test_cache_dir_keeps_an_engine_until_the_weights_change(tmp_path):
    shapes = {"x": {"min": [1, 64], "opt": [2, 64], "max": [4, 64]}}
    factory = SessionFactory.with_tensorrt(on_a_card(TensorRTProviderOptions()), shapes=shapes, cache_dir=tmp_path)
    sessions = [factory.create(matmul(tmp_path / "m.onnx", weight)) for weight in (1, 1, 2)]
    seen = [(session.report.cache.status, first_output(session)) for session in sessions]
    assert seen == [("miss", 65), ("hit", 65), ("miss", 129)]


def test_tensorrt_graph_capture_reaches_the_live_provider():
    session = SessionFactory([on_a_card(TensorRTProviderOptions(trt_cuda_graph_enable=True))]).create(RELU)
    assert session.report.options[TENSORRT]["trt_cuda_graph_enable"] == "1"


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("kind", [CUDAProviderOptions, TensorRTProviderOptions])
def test_each_run_in_device_buffers_gets_its_own_right_result(tmp_path, kind, capture):
    options = on_a_card(kind(**{capture_switch(kind): capture}))
    factory = SessionFactory([options], session={"free_dimensions": {"batch": 2}})
    executor = Executor(factory.create(matmul(tmp_path / "m.onnx")))
    feeds = [X * number if number % 2 else on(executor.device, X * number) for number in range(6)]
    results = [executor.execute({"x": x}, {"y": executor.device})[0] for x in feeds]
    assert [y.numpy()[0, 0] for y in results] == [64 * number + 1 for number in range(6)]


def test_pytorch_cuda_tensors_are_read_and_written_in_place(tmp_path):
    executor = Executor(SessionFactory([on_a_card(CUDAProviderOptions())]).create(matmul(tmp_path / "m.onnx")))
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    y = torch.zeros(2, 64, device="cuda")
    executor.execute({"x": torch.ones(2, 64, device="cuda")}, {"y": y})
    assert (y == 65).all()


def test_doctor_and_the_dry_run_use_the_card(write, tmp_path, monkeypatch):
    on_a_card(CUDAProviderOptions())
    as_json("doctor", "--require", "cuda")
    monkeypatch.setenv("PATH", str(tmp_path))  # With no compiler, stand-ins cannot be what passes.
    assert validate(write('providers = ["cuda"]'), model=matmul(tmp_path / "m.onnx"), dry_run=True) == []
