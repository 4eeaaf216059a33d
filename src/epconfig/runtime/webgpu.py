"""WebGPU has one device for the whole process, which its first session opens."""

import os
import weakref
from collections.abc import Iterator
from typing import Any

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, warning
from epconfig.options.declaration import ProcessWide
from epconfig.options.table import options_of
from epconfig.options.webgpu import WebGPUProviderOptions
from epconfig.runtime.obstacle import Obstacle

_opened_in: int | None = None
_opened_with: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()


def forked_obstacle() -> Obstacle | None:
    """Opening the device again in a child waits for the parent's driver threads for ever."""
    if _opened_in in (None, os.getpid()):
        return None
    return Obstacle("the parent of this forked process has used it", 'start workers with the "spawn" method')


def adopt(session: Any, setup: Setup) -> Iterator[Finding]:
    """Note a new session, and name its options that came too late for the device."""
    global _opened_in
    if not (webgpu := setup.listed(WebGPUProviderOptions)):
        return
    _opened_in = os.getpid()
    if webgpu.deviceId:
        return
    first = _opened_with[session] = next(iter(_opened_with.values()), dict(webgpu.options))
    for name, text in webgpu.options.items():
        option = options_of(WebGPUProviderOptions).get(name)
        if option and option.mark(ProcessWide) and first.get(name) != text:
            predicate = "is ignored: an earlier session opened the process's WebGPU device without that value"
            yield warning(Code.NOT_APPLIED, setup.option_key(webgpu, name), predicate, "set it for the first session")
