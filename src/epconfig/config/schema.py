"""SessionConfig: what a config file holds."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PrivateAttr, SerializerFunctionWrapHandler, model_serializer

from epconfig.codes import Code
from epconfig.config.provenance import Provenance
from epconfig.errors import ConfigError, Finding, error
from epconfig.options.arena import ArenaSettings
from epconfig.options.coreml import CoreMLProviderOptions
from epconfig.options.cpu import CPUProviderOptions
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.declaration import Count, Option, Since
from epconfig.options.directml import DirectMLProviderOptions
from epconfig.options.kinds import Items, Kind, Location, Role, Whole, refusal, shown
from epconfig.options.migraphx import MIGraphXProviderOptions
from epconfig.options.names import either, fold, nearest
from epconfig.options.openvino import OpenVINOProviderOptions
from epconfig.options.other import IN_SOME_BUILD, OtherProviderOptions, OtherSection, other_name, other_provider
from epconfig.options.plugin import PluginSettings
from epconfig.options.provider import SUFFIX, StringConfigProviderOptions, offer_device, short_name
from epconfig.options.qnn import QNNProviderOptions
from epconfig.options.releases import ReleaseRange
from epconfig.options.rocm import ROCmProviderOptions
from epconfig.options.session import SessionSettings
from epconfig.options.shapes import ShapeProfile, Shapes
from epconfig.options.supply import FIRST_WITH_PLUGINS
from epconfig.options.table import MOST_PROVIDERS, Section, Table, flattened, options_of, too_many_providers
from epconfig.options.tensorrt import TensorRTProviderOptions
from epconfig.options.tensorrt_rtx import TensorRTRTXProviderOptions
from epconfig.options.webgpu import WebGPUProviderOptions
from epconfig.options.xnnpack import XNNPACKProviderOptions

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
        if not isinstance(value, str):
            raise refusal(f"must hold provider names, not {shown(value)}")
        if name := _spellings(self.also).get(fold(value)) or other_name(value):
            return name
        hint = nearest_provider(value) or f"use {self.describe()}"
        raise refusal(f"names {shown(value)}, which is not a known provider", hint, Code.UNKNOWN_PROVIDER)

    def describe(self) -> str:
        return f"{either(PROVIDERS)}, or any provider's full name"


@cache
def _spellings(also: tuple[type[StringConfigProviderOptions], ...] = ()) -> dict[str, str]:
    return {
        fold(name): short_name(kind)
        for kind in (*PROVIDERS.values(), *also)
        for name in (short_name(kind), kind.provider, short_name(kind) + SUFFIX)
    }


def nearest_provider(name: str, cutoff: float = 0.65) -> str | None:
    """A hint. Names are compared without their suffix, or any full name would seem near to any other."""
    known = {kind.provider: short for short, kind in PROVIDERS.items()} | {full: full for full in IN_SOME_BUILD}
    stems = {fold(full.removesuffix(SUFFIX)): offered for full, offered in known.items()} | {x: x for x in PROVIDERS}
    stem = nearest(fold(name).partition("execution")[0], stems, cutoff)
    return stem and f"did you mean {stems[stem]}?"


def provider_class(name: str) -> type[StringConfigProviderOptions]:
    """For a name that ProviderName gave."""
    return PROVIDERS.get(name) or other_provider(name)


class Plugins(Table):
    """A table for each provider that is a plugin, under the provider's name."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def _further_option(cls, key: str) -> Option | None:
        with suppress(ConfigError):
            return Option(ProviderName().parse(key), Section(PluginSettings), "")
        return None

    @classmethod
    def _unknown(cls, key: str, *, with_hint: bool) -> Finding:
        hint = nearest_provider(key) if with_hint else None
        return error(Code.UNKNOWN_PROVIDER, key, "is not a known provider", hint or "write [plugins.PROVIDER]")


