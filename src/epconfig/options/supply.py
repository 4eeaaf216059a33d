"""Where a provider comes from, and how its absence shows."""

from dataclasses import dataclass
from typing import NamedTuple

from epconfig.options.releases import NEWEST, OLDEST, Release

CHECK_THE_DEVICE = "check that the machine has such a device, with its driver"
GPU_WHEEL = "onnxruntime-gpu"
FIRST_WITH_PLUGINS = Release(1, 23)


@dataclass(frozen=True)
class Supply:
    wheel: str | None = None
    """The package of an onnxruntime that has it built in."""
    plugin: str | None = None
    """The Python module that adds it to any other."""
    asks_for_a_wheel: bool = False
    """The plugin's package depends on onnxruntime's CPU wheel."""
    registered_as: str | None = None
    """The name to register that plugin under. By default the provider's, since some plugins take it as their own."""
    advice: str = "install a build that has it or its plugin's package, or name its library under [plugins]"
    """How to get it where there is neither."""
    system: str | None = None
    """The only operating system that has it."""
    first: Release = OLDEST
    last: Release = NEWEST

    @property
    def plugin_package(self) -> str | None:
        return self.plugin and self.plugin.replace("_", "-")


class NoDevice(NamedTuple):
    sign: str
    """A pattern for the error that creation then raises."""
    reason: str
    fix: str = CHECK_THE_DEVICE


NO_AMD_GPU = NoDevice("HIP failure (100|35):", "ROCm finds no AMD GPU")
