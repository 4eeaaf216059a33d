"""The arenas that this process shares: one for each device, made by the first session that asks."""

import os
import threading
from typing import Any

from epconfig.checks.capture import capture_switches
from epconfig.codes import Code
from epconfig.config.setup import CPU_ARENA, CUDA_ARENA, Setup
from epconfig.errors import Finding, error, warning
from epconfig.options.arena import ARENA_STRATEGY, ArenaSettings
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.kinds import shown
from epconfig.options.provider import GPUProviderOptions
from epconfig.options.table import given
from epconfig.runtime.availability import probe
from epconfig.runtime.failures import refused
from epconfig.runtime.installed import onnxruntime
from epconfig.runtime.memory import MemoryInfo

_made: dict[MemoryInfo, dict[str, Any]] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def share_arenas(setup: Setup) -> None:
    """Make the arenas that the setup asks for, or check it against those that exist."""
    if not setup.shared_arenas:
        return
    for name, memories in ((CPU_ARENA, {MemoryInfo.CPU}), (CUDA_ARENA, _cuda_memory(setup))):
        for memory in memories:
            with _lock:
                if settings := setup.shared_arenas.get(name):
                    _share(setup, name, settings, memory)
                elif memory in _made:
                    setup.provenance.enforce([_shared_unasked(setup, name, memory)])


def _shared_unasked(setup: Setup, name: str, memory: MemoryInfo) -> Finding:
    """onnxruntime has one switch for all of the process's arenas."""
    key = f"{next(iter(setup.shared_arenas))}.shared"
    predicate = f"also puts the session on the arena of {memory.device}, which an earlier session made"
    if name == CUDA_ARENA and capture_switches(setup, GPUProviderOptions):
        return error(Code.GRAPH_CAPTURE, key, f"{predicate}, and replays would corrupt it", "remove it")
    return warning(Code.NOT_APPLIED, key, predicate, f"set {name}.shared too, or share neither")


def _cuda_memory(setup: Setup) -> set[MemoryInfo]:
    gpus = setup.all_listed(GPUProviderOptions)
    return {MemoryInfo("Cuda", device_id=gpu.device_id) for gpu in gpus if not probe(gpu, setup).obstacle}


def _share(setup: Setup, name: str, settings: ArenaSettings, memory: MemoryInfo) -> None:
    wanted = {key: value for key, value in given(settings).items() if key != "shared"}
    if memory not in _made:
        try:
            _register(memory, wanted)
        except Exception as failure:
            raise setup.provenance.failure(refused(f"{name}.shared", failure)) from failure
        _made[memory] = wanted
    # A second registration is refused by older releases, and in newer ones silently ends the sharing.
    setup.provenance.enforce(
        error(
            Code.NOT_APPLIED,
            f"{name}.{key}",
            f"is {shown(value)}, but an earlier session made the arena of {memory.device} with "
            + (shown(_made[memory][key]) if key in _made[memory] else "the default"),
            "give the first session of the process all the arena's settings",
        )
        for key, value in wanted.items()
        if _made[memory].get(key) != value
    )


def _register(memory: MemoryInfo, settings: dict[str, Any]) -> None:
    numbers = {key: ARENA_STRATEGY.names.index(v) if isinstance(v, str) else v for key, v in settings.items()}
    config = onnxruntime.OrtArenaCfg(numbers)
    if memory == MemoryInfo.CPU:
        onnxruntime.create_and_register_allocator(memory.to_native(), config)
    else:
        provider, options = CUDAProviderOptions(memory.device_id).to_native()
        onnxruntime.create_and_register_allocator_v2(provider, memory.to_native(), options, config)
