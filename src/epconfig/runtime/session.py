"""The session that epconfig returns."""

from typing import Any

from epconfig.config.provenance import log
from epconfig.runtime import forks
from epconfig.runtime.installed import onnxruntime
from epconfig.runtime.memory import MemoryInfo, memory_infos
from epconfig.runtime.report import SessionReport


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """An InferenceSession that never retries on other providers, and that has a `report`."""

    report: SessionReport

    def get_memory_infos(self) -> dict[str, MemoryInfo]:
        """Where each active provider keeps its tensors, best first."""
        return memory_infos(self)

    def _create_inference_session(self, *arguments: Any, **keywords: Any) -> None:
        super()._create_inference_session(*arguments, **keywords)
        forks.watch(self)

    # Before 1.23 the enable_fallback argument is swallowed, and __init__ sets this flag and acts on it at once.
    @property
    def _enable_fallback(self) -> bool:
        return False

    @_enable_fallback.setter
    def _enable_fallback(self, _: bool) -> None:
        pass

    def enable_fallback(self) -> None:
        log.warning("enable_fallback() has no effect: onnxruntime's retry would drop the providers' options")
