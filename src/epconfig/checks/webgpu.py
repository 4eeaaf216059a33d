"""WebGPU options that depend on each other."""

from collections.abc import Iterator

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error
from epconfig.options.webgpu import WebGPUProviderOptions


def own_device(setup: Setup) -> Iterator[Finding]:
    """Addresses cannot be in a file, so this is for creation, when code has had its turn to set them."""
    webgpu = setup.listed(WebGPUProviderOptions)
    if webgpu and webgpu.deviceId and not (webgpu.webgpuInstance and webgpu.webgpuDevice):
        predicate = "does not choose a GPU: above 0, it needs webgpuInstance and webgpuDevice"
        yield error(Code.CONFLICTING_OPTIONS, "webgpu.deviceId", predicate, "remove it, or use powerPreference")
