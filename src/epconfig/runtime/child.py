"""Work that may crash or hang, done in a process of its own with a scratch folder to work in."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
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


@dataclass(frozen=True)
class Outcome:
    results: list[Any]
    """What the job yielded before it ended."""
    error: EpconfigError | None = None
    mishap: str | None = None
    """How the process ended early, to follow "it"."""


def run_in_child(job: str, *arguments: object, timeout: float, environment: Mapping[str, str] = os.environ) -> Outcome:
    """`job` is `module:generator`. Going by name keeps its imports, onnxruntime among them, out of this process."""
    paths = {"LD_LIBRARY_PATH": loader_folders(environment), "PYTHONPATH": sys.path}
    variables = {
        **environment,
        **{name: os.pathsep.join(map(os.path.abspath, folders)) for name, folders in paths.items()},
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with tempfile.TemporaryDirectory(prefix="epconfig-") as name:
        scratch = Path(name)
        (scratch / _JOB).write_bytes(pickle.dumps((job, arguments)))
        (scratch / _RESULTS).touch()
        with (scratch / LOG).open("wb") as log:
            try:
                command = [sys.executable, "-m", __name__]
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                status = subprocess.run(command, cwd=scratch, env=variables, timeout=timeout, **streams).returncode
                mishap = _ending(status, scratch / LOG) if status else None
            except subprocess.TimeoutExpired:
                mishap = f"did not finish in {timeout:g} s"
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
    job, arguments = pickle.loads(Path(_JOB).read_bytes())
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