class ProviderList(Items):
    def parse(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            raise refusal("must be a list: a set has no order")
        if len(self.split(value)) > MOST_PROVIDERS:
            raise too_many_providers()
        if names := super().parse(value):
            return names
        raise refusal("must list at least one provider", 'for the CPU alone, write ["cpu"]')


class SessionConfig(Table):
    """Everything that sets up a session. `epconfig.load` makes one from a file."""

    model_config = ConfigDict(extra="allow")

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
    """The device of CUDA, both TensorRTs, MIGraphX and ROCm, where they set none."""

    cache_dir: Annotated[str | None, Location(Role.FILLS_FOLDER)] = None
    """A folder that makes later starts fast. It keeps the CPU's optimized graph, and TensorRT's engines and timings."""

    cpus_shared_by: Annotated[int | None, Whole(1)] = None
    """How many sessions run at once on the CPUs that this process may use. Threads that are `auto` divide by it."""

    # A field here is all that registers a provider.
    tensorrt: TensorRTProviderOptions = Field(default_factory=TensorRTProviderOptions)
    tensorrt_rtx: TensorRTRTXProviderOptions = Field(default_factory=TensorRTRTXProviderOptions)
    cuda: CUDAProviderOptions = Field(default_factory=CUDAProviderOptions)
    migraphx: MIGraphXProviderOptions = Field(default_factory=MIGraphXProviderOptions)
    rocm: ROCmProviderOptions = Field(default_factory=ROCmProviderOptions)
    directml: DirectMLProviderOptions = Field(default_factory=DirectMLProviderOptions)
    coreml: CoreMLProviderOptions = Field(default_factory=CoreMLProviderOptions)
    openvino: OpenVINOProviderOptions = Field(default_factory=OpenVINOProviderOptions)
    qnn: QNNProviderOptions = Field(default_factory=QNNProviderOptions)
    webgpu: WebGPUProviderOptions = Field(default_factory=WebGPUProviderOptions)
    xnnpack: XNNPACKProviderOptions = Field(default_factory=XNNPACKProviderOptions)
    cpu: CPUProviderOptions = Field(default_factory=CPUProviderOptions)

    plugins: Annotated[Plugins, Since(str(FIRST_WITH_PLUGINS))] = Field(default_factory=Plugins)

    session: SessionSettings = Field(default_factory=SessionSettings)

    cpu_arena: ArenaSettings = Field(default_factory=ArenaSettings)
    """The arena for CPU memory that this process's sessions can share."""

    cuda_arena: ArenaSettings = Field(default_factory=ArenaSettings)
    """The arena that they can share on the device of CUDA and TensorRT."""

    shapes: Annotated[dict[str, ShapeProfile], Shapes()] = Field(default_factory=dict)
    """The range of shapes of each dynamic input, for TensorRT and TensorRT RTX."""

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @classmethod
    def _further_option(cls, key: str) -> Option | None:
        """The table of a provider that goes by its full name."""
        if name := _spellings().get(fold(key)):
            return options_of(cls)[name]
        name = other_name(key)
        return Option(name, OtherSection(OtherProviderOptions, name), "") if name else None

    def _remember(self, values: Mapping[str, Any]) -> None:
        for name in PROVIDERS:
            offer_device(getattr(self, name), self.device_id or 0)

    def _with_no_device_of_their_own(self) -> list[str]:
        return [name for name in PROVIDERS if "device_id" not in getattr(self, name).model_fields_set]

    @model_serializer(mode="wrap")
    def _dump(self, dump_fields: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        for table in (*(self.model_extra or {}).values(), *(self.plugins.model_extra or {}).values()):
            table.model_rebuild()  # pydantic 2.10 cannot dump an extra whose class it has put off building.
        # A dumped device_id would be read back as the provider's own choice. A return type would replace the schema.
        dumped = dump_fields(self)
        for name in self._with_no_device_of_their_own():
            dumped.get(name, {}).pop("device_id", None)
        return dumped

    def _copy(self) -> "SessionConfig":
        copy = super()._copy()
        for name in self._with_no_device_of_their_own():
            getattr(copy, name).model_fields_set.discard("device_id")
        copy._provenance = self._provenance.after_edits(dict(flattened(self)))
        return copy


PROVIDERS: dict[str, type[StringConfigProviderOptions]] = {
    name: option.kind.table
    for name, option in options_of(SessionConfig).items()
    if isinstance(option.kind, Section) and issubclass(option.kind.table, StringConfigProviderOptions)
}


def provenance_of(config: SessionConfig) -> Provenance:
    return config._provenance
