"""Whether a provider can load here, and why not.

get_available_providers() lists what was compiled in, whatever libraries and cards the machine has.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from epconfig.codes import Code
from epconfig.config.settings import Place
from epconfig.errors import Finding, error
from epconfig.options.provider import GPUProviderOptions, StringConfigProviderOptions, short_name
from epconfig.runtime.installed import VERSION, onnxruntime

_NO_DEVICE = 100
_NO_DRIVER = 35
_CUDA_STATUS = {
    _NO_DEVICE: "CUDA finds no GPU",
    _NO_DRIVER: "the NVIDIA driver is missing, or too old for the CUDA that this onnxruntime uses",
}
NOT_LOADED = "onnxruntime could not load its libraries; its log on standard error names the one that is missing"


@dataclass(frozen=True)
class Availability:
    obstacle: str | None = None
    """Why the provider cannot load."""
    devices: int | None = None
    """How many GPUs it sees. None if it cannot be asked, and then only creating a session will tell."""


def probe(provider: StringConfigProviderOptions) -> Availability:
    is_gpu = isinstance(provider, GPUProviderOptions)
    if provider.provider not in onnxruntime.get_available_providers():
        fix = ": replace it with onnxruntime-gpu" if is_gpu else ""
        return Availability(f"this build of onnxruntime {VERSION} does not have it{fix}")
    if not is_gpu:
        return Availability()
    if os.environ.get(switch := f"ORT_{short_name(provider).upper()}_UNAVAILABLE"):
        return Availability(f"{switch} is set")
    # TensorRT allocates through the CUDA provider, so it needs that one's libraries too.
    files = [_library_of(name) for name in ("cuda", short_name(provider))]
    if sys.platform != "linux" or not all(map(Path.exists, files)):
        return Availability()
    try:
        # The same load that onnxruntime is about to make, and never undoes. Made here, its error can be read.
        libraries = [ctypes.CDLL(str(file)) for file in files]
    except OSError as failure:
        if missing := re.match(r"(\S+): cannot open shared object", str(failure)):
            return Availability(f"{missing[1]} is missing: install it, and put its folder on LD_LIBRARY_PATH")
        # That symbol is onnxruntime's own, and a build may supply it only when it loads a provider itself.
        return Availability(None if "Provider_GetHost" in str(failure) else f"its libraries do not load: {failure}")
    return _count_devices(libraries[0])


def obstacle_in(
    failure: Exception, providers: Sequence[StringConfigProviderOptions]
) -> tuple[StringConfigProviderOptions, str] | None:
    """The provider that a failed creation shows to be unloadable, where `probe` could not tell."""
    gpus = [provider for provider in providers if isinstance(provider, GPUProviderOptions)]
    if "install TensorRT libraries" in str(failure):
        return next(((gpu, NOT_LOADED) for gpu in gpus if short_name(gpu) == "tensorrt"), None)
    status = re.search(r"CUDA failure (\d+):", str(failure))
    if gpus and status and int(status[1]) in _CUDA_STATUS:
        return gpus[0], _describe(int(status[1]))
    return None


def unloadable_libraries(places: Iterable[Place]) -> Iterator[Finding]:
    """Only loading it shows that a library is on the loader path, and TensorRT just logs a plugin that is not."""
    for place in places:
        if place.is_on_loader_path and sys.platform == "linux":
            try:
                ctypes.CDLL(place.path)
            except OSError as failure:
                hint = "give its path, or put its folder on LD_LIBRARY_PATH"
                yield error(Code.MISSING_FILE, place.key, f"names a library that does not load: {failure}", hint)


def _library_of(name: str) -> Path:
    return Path(onnxruntime.__file__).parent / "capi" / f"libonnxruntime_providers_{name}.so"


def _count_devices(cuda_provider: ctypes.CDLL) -> Availability:
    # Looked up through the provider, so that the answer comes from the very CUDA runtime that it is linked with.
    if not hasattr(cuda_provider, "cudaGetDeviceCount"):
        return Availability()
    count = ctypes.c_int()
    status = cuda_provider.cudaGetDeviceCount(ctypes.byref(count))
    if status or not count.value:
        return Availability(_describe(status or _NO_DEVICE))
    return Availability(devices=count.value)


def _describe(status: int) -> str:
    reason = _CUDA_STATUS.get(status, f"CUDA cannot reach a GPU (cudaGetDeviceCount gave error {status})")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"{reason}, with CUDA_VISIBLE_DEVICES={visible!r}" if status == _NO_DEVICE and visible is not None else reason
    )
