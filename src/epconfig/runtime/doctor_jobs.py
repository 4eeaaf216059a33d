"""What `doctor` does in its child processes."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from epconfig.codes import Code
from epconfig.config.schema import PROVIDERS
from epconfig.errors import Finding, ModelError, warning
from epconfig.model.tiny import tiny_model
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.provider import StringConfigProviderOptions
from epconfig.runtime.availability import lacks_cudnn
from epconfig.runtime.factory import SessionFactory
from epconfig.runtime.failures import cause_of
from epconfig.runtime.installed import VERSION, onnxruntime
from epconfig.runtime.obstacle import Obstacle


def describe_build() -> Iterator[Any]:
    yield VERSION
    yield onnxruntime.get_available_providers()


def try_provider(name: str) -> Iterator[Obstacle | Finding]:
    """Through the factory, so that the reason is the one that a session's report would give."""

    class Other(StringConfigProviderOptions):
        provider: ClassVar[str] = name

    options = next((kind for kind in PROVIDERS.values() if kind.provider == name), Other)()
    session = SessionFactory([options] if options == PROVIDERS["cpu"]() else [options, "cpu"]).create(tiny_model())
    for skipped in session.report.skipped:
        yield Obstacle(skipped.reason, skipped.fix or "")
        return
    try:  # Only a run shows a card that this build has no kernels for.
        session.run(None, {tensor.name: np.ones(tensor.shape, np.float32) for tensor in session.get_inputs()})
    except Exception as failure:
        raise ModelError(cause_of(failure)) from None
    if isinstance(options, CUDAProviderOptions) and (obstacle := lacks_cudnn()):
        predicate = f"CUDA loads, but convolutions and recurrent layers will fail: {obstacle.reason}"
        yield warning(Code.MISSING_LIBRARY, "", predicate, obstacle.fix)
