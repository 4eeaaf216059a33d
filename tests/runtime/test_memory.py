import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import onnxruntime
import pytest

from epconfig import AllocatorType, CUDAProviderOptions, Device, MemoryInfo, MemType, SessionFactory
from tests.support.findings import refused
from tests.support.models import CPU, CUDA, RELU, TENSORRT, since

ON_CUDA = MemoryInfo("Cuda", AllocatorType.ARENA, 1, MemType.DEFAULT)


def from_native(native):
    return MemoryInfo(native.name, native.allocator_type, native.device_id, native.mem_type)


def test_they_are_values():
    again = MemoryInfo("cuda", "arena", np.int64(1), 0)
    assert len({ON_CUDA, again, pickle.loads(pickle.dumps(ON_CUDA)), MemoryInfo("Cuda")}) == 2
    assert sorted([ON_CUDA, MemoryInfo("Cuda"), MemoryInfo.CPU]) == [MemoryInfo("Cpu"), MemoryInfo("Cuda"), ON_CUDA]
    assert {ON_CUDA.device, Device("CUDA", 1)} == {Device("cuda", 1)}
    assert MemoryInfo("CudaPinned", device_id=1, mem_type=MemType.CPU_OUTPUT).device == Device.CPU < ON_CUDA.device
    for value, field in ((ON_CUDA, "device_id"), (Device.CPU, "id")):
        with pytest.raises(FrozenInstanceError):
            setattr(value, field, 2)


@pytest.mark.parametrize(
    ("kind", "arguments", "keys"),
    [
        (MemoryInfo, ("Cdua",), ["name"]),
        (MemoryInfo, ("Cuda", 7, -1, "pinned"), ["device_id", "allocator_type", "mem_type"]),
        (MemoryInfo, ("Cuda", MemType.DEFAULT, 0, AllocatorType.DEVICE), ["allocator_type", "mem_type"]),
        (MemoryInfo, ("Cuda", True), ["allocator_type"]),
        (MemoryInfo, ("Cuda", AllocatorType.ARENA, 2**15), ["device_id"]),
        (MemoryInfo, ("Cpu", AllocatorType.ARENA, 1), ["device_id"]),
        (Device, ("tpu", 0.5), ["type", "id"]),
        (Device, ("cpu", 1), ["id"]),
        (Device, ("cuda", True), ["id"]),
    ],
)
def test_a_wrong_field_is_named(kind, arguments, keys):
    assert [found.key for found in refused(kind, *arguments)] == keys


def test_they_become_native_objects():
    assert isinstance(ON_CUDA.to_native(), onnxruntime.OrtMemoryInfo)
    assert ON_CUDA.device.to_native().device_id() == 1


@since("1.23")
@pytest.mark.parametrize(
    "info", [ON_CUDA, MemoryInfo.CPU, MemoryInfo("CudaPinned", "device", 1, "cpu_output"), MemoryInfo("WebGPU")]
)
def test_the_native_object_holds_every_field(info):
    assert from_native(info.to_native()) == info


@pytest.mark.machine("full")
def test_a_session_gives_the_memory_of_its_active_providers():
    factory = SessionFactory.from_config({"providers": ["tensorrt", "cuda"], "device_id": 1})
    assert factory.create(RELU).get_memory_infos() == {TENSORRT: ON_CUDA, CUDA: ON_CUDA, CPU: MemoryInfo.CPU}


@since("1.23")
@pytest.mark.machine("full", "no_cuda", "webgpu")
@pytest.mark.parametrize("has_arena", [True, False])
def test_it_is_what_onnxruntime_reports_for_an_input(machine, has_arena):
    providers = ["webgpu"] if machine == "webgpu" else [CUDAProviderOptions(1), "cpu"]
    session = SessionFactory(providers, session={"enable_cpu_mem_arena": has_arena}).create(RELU)
    assert next(iter(session.get_memory_infos().values())) == from_native(session.get_input_memory_infos()[0])
