"""SessionConfig: what a config file holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field, PrivateAttr

from epconfig.codes import Code
from epconfig.config.provenance import Provenance
from epconfig.options.arena import ArenaSettings
from epconfig.options.cpu import CPUProviderOptions
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.declaration import Count
from epconfig.options.kinds import Items, Kind, Location, Role, Whole, refusal, shown
from epconfig.options.names import either, fold, suggest
from epconfig.options.provider import StringConfigProviderOptions, offer_device, short_name
from epconfig.options.releases import ReleaseRange
from epconfig.options.session import SessionSettings
from epconfig.options.shapes import ShapeProfile, Shapes
from epconfig.options.table import Section, Table, flattened, options_of
from epconfig.options.tensorrt import TensorRTProviderOptions
from epconfig.options.webgpu import WebGPUProviderOptions

FORMAT_VERSION = 1


class FormatVersion(Whole):
    def parse(self, value: Any) -> int:
        version = super().parse(value)
        if version != FORMAT_VERSION:
            hint = "upgrade epconfig" if version > FORMAT_VERSION else None
            raise refusal(f"is {version}, but this epconfig reads format {FORMAT_VERSION}", hint)
        return version

    def describe(self) -> str:
        return str(FORMAT_VERSION)


@dataclass(frozen=True)
class ProviderName(Kind):
    """A provider's short or full name, read as the short one."""

    also: tuple[type[StringConfigProviderOptions], ...] = ()

    def parse(self, value: Any) -> str:
        spellings = self._spellings
        if not isinstance(value, str):
            raise refusal(f"must hold provider names, not {shown(value)}")
        if name := spellings.get(fold(value)):
            return name
        # Compared without the suffix, or any full name would seem near to any other.
        hint = suggest(fold(value).partition("execution")[0], spellings.values())
        hint = hint or f"use {either(dict.fromkeys(spellings.values()))}"
        raise refusal(f"names {shown(value)}, which is not a known provider", hint, Code.UNKNOWN_PROVIDER)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        known = (*PROVIDERS.values(), *self.also)
        return {fold(name): short_name(kind) for kind in known for name in (short_name(kind), kind.provider)}

    def describe(self) -> str:
        return f"{either(PROVIDERS)}, or the full name of one"


class ProviderList(Items):
    def parse(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            raise refusal("must be a list: a set has no order")
        if names := super().parse(value):
            return names
        raise refusal("must list at least one provider", 'for the CPU alone, write ["cpu"]')


class SessionConfig(Table):
    """Everything that sets up a session. `epconfig.load` makes one from a file."""

    version: Annotated[int, FormatVersion()] = FORMAT_VERSION
    """The version of this format."""

    model: Annotated[str | None, Location(Role.READS)] = None
    """The model to load when the caller names none."""

    onnxruntime: Annotated[str | None, ReleaseRange()] = None
    """The releases that the config must work on, such as `>=1.22`. The newest by default."""

    providers: Annotated[list[str], ProviderList(ProviderName())]
    """The providers, best first. One that cannot load is skipped only if another follows it."""

    require: Annotated[list[str], Items(ProviderName())] = Field(default_factory=list)
    """Providers that may never be skipped."""

    device_id: Count = None
    """The device of CUDA and TensorRT, where they set none."""

    cache_dir: Annotated[str | None, Location(Role.FILLS_FOLDER)] = None
    """A folder that makes later starts fast. It keeps the CPU's optimized graph, and TensorRT's engines and timings."""

    cpus_shared_by: Annotated[int | None, Whole(1)] = None
    """How many sessions run at once on the CPUs that this process may use. Threads that are `auto` divide by it."""

    # A field here is all that registers a provider.
    tensorrt: TensorRTProviderOptions = Field(default_factory=TensorRTProviderOptions)
    cuda: CUDAProviderOptions = Field(default_factory=CUDAProviderOptions)
    webgpu: WebGPUProviderOptions = Field(default_factory=WebGPUProviderOptions)
    cpu: CPUProviderOptions = Field(default_factory=CPUProviderOptions)

    session: SessionSettings = Field(default_factory=SessionSettings)

    cpu_arena: ArenaSettings = Field(default_factory=ArenaSettings)
    """The arena for CPU memory that this process's sessions can share."""

    cuda_arena: ArenaSettings = Field(default_factory=ArenaSettings)
    """The arena that they can share on the device of CUDA and TensorRT."""

    shapes: Annotated[dict[str, ShapeProfile], Shapes()] = Field(default_factory=dict)
    """The range of shapes of each dynamic input, for TensorRT."""

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    def _remember(self, values: Mapping[str, Any]) -> None:
        for name in PROVIDERS:
            offer_device(getattr(self, name), self.device_id or 0)

    def _copy(self) -> "SessionConfig":
        copy = super()._copy()
        copy._provenance = self._provenance.after_edits(dict(flattened(self)))
        return copy


PROVIDERS: dict[str, type[StringConfigProviderOptions]] = {
    name: option.kind.table
    for name, option in options_of(SessionConfig).items()
    if isinstance(option.kind, Section) and issubclass(option.kind.table, StringConfigProviderOptions)
}


def provenance_of(config: SessionConfig) -> Provenance:
    return config._provenance
