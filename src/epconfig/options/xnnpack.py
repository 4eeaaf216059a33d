from typing import Annotated, ClassVar

from epconfig.options.kinds import Whole
from epconfig.options.provider import StringConfigProviderOptions
from epconfig.options.supply import Supply
from epconfig.options.threads import MOST_THREADS


class XNNPACKProviderOptions(StringConfigProviderOptions):
    """Options of the XNNPACK provider, whose CPU kernels suit Arm devices."""

    provider: ClassVar[str] = "XnnpackExecutionProvider"
    _noun: ClassVar[str] = "an XNNPACK option"
    _supply: ClassVar = Supply(advice="build onnxruntime with --use_xnnpack")

    intra_op_num_threads: Annotated[int | None, Whole(0, MOST_THREADS)] = None
    """Threads in XNNPACK's own pool, which runs beside the session's. 0, the default, copies
    session.intra_op_num_threads, and gives one thread where that is unset."""

    def _is_channels_last(self) -> bool:
        return True
