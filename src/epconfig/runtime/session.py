"""The session that epconfig returns."""

from contextlib import suppress
from typing import Any

from epconfig.config.provenance import log
from epconfig.model.data import ModelData
from epconfig.options.entries import EXTERNAL_DATA_FOLDER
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

    def _stand_for(self, model: ModelData, options: Any) -> None:
        """Though it came from a cached graph: set_providers() and other libraries must find the source's settings."""
        self._model_path, self._model_bytes, self._sess_options_initial = model.path, model.content, options
        live = self.get_session_options()
        live.graph_optimization_level = options.graph_optimization_level
        with suppress(RuntimeError):  # It is not set.
            live.add_session_config_entry(EXTERNAL_DATA_FOLDER, options.get_session_config_entry(EXTERNAL_DATA_FOLDER))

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
