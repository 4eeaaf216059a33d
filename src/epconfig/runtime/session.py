"""The session that epconfig returns."""

from epconfig.config.provenance import log
from epconfig.runtime.installed import onnxruntime
from epconfig.runtime.report import SessionReport


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """An InferenceSession that never retries on other providers, and that has a `report`."""

    report: SessionReport

    # Before 1.23 the enable_fallback argument is swallowed, and __init__ sets this flag and acts on it at once.
    @property
    def _enable_fallback(self) -> bool:
        return False

    @_enable_fallback.setter
    def _enable_fallback(self, _: bool) -> None:
        pass

    def enable_fallback(self) -> None:
        log.warning("enable_fallback() has no effect: onnxruntime's retry would drop the providers' options")
