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
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.provider import GPUProviderOptions, StringConfigProviderOptions, short_name
from epconfig.options.webgpu import WebGPUProviderOptions
from epconfig.runtime import libraries, nvidia, plugins, webgpu
from epconfig.runtime.installed import PACKAGE, VERSION, onnxruntime
from epconfig.runtime.obstacle import Obstacle

NOT_LOADED = Obstacle(
    "onnxruntime could not load its libraries", "install the one that its log on standard error names as missing"
)


@dataclass(frozen=True)
class Availability:
    obstacle: Obstacle | None = None
    devices: int | None = None
    """How many GPUs it sees. None if it cannot be asked, and then only creating a session will tell."""


def probe(provider: StringConfigProviderOptions) -> Availability:
    if isinstance(provider, WebGPUProviderOptions) and (obstacle := webgpu.forked_obstacle()):
        return Availability(obstacle)
    if obstacle := plugins.register(provider):
        return Availability(obstacle)
    if provider.provider not in onnxruntime.get_available_providers():
        return Availability(_not_built(provider))
    if not isinstance(provider, GPUProviderOptions):
        return Availability()
    if os.environ.get(switch := f"ORT_{short_name(provider).upper()}_UNAVAILABLE"):
        return Availability(Obstacle(f"{switch} is set", f"run `unset {switch}`"))
    if not (files := prepare(provider)):
        return Availability()
    try:
        # The same load that onnxruntime is about to make, and never undoes. Made here, its error can be read.
        loaded = [libraries.load(file) for file in files]
    except OSError as failure:
        return Availability(_unloadable(failure, files))
    return _count_devices(loaded[0], files[0])


def prepare(provider: StringConfigProviderOptions) -> list[Path]:
    """Make pip's libraries findable for a provider. Returns its own files, where we know how they load."""
    # TensorRT allocates through the CUDA provider, so it needs that one's libraries too.
    files = [libraries.provider_library(PACKAGE, name) for name in dict.fromkeys(("cuda", short_name(provider)))]
    if sys.platform != "linux" or not all(map(Path.exists, files)):
        return []
    libraries.preload(files)
    return files


def lacks_cudnn() -> Obstacle | None:
    """CUDA itself loads without cuDNN from 1.28, and the first convolution then fails."""
    files = prepare(CUDAProviderOptions())
    if files and libraries.CUDNN in libraries.opened_late(files[0]):
        missing = libraries.missing_among([libraries.CUDNN])
        return nvidia.lacking(missing, _cuda_of(files[0])) if missing else None
    return None


def obstacle_in(
    failure: Exception, providers: Sequence[StringConfigProviderOptions]
) -> tuple[StringConfigProviderOptions, Obstacle] | None:
    """The provider that a failed creation shows to be unloadable, where `probe` could not tell."""
    gpus = [provider for provider in providers if isinstance(provider, GPUProviderOptions)]
    if "install TensorRT libraries" in str(failure):
        return next(((gpu, NOT_LOADED) for gpu in gpus if short_name(gpu) == "tensorrt"), None)
    if "Failed to get a WebGPU adapter" in str(failure):
        return next(((each, webgpu.NO_ADAPTER) for each in providers if isinstance(each, WebGPUProviderOptions)), None)
    status = re.search(r"CUDA failure (\d+):", str(failure))
    if gpus and status and int(status[1]) in (nvidia.NO_DEVICE, nvidia.NO_DRIVER):
        return gpus[0], nvidia.from_status(int(status[1]))
    return None


def unloadable_libraries(places: Iterable[Place]) -> Iterator[Finding]:
    """Only loading it shows that a library is on the loader path, and TensorRT just logs a plugin that is not."""
    for place in places:
        if place.is_on_loader_path and sys.platform == "linux":
            try:
                libraries.load(place.path)
            except OSError as failure:
                hint = "give its path, or put its folder on LD_LIBRARY_PATH"
                yield error(Code.MISSING_FILE, place.key, f"names a library that does not load: {failure}", hint)


def _not_built(provider: StringConfigProviderOptions) -> Obstacle:
    from epconfig.runtime import wheels

    reason, installed = f"this build of onnxruntime {VERSION} does not have it", wheels.installed_wheels()
    if not isinstance(provider, GPUProviderOptions):
        return Obstacle(reason, "install a build that has it")
    clash = wheels.clash(installed)
    cause = f"; {clash.reason}" if clash else f", as {wheels.GPU_WHEEL} does"
    return Obstacle(reason + cause, wheels.reinstalling(installed, keep=wheels.GPU_WHEEL))


def _unloadable(failure: OSError, files: list[Path]) -> Obstacle | None:
    if first := libraries.missing_in(failure):
        needed = [name for file in files for name in libraries.linked(file)]
        # The rest are named too, so that one command mends it all.
        late = [name for name in libraries.opened_late(files[0]) if "nvrtc" not in name]  # Few models need that one.
        rest = libraries.missing_among([*needed, *late, libraries.DRIVER])
        return nvidia.lacking(list(dict.fromkeys([first, *rest])), _cuda_of(files[0]))
    # That symbol is onnxruntime's own, and a build may supply it only when it loads a provider itself.
    if "Provider_GetHost" in str(failure):
        return None
    return Obstacle(f"its libraries do not load: {failure}", "reinstall or upgrade the library that is named")


def _cuda_of(provider: Path) -> int | None:
    return libraries.cuda_major(libraries.linked(provider))


def _count_devices(cuda_provider: ctypes.CDLL, file: Path) -> Availability:
    # Looked up through the provider, so that the answer comes from the very CUDA runtime that it is linked with.
    if not hasattr(cuda_provider, "cudaGetDeviceCount"):
        return Availability()
    count, driver = ctypes.c_int(), ctypes.c_int()
    status = cuda_provider.cudaGetDeviceCount(ctypes.byref(count))
    if count.value and not status:
        return Availability(devices=count.value)
    is_known = hasattr(cuda_provider, "cudaDriverGetVersion") and not cuda_provider.cudaDriverGetVersion(
        ctypes.byref(driver)
    )
    return Availability(
        nvidia.from_status(status or nvidia.NO_DEVICE, _cuda_of(file), driver.value if is_known else None)
    )
