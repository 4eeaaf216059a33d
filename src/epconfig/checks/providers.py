"""The list of providers."""

from collections import Counter
from collections.abc import Iterator

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, warning
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.provider import GPUProviderOptions, short_name
from epconfig.options.tensorrt import TensorRTProviderOptions


def listed_once(setup: Setup) -> Iterator[Finding]:
    for name, count in Counter(setup.names).items():
        if count > 1:
            yield error(Code.DUPLICATE_PROVIDER, "providers", f"lists {name} more than once", "keep the first")


def required_are_listed(setup: Setup) -> Iterator[Finding]:
    listed = set(setup.names)
    for name in dict.fromkeys(setup.require):
        if name not in listed and setup.knows("providers"):
            hint = "list it, or take it out of require; an environment can set require = []"
            yield error(Code.REQUIRE_NOT_LISTED, "require", f"names {name}, which is not in providers", hint)


def order(setup: Setup) -> Iterator[Finding]:
    def misordered(predicate: str, hint: str) -> Finding:
        return warning(Code.PROVIDER_ORDER, "providers", predicate, hint)

    names = list(dict.fromkeys(setup.names))
    if "cpu" in names[:-1]:
        yield misordered(f"puts cpu before {names[-1]}, so the CPU takes every node that it can run", "list cpu last")
    if "tensorrt" in names and "cuda" not in names:
        yield misordered("has no cuda, so what TensorRT cannot take runs on the CPU", "list cuda after tensorrt")
    elif "tensorrt" in names and names.index("cuda") < names.index("tensorrt"):
        yield misordered("puts cuda before tensorrt, which leaves TensorRT next to nothing", "list tensorrt first")


def same_device(setup: Setup) -> Iterator[Finding]:
    devices = {short_name(gpu): gpu.device_id for gpu in setup.providers if isinstance(gpu, GPUProviderOptions)}
    if len(set(devices.values())) > 1 and setup.knows("device_id", *(f"{name}.device_id" for name in devices)):
        *others, last = sorted(devices, key=devices.__getitem__)
        predicate = f"is {devices[last]}, but {others[0]} is on device {devices[others[0]]}"
        yield warning(Code.DEVICE_MISMATCH, f"{last}.device_id", predicate, "set one device_id at the top level")


def same_stream(setup: Setup) -> Iterator[Finding]:
    cuda, tensorrt = setup.listed(CUDAProviderOptions), setup.listed(TensorRTProviderOptions)
    if cuda and tensorrt and bool(cuda.user_compute_stream) != bool(tensorrt.user_compute_stream):
        owner, other = ("cuda", "tensorrt") if cuda.user_compute_stream else ("tensorrt", "cuda")
        predicate = f"is not passed on to {other}, which would work on a stream of its own"
        yield warning(Code.DEVICE_MISMATCH, f"{owner}.user_compute_stream", predicate, "set it on both")
