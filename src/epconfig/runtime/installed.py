"""The onnxruntime that is installed. Every other module takes it from here, so that its absence has one message."""

import re

from epconfig.errors import ProviderUnavailableError
from epconfig.options.releases import NEWEST, OLDEST, Release

_INSTALL = "`pip install onnxruntime-gpu` (NVIDIA GPUs and the CPU) or `pip install onnxruntime` (the CPU alone)"

try:
    import onnxruntime

    VERSION: str = onnxruntime.__version__
except Exception as failure:  # Uninstalling one of two wheels leaves a folder that imports, but is empty.
    if isinstance(failure, ModuleNotFoundError) and failure.name == "onnxruntime":
        raise ProviderUnavailableError(f"onnxruntime is not installed: run {_INSTALL}") from failure
    library = re.search(r"\blib\S+\.so[.\d]*(?=: cannot open)", str(failure))
    fix = (
        f"install {library[0]} and put its folder on LD_LIBRARY_PATH"
        if library
        else f"uninstall every onnxruntime package, then run {_INSTALL}"
    )
    raise ProviderUnavailableError(f"onnxruntime is installed but cannot be imported ({failure}): {fix}") from failure

if Release.of(VERSION) < OLDEST:
    raise ProviderUnavailableError(f"onnxruntime {VERSION} is too old: upgrade it to {OLDEST} or later")

RELEASE = min(Release.of(VERSION), NEWEST)

__all__ = ["RELEASE", "VERSION", "onnxruntime"]
