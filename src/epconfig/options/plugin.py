from typing import Annotated, ClassVar

from pydantic import Field

from epconfig.options.declaration import Count
from epconfig.options.kinds import Choice, Location, Role, Text
from epconfig.options.table import Named, Table


class PluginSettings(Table):
    """The library of a provider that is a plugin, and its device. An installed plugin package needs no table."""

    _noun: ClassVar[str] = "a plugin setting"

    library: Annotated[str | None, Location(Role.LOADS)] = None
    """The plugin's shared library. Where the file is absent, the provider cannot load."""

    device_type: Annotated[str | None, Choice(("cpu", "gpu", "npu"))] = None
    """Take only a device of this kind. Where there is none, the provider cannot load."""

    device_metadata: Annotated[dict[str, str], Named(Text())] = Field(default_factory=dict)
    """Take only a device whose `ep_metadata`, or whose hardware's metadata, has these values."""

    device_index: Count = None
    """Which of the devices that are left, counted from 0, a CPU coming last. One out of range is an error."""
