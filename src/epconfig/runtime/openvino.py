"""The devices of an OpenVINO that is built in. Given one that is absent, it leaves the session without a word."""

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import error
from epconfig.options.names import all_of
from epconfig.options.openvino import OpenVINOProviderOptions, is_named, named_devices
from epconfig.runtime.installed import onnxruntime
from epconfig.runtime.obstacle import Availability, Obstacle


def probe(openvino: OpenVINOProviderOptions, setup: Setup) -> Availability:
    try:
        present = onnxruntime.capi._pybind_state.get_available_openvino_device_ids()
    except Exception:  # Its libraries do not load, which creating the session will show.
        return Availability()
    name = "device_id" if openvino.device_id else "device_type"
    for wanted in named_devices(openvino.options.get(name, "")):
        kind = wanted.partition(".")[0]
        if not any(device.startswith(kind) for device in present):
            reason = f"OpenVINO finds no {kind}, only {all_of(present or ['nothing'])}"
            return Availability(Obstacle(reason, f"install the driver of the Intel {kind}, or change {name}"))
        if not any(is_named(device, wanted) for device in present):
            predicate = f"names {wanted}, but OpenVINO finds only {all_of(present)}"
            raise setup.provenance.failure(error(Code.NO_SUCH_DEVICE, setup.option_key(openvino, name), predicate))
    return Availability(devices=len(present))
