"""Providers that come as a library of their own: registered on first need, and then given one of their devices."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from epconfig.checks.files import same_file
from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, warning
from epconfig.options.declaration import NotInThePlugin
from epconfig.options.names import all_of, counted
from epconfig.options.plugin import PluginSettings
from epconfig.options.provider import OfferedDevice, StringConfigProviderOptions, registered_name, short_name, supply_of
from epconfig.options.releases import Release
from epconfig.options.supply import CHECK_THE_DEVICE, FIRST_WITH_PLUGINS
from epconfig.options.table import given
from epconfig.options.webgpu import WebGPUProviderOptions
from epconfig.runtime.failures import cause_of
from epconfig.runtime.installed import RELEASE, VERSION, onnxruntime
from epconfig.runtime.obstacle import Obstacle
from epconfig.runtime.plugin_packages import module_for

_LIBRARY = "library_path"
_LISTED_BY_NAME_FROM = Release(1, 32)


def device_for(provider: StringConfigProviderOptions, setup: Setup) -> Any:
    """The OrtEpDevice to run a plugin on, or the Obstacle to that. None for a provider that is not a plugin here."""
    key, settings = setup.plugin_of(provider)
    is_available = provider.provider in onnxruntime.get_available_providers()
    # Asking for devices makes onnxruntime search the hardware, which a start on the CPU should not wait for.
    if is_available and not (settings.library or supply_of(provider).plugin or _is_foreign(provider)):
        return None
    library = settings.library and os.path.abspath(settings.library)
    if not (offered := _offered_by(provider)):
        module = None if library or is_available else module_for(provider)
        if not library and not module:
            return None
        if obstacle := _register(provider, library, module):
            return obstacle
        offered = _offered_by(provider)
    if library:
        setup.provenance.enforce(_is_the_one_in_use(provider, library, f"{key}.library"))
    if not offered:
        return Obstacle(
            "its plugin finds no device", provider._no_device.fix if provider._no_device else CHECK_THE_DEVICE
        )
    return _choose(provider, offered, setup)


def is_plugin(provider: StringConfigProviderOptions, setup: Setup) -> bool:
    device = device_for(provider, setup)
    return device is not None and not isinstance(device, Obstacle)


def is_built_in(provider: StringConfigProviderOptions, setup: Setup) -> bool:
    return provider.provider in onnxruntime.get_available_providers() and not is_plugin(provider, setup)


def attached(arguments: dict[str, Any], setup: Setup) -> dict[str, Any]:
    """InferenceSession's arguments, with the providers moved into the SessionOptions if one of them is a plugin.

    In `providers`, most plugins' names are passed over without a word, and none can be given a device.
    """
    devices = [device_for(provider, setup) for provider in setup.providers]
    if all(device is None for device in devices):
        return arguments
    options = arguments["sess_options"]
    for name, values, device in zip(arguments["providers"], arguments["provider_options"], devices, strict=True):
        if device is not None:
            options.add_provider_for_devices([device], values)
        else:
            options.add_provider(name, values)
    if "tensorrt" in setup.names:  # InferenceSession does this only for a name in `providers`.
        tensorrt = arguments["provider_options"][setup.names.index("tensorrt")]
        onnxruntime.capi._pybind_state.register_tensorrt_plugins_as_custom_ops(options, tensorrt)
    return {"sess_options": options}


def idle_settings(setup: Setup) -> Iterator[Finding]:
    """What does not reach a provider because it is a plugin here, or because it is not."""
    for provider in setup.providers:
        key, settings = setup.plugin_of(provider)
        if not is_plugin(provider, setup):
            if given(settings):
                predicate = f"is ignored: this onnxruntime has {short_name(provider)} built in"
                yield warning(Code.NOT_APPLIED, key, predicate, "choose the device in the provider's own table")
            continue
        for setting in setup.settings():
            if setting.path[0] == short_name(provider) and (mark := setting.option.mark(NotInThePlugin)):
                hint = f"set {mark.property} in load_config" if mark.property else f"choose the device in [{key}]"
                yield warning(Code.NOT_APPLIED, setting.key, "is ignored by the provider's plugin", hint)


def lost_by_name(setup: Setup) -> Iterator[Finding]:
    """Plugins that another library cannot be given in `providers`. Each is registered, for those that can."""
    for provider in setup.providers:
        # A name that some build has is looked up among the built-in providers alone.
        is_found = RELEASE >= _LISTED_BY_NAME_FROM and (
            _is_foreign(provider) or isinstance(provider, WebGPUProviderOptions)
        )
        has_choice = given(setup.plugin_of(provider)[1]).keys() - {"library"}
        if is_plugin(provider, setup) and (has_choice or not is_found):
            loss = "lets onnxruntime choose its device" if is_found else f"onnxruntime {VERSION} passes over"
            predicate = f"lists {short_name(provider)}, a plugin, which another library can give only by name; that "
            predicate += loss if is_found else f"name {loss}"
            yield warning(Code.NOT_APPLIED, "providers", predicate, "give that library the session from create()")


def _is_foreign(provider: StringConfigProviderOptions) -> bool:
    return provider.provider not in onnxruntime.get_all_providers()


def _plugin_devices() -> list[Any]:
    devices = onnxruntime.get_ep_devices() if RELEASE >= FIRST_WITH_PLUGINS else ()
    return [device for device in devices if _LIBRARY in device.ep_metadata]


def _offered_by(provider: StringConfigProviderOptions) -> list[Any]:
    return [device for device in _plugin_devices() if device.ep_name == provider.provider]


def _register(provider: StringConfigProviderOptions, library: str | None, module: str | None) -> Obstacle | None:
    if RELEASE < FIRST_WITH_PLUGINS:
        return Obstacle(f"onnxruntime {VERSION} takes no plugins", f"upgrade it to {FIRST_WITH_PLUGINS} or later")
    if library and not os.path.isfile(library):
        return Obstacle(f"its plugin {library} does not exist", "install it there, or correct the path")
    try:
        path = library or import_module(module or "").get_library_path()
        onnxruntime.register_execution_provider_library(registered_name(provider), path)
    except Exception as failure:
        if "already registered" not in str(failure):
            return _unloadable(cause_of(failure), module)
    return None


def _unloadable(cause: str, module: str | None) -> Obstacle:
    if "minimum required version" in cause:
        fix = "upgrade onnxruntime"
    elif "libcuda.so" in cause:
        fix = "install the NVIDIA driver"
    elif module and "cannot open shared object file" not in cause:
        fix = f"run `pip install --upgrade --force-reinstall --no-deps {module.replace('_', '-')}`"
    else:
        fix = "install what that names, or get a plugin that suits this onnxruntime"
    return Obstacle(f"its plugin does not load: {cause}", fix)


def _is_the_one_in_use(provider: StringConfigProviderOptions, library: str, key: str) -> Iterator[Finding]:
    devices = _plugin_devices()
    names = {device.ep_name for device in devices if same_file(device.ep_metadata[_LIBRARY], library)}
    if provider.provider in names:
        return
    if earlier := next((device for device in devices if device.ep_name == provider.provider), None):
        predicate = f"cannot be used: this process has the provider from {earlier.ep_metadata[_LIBRARY]} already"
        yield error(Code.NOT_APPLIED, key, predicate, "name one library in all the process's configs")
    elif names:
        predicate = f"is the plugin of {all_of(sorted(names))}, not of {provider.provider}"
        yield error(Code.CONFLICTING_OPTIONS, key, predicate, "list the provider under that name")


def _choose(provider: StringConfigProviderOptions, offered: list[Any], setup: Setup) -> Any:
    key, settings = setup.plugin_of(provider)
    allowed = [
        device for device in offered if _fits(_described(device), settings) and provider._suits(_described(device))
    ]
    if not allowed:
        kinds = all_of(dict.fromkeys(_summary(_described(device)) for device in offered))
        return Obstacle(f"its plugin has no device of the kind that is asked for, only {kinds}", CHECK_THE_DEVICE)
    allowed.sort(key=lambda device: not provider._prefers(_described(device)))
    if number := provider.options.get("device_id"):
        count, allowed = len(allowed), [each for each in allowed if each.ep_options.get("device_id", number) == number]
        if not allowed:
            raise _out_of_range(setup, setup.option_key(provider, "device_id"), number, count)
    if (index := settings.device_index or 0) >= len(allowed):
        raise _out_of_range(setup, f"{key}.device_index", index, len(allowed))
    return allowed[index]


def _out_of_range(setup: Setup, key: str, number: object, count: int) -> Exception:
    predicate = f"is {number}, but the plugin has only {counted(count, 'such device')}, counted from 0"
    return setup.provenance.failure(error(Code.NO_SUCH_DEVICE, key, predicate))


def _described(device: Any) -> OfferedDevice:
    return OfferedDevice(device.device.type.name.lower(), {**device.device.metadata, **device.ep_metadata})


def _fits(device: OfferedDevice, settings: PluginSettings) -> bool:
    return settings.device_type in (None, device.type) and settings.device_metadata.items() <= device.metadata.items()


def _summary(device: OfferedDevice) -> str:
    details = ", ".join(f"{name}={value}" for name, value in device.metadata.items() if name != _LIBRARY)
    return f"{device.type} ({details})" if details else device.type
