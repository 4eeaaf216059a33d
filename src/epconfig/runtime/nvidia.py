"""From what the loader and the CUDA runtime say, to the cause and its fix."""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from epconfig.options.names import all_of
from epconfig.runtime.libraries import DRIVER, find, loader_folders, major_of, pip_folders
from epconfig.runtime.obstacle import Obstacle

NO_DRIVER = 35
NO_DEVICE = 100
VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"

_OLDEST_DRIVER = {12: 525, 13: 580}
_WHEELS_FOR_CUDA = {12: "onnxruntime-gpu<1.27", 13: "onnxruntime-gpu>=1.27"}
_TOOLKIT_FOLDERS = "/usr/local/cuda*/lib64"


class _Package(NamedTuple):
    libraries: str
    """How the names of its libraries start."""
    product: str | None
    """What the number in those names is the major version of, if users would know it."""
    name: str


_PACKAGES = (
    _Package("libcudart", "CUDA", "nvidia-cuda-runtime{before_13}"),
    _Package("libcublas", "CUDA", "nvidia-cublas{before_13}"),
    _Package("libnvrtc", "CUDA", "nvidia-cuda-nvrtc{before_13}"),
    _Package("libcurand", None, "nvidia-curand{before_13}"),
    _Package("libcufft", None, "nvidia-cufft{before_13}"),
    _Package("libcudnn", "cuDNN", "nvidia-cudnn-cu{cuda}"),
    _Package("libnvinfer", "TensorRT", "tensorrt-cu{cuda}-libs"),
    _Package("libnvonnxparser", "TensorRT", "tensorrt-cu{cuda}-libs"),
)


def lacking(missing: Sequence[str], cuda: int | None) -> Obstacle:
    """`cuda` is the major version that this onnxruntime was built for."""
    libraries = [name for name in missing if name != DRIVER]
    if not libraries:
        return _no_driver(cuda)
    first, *others = libraries
    reason = f"{first} is missing" + (f", along with {all_of(others, most=8)}" if others else "")
    fix = _supplying(libraries, cuda)
    for product, (needed, present) in _other_majors(libraries).items():
        reason += f"; this onnxruntime needs {product} {needed}, but {product} {present} is installed"
        if product == "CUDA" and present in _WHEELS_FOR_CUDA:
            fix += f', or stay on CUDA {present} with `pip install "{_WHEELS_FOR_CUDA[present]}"`'
    if DRIVER in missing:
        driver = _no_driver(cuda)
        return Obstacle(f"{reason}; {driver.reason}", f"{fix}; {driver.fix}")
    return Obstacle(reason, fix)


def from_status(status: int, cuda: int | None = None, driver: int | None = None) -> Obstacle:
    """A CUDA error code. `driver` is the newest CUDA that the driver runs, as 12040; 0 with none; None if unknown."""
    if status == NO_DEVICE:
        if (visible := os.environ.get(VISIBLE_DEVICES)) is not None:
            fix = f"run `unset {VISIBLE_DEVICES}`, or set it to an id that `nvidia-smi -L` lists"
            return Obstacle(f"CUDA finds no GPU, with {VISIBLE_DEVICES}={visible!r}", fix)
        return Obstacle("CUDA finds no GPU", "see that `nvidia-smi` lists a card; start a container with `--gpus all`")
    if status != NO_DRIVER:
        fix = "see what `nvidia-smi` says; after a change of driver, reboot"
        return Obstacle(f"CUDA cannot reach a GPU (cudaGetDeviceCount gave error {status})", fix)
    if driver == 0:
        return _no_driver(cuda)
    if not (driver and cuda and driver // 1000 < cuda):
        reason = "the NVIDIA driver is missing, or too old for the CUDA that this onnxruntime uses"
        return Obstacle(reason, _no_driver(cuda).fix)
    reason = f"the NVIDIA driver is too old: it runs CUDA {driver // 1000}.{driver % 1000 // 10}, not CUDA {cuda}"
    older = _WHEELS_FOR_CUDA.get(driver // 1000)
    return Obstacle(reason, f"install {_driver_for(cuda)}" + (f', or run `pip install "{older}"`' if older else ""))


def _no_driver(cuda: int | None) -> Obstacle:
    fix = f"install {_driver_for(cuda)}, or start the container with `--gpus all`"
    return Obstacle(f"the NVIDIA driver ({DRIVER}) is missing", fix)


def _driver_for(cuda: int | None) -> str:
    return f"NVIDIA driver {_OLDEST_DRIVER[cuda]} or later" if cuda in _OLDEST_DRIVER else "a recent NVIDIA driver"


def _package_of(library: str) -> _Package | None:
    return next((package for package in _PACKAGES if library.startswith(package.libraries)), None)


def _supplying(libraries: Sequence[str], cuda: int | None) -> str:
    for folder in sorted(glob.glob(_TOOLKIT_FOLDERS)):
        if all(find(name, [folder]) for name in libraries):
            return f"run `export LD_LIBRARY_PATH={shlex.quote(folder)}:$LD_LIBRARY_PATH` before Python starts"
    packages = {name: package for name in libraries if cuda and (package := _package_of(name))}
    names = {"cuda": cuda, "before_13": f"-cu{cuda}" if cuda and cuda < 13 else ""}
    pins = dict.fromkeys(f'"{package.name.format(**names)}=={major_of(name)}.*"' for name, package in packages.items())
    steps = [f"run `pip install {' '.join(pins)}`"] * bool(pins)
    steps += [f"install {name} and put its folder on LD_LIBRARY_PATH" for name in libraries if name not in packages]
    return ", and ".join(steps)


def _other_majors(missing: Sequence[str]) -> dict[str, tuple[int | None, int]]:
    """For each product that is there in another major version, the version needed and the newest one found."""
    folders = [*loader_folders(), *pip_folders(), *glob.glob(_TOOLKIT_FOLDERS)]
    listing = " ".join(name for folder in folders for name in glob.glob("lib*.so.*", root_dir=folder))
    with suppress(OSError):  # Loading a library to see if it is there would leave the wrong one in the process.
        listing += Path("/etc/ld.so.cache").read_text("latin-1")
    found = {}
    for name in missing:
        package, stem = _package_of(name), re.escape(name.partition(".")[0])
        majors = set(map(int, re.findall(rf"\b{stem}\.so\.(\d+)", listing))) - {major_of(name)}
        if package and package.product and majors:
            found[package.product] = major_of(name), max(majors)
    return found
