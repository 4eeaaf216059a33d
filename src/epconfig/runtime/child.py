"""Work that may crash or hang, done in a process of its own with a scratch folder to work in.

Processes that are started together share the folder above theirs.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from epconfig.errors import EpconfigError
from epconfig.runtime.libraries import loader_folders

LOG = "output.log"
"""In the child's working directory: all that it has printed so far."""

_JOB, _RESULTS = "job.pickle", "results.pickle"
_LONGEST_LAST_WORDS = 300
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Outcome:
    results: list[Any]
    """What the job yielded before it ended."""
    error: EpconfigError | None = None
    mishap: str | None = None
    """How the process ended early, to follow "it"."""


def run_in_child(job: str, *arguments: object, timeout: float, environment: Mapping[str, str] = os.environ) -> Outcome:
    """`job` is `module:generator`. Going by name keeps its imports, onnxruntime among them, out of this process."""
    return run_in_children(1, job, *arguments, timeout=timeout, environment=environment)[0]


def run_in_children(
    count: int, job: str, *arguments: object, timeout: float, environment: Mapping[str, str] = os.environ
) -> list[Outcome]:
    """The same job in several processes at once. If one fails, the rest are stopped and its outcome alone is given."""
    paths = {"LD_LIBRARY_PATH": loader_folders(environment), "PYTHONPATH": sys.path}
    variables = {
        **environment,
        **{name: os.pathsep.join(map(os.path.abspath, folders)) for name, folders in paths.items()},
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with _signals_held() as act_on_signals, ExitStack() as stack:
        shared = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="epconfig-")))
        (shared / _JOB).write_bytes(pickle.dumps((job, arguments)))
        running = dict(_spawn(shared / str(number), variables, stack) for number in range(count))
        outcomes, deadline = [], time.monotonic() + timeout
        while running:
            act_on_signals()
            for scratch, status in [(scratch, process.poll()) for scratch, process in running.items()]:
                if status is not None:
                    del running[scratch]
                    outcomes.append(_outcome(scratch, _ending(status, scratch / LOG) if status else None))
                    if outcomes[-1].error or outcomes[-1].mishap:
                        return outcomes[-1:]
            if running and time.monotonic() > deadline:
                return [_outcome(next(iter(running)), f"did not finish in {round(timeout, 2):g} s")]
            time.sleep(_POLL_SECONDS if running else 0)
        return outcomes


@contextmanager
def _signals_held() -> Iterator[Callable[[], None]]:
    """Ctrl-C while a folder or a process is being made or removed would leave it behind.

    So a signal's handler runs only when the function that this yields is called, and at the end.
    """
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    held: list[int] = []

    def act() -> None:
        while held:
            handlers[held[0]](held.pop(0), None)

    for number in handlers:
        signal.signal(number, lambda number, frame: held.append(number))
    try:
        yield act
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        act()


def _spawn(scratch: Path, variables: Mapping[str, str], stack: ExitStack) -> tuple[Path, "subprocess.Popen[bytes]"]:
    scratch.mkdir()
    (scratch / _RESULTS).touch()
    with (scratch / LOG).open("wb") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, "-m", __name__], cwd=scratch, env=variables, **streams)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return scratch, process


def _outcome(scratch: Path, mishap: str | None) -> Outcome:
    results = list(_read(scratch / _RESULTS))
    if results and isinstance(results[-1], EpconfigError):
        return Outcome(results[:-1], error=results[-1])
    return Outcome(results, mishap=mishap)


def _ending(status: int, log: Path) -> str:
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    lines = log.read_text(errors="replace").strip().splitlines()
    return f"{how}, saying: {lines[-1][-_LONGEST_LAST_WORDS:]}" if lines else how


def _read(path: Path) -> Iterator[Any]:
    with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):  # A crash can cut the last one short.
        while True:
            yield pickle.load(file)


def _work() -> None:
    job, arguments = pickle.loads(Path(os.pardir, _JOB).read_bytes())
    module, _, function = job.partition(":")
    with open(_RESULTS, "wb", buffering=0) as results:
        try:
            for result in getattr(import_module(module), function)(*arguments):
                results.write(pickle.dumps(result))
        except EpconfigError as failure:
            results.write(pickle.dumps(failure))
    os._exit(0)  # Taking the providers down again is slow, and no part of the job.


if __name__ == "__main__":
    _work()
