from typing import Annotated, ClassVar

from epconfig.options.declaration import Captures, Flag, Tunable
from epconfig.options.kernels import KernelProviderOptions
from epconfig.options.releases import Release
from epconfig.options.supply import NO_AMD_GPU, Supply


class ROCmProviderOptions(KernelProviderOptions):
    """Options of the ROCm provider, for AMD's GPUs. onnxruntime 1.22 is the last to have it: MIGraphX follows it."""

    provider: ClassVar[str] = "ROCMExecutionProvider"
    _noun: ClassVar[str] = "a ROCm option"
    _supply: ClassVar = Supply(advice="use migraphx, or install AMD's build of onnxruntime 1.22", last=Release(1, 22))
    _no_device: ClassVar = NO_AMD_GPU

    miopen_conv_exhaustive_search: Annotated[Flag, Tunable(False, True)] = None
    """Time every convolution kernel for each new input shape, which slows its first run."""

    miopen_conv_use_max_workspace: Flag = None
    """Let that search use all the scratch memory it wants. On by default."""

    enable_hip_graph: Annotated[Flag, Captures()] = None
    """Record a run and replay it. Shapes and buffer addresses must then never change."""
