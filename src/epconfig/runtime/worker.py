"""A setup, fitted to the process that is about to create its session."""

import os
from collections.abc import Sequence
from functools import cache

from epconfig.codes import Code
from epconfig.config.editing import with_values
from epconfig.config.setup import Setup
from epconfig.errors import error
from epconfig.options.provider import GPUProviderOptions, short_name
from epconfig.options.table import given
from epconfig.runtime.fallback import Selection
from epconfig.runtime.nvidia import VISIBLE_DEVICES
from epconfig.runtime.obstacle import Obstacle
from epconfig.runtime.processors import with_threads_counted
from epconfig.runtime.ray_share import ray_share

_DEVICE = "device_id"


def for_this_process(setup: Setup) -> Setup:
    selection = selection_for_this_process(setup)
    selection.log_skipped()
    return selection.active if selection.skipped else selection.listed


def selection_for_this_process(setup: Setup) -> Selection:
    """With threads counted, and GPU providers on a card that Ray gave, or skipped if it gave none."""
    setup = with_threads_counted(setup)
    gpus = setup.all_listed(GPUProviderOptions)
    if not gpus or not (share := ray_share()):
        return Selection(setup)
    devices = _devices_of(share.gpus)
    if not isinstance(devices, Obstacle):
        return Selection(_moved(setup, [gpu for gpu in gpus if gpu.device_id not in devices], devices))
    selection = Selection(setup)
    for gpu in gpus:
        selection.skip(gpu, devices)
    return selection


def _devices_of(cards: Sequence[str]) -> list[int] | Obstacle:
    """The device ids that Ray's cards have in this process, or why it has none to use."""
    if not cards:
        return Obstacle("Ray gave this actor or task no GPU", "ask Ray for one with `num_gpus=1`, or a fraction")
    if (visible := _visible_to_cuda()) is None:
        return sorted(map(int, cards))
    return [device for device, card in enumerate(visible.split(",")) if card in cards] or Obstacle(
        f"Ray gave this actor or task GPU {','.join(cards)}, "
        f"but its process first used CUDA with {VISIBLE_DEVICES}={visible!r}",
        f"leave {VISIBLE_DEVICES} to Ray, and give a task `max_calls=1`",
    )


@cache
def _visible_to_cuda() -> str | None:
    """CUDA reads the variable once, though Ray sets it anew for each task of a reused worker."""
    return os.environ.get(VISIBLE_DEVICES)


def _moved(setup: Setup, strays: Sequence[GPUProviderOptions], devices: Sequence[int]) -> Setup:
    """Only a provider that names no device is moved."""
    is_named_for_all = setup.device_id is not None
    named = {setup.option_key(gpu, _DEVICE): gpu for gpu in strays if is_named_for_all or _DEVICE in given(gpu)}
    allowed = f"Ray gave this actor or task only device {', '.join(map(str, devices))}"
    setup.provenance.enforce(
        error(Code.NO_SUCH_DEVICE, key, f"is {gpu.device_id}, but {allowed}", "remove it, to follow Ray's choice")
        for key, gpu in named.items()
    )
    return with_values(setup, {f"{short_name(gpu)}.{_DEVICE}": devices[0] for gpu in strays})
