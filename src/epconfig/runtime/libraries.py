"""Loading NVIDIA's libraries on Linux, from pip's packages too, whose folders the system's loader does not search."""

import ctypes
import glob
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

DRIVER = "libcuda.so.1"
CUDNN = "libcudnn.so.9"


def provider_library(package: Path, name: str) -> Path:
    """`package` is onnxruntime's folder."""
    return package / "capi" / f"libonnxruntime_providers_{name}.so"


@cache
def linked(library: Path) -> tuple[str, ...]:
    """The NVIDIA libraries that must be found for this one to load. Builds differ, so it is read from the file."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.dynamic import DynamicSegment
    from elftools.elf.elffile import ELFFile

    with suppress(ELFError), library.open("rb") as file:
        segments = [segment for segment in ELFFile(file).iter_segments() if isinstance(segment, DynamicSegment)]
        tags: list[Any] = [tag for segment in segments for tag in segment.iter_tags("DT_NEEDED")]
        return tuple(tag.needed for tag in tags if tag.needed.startswith(("libcu", "libnv")))
    return ()


def cuda_major(libraries: Iterable[str]) -> int | None:
    return next((major_of(name) for name in libraries if name.startswith(("libcudart.", "libcublas"))), None)


def major_of(name: str) -> int | None:
    version = re.search(r"\.so\.(\d+)", name)
    return int(version[1]) if version else None


def opened_late(cuda_provider: Path) -> list[str]:
    """What recent releases do not link, but open when an operator first needs it."""
    cuda = cuda_major(linked(cuda_provider))
    names = (CUDNN, f"libcufft.so.{cuda - 1}", f"libnvrtc.so.{cuda}") if cuda and cuda >= 12 else ()
    return [name for name in names if name not in linked(cuda_provider)]


def _used_by(file: Path) -> tuple[str, ...]:
    is_cuda_provider = file == provider_library(file.parents[1], "cuda")
    return (*linked(file), *(opened_late(file) if is_cuda_provider else ()))


def loader_folders(environment: Mapping[str, str] = os.environ) -> list[str]:
    return list(filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)))


def pip_folders() -> list[str]:
    patterns = [
        os.path.join(glob.escape(os.path.abspath(site)), folder)
        for site in sys.path
        for folder in ("nvidia/*/lib", "tensorrt_libs")
    ]
    return [folder for pattern in patterns for folder in sorted(glob.glob(pattern))]


def find(name: str, folders: Iterable[str]) -> str | None:
    return next(filter(os.path.exists, (os.path.join(folder, name) for folder in folders)), None)


def preload(files: Iterable[Path]) -> None:
    """Load what pip installed for these files of onnxruntime's. The loader then finds each library by its name.

    pip's copies win over the system's, since they were installed as one set. LD_LIBRARY_PATH wins over both.
    """
    if folders := pip_folders():
        for name in (name for file in files for name in _used_by(file)):
            if (path := find(name, folders)) and not find(name, loader_folders()) and not _is_loaded(name):
                with suppress(OSError):  # Loading the provider will meet the same error, and report it.
                    load(path)


def load(library: str | Path, tried: frozenset[str] = frozenset()) -> ctypes.CDLL:
    """Each library that this one misses is supplied, if pip has installed it."""
    while True:
        try:
            return ctypes.CDLL(str(library))
        except OSError as failure:
            name = missing_in(failure)
            if not name or name in tried or not (path := find(name, pip_folders())):
                raise
            tried |= {name}
            load(path, tried)


def missing_in(failure: Exception) -> str | None:
    """The library that the loader says it did not find."""
    missing = re.search(r"(?<!\S)([^\s/]+): cannot open shared object", str(failure))
    return missing[1] if missing else None


def missing_among(names: Iterable[str]) -> list[str]:
    """The loader names only the first that it misses, so each is tried by itself."""
    missing = []
    for name in names:
        try:
            load(name)
        except OSError as failure:
            missing.append(missing_in(failure))
    return list(dict.fromkeys(filter(None, missing)))


def _is_loaded(name: str) -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL(name, mode=os.RTLD_NOLOAD))
    return False
