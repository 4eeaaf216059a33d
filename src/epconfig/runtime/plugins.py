"""Providers that come in a package of their own, and are registered with onnxruntime on first need."""

from importlib import import_module
from importlib.util import find_spec

from epconfig.options.provider import StringConfigProviderOptions, plugin_module, short_name
from epconfig.options.releases import Release
from epconfig.runtime.failures import cause_of
from epconfig.runtime.installed import RELEASE, VERSION, onnxruntime
from epconfig.runtime.obstacle import Obstacle

# Earlier releases pass over a plugin's name in `providers`, and run on the CPU.
_LISTED_BY_NAME_FROM = Release(1, 32)


def is_built_in(provider: StringConfigProviderOptions) -> bool:
    devices = onnxruntime.get_ep_devices() if hasattr(onnxruntime, "get_ep_devices") else ()
    is_plugin = any(device.ep_name == provider.provider and "library_path" in device.ep_metadata for device in devices)
    return provider.provider in onnxruntime.get_available_providers() and not is_plugin


def register(provider: StringConfigProviderOptions) -> Obstacle | None:
    """Make a provider that has a plugin available, unless the build has it or the application has registered it."""
    module = plugin_module(provider)
    if module is None or is_built_in(provider):
        return None
    package = module.replace("_", "-")
    if RELEASE < _LISTED_BY_NAME_FROM:
        reason = f"onnxruntime {VERSION} does not have it, and takes its plugin only from {_LISTED_BY_NAME_FROM}"
        return Obstacle(reason, f"upgrade onnxruntime, and run `pip install {package}`")
    if provider.provider in onnxruntime.get_available_providers():
        return None
    if find_spec(module) is None:
        return Obstacle("its plugin is not installed", f"run `pip install {package}`")
    try:
        library = import_module(module).get_library_path()
        onnxruntime.register_execution_provider_library(f"epconfig.{short_name(provider)}", library)
    except Exception as failure:
        if "already registered" not in str(failure):
            reason = f"its plugin does not load: {cause_of(failure)}"
            return Obstacle(reason, f"run `pip install --upgrade --force-reinstall {package}`")
    if provider.provider in onnxruntime.get_available_providers():
        return None
    return Obstacle("its plugin finds no device", "check that the machine has a GPU, with its driver")
