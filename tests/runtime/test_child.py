import os
import shutil
import signal
import subprocess
import tempfile

import pytest

from epconfig.runtime.child import run_in_child


@pytest.mark.parametrize(
    ("module", "step", "when"),
    [(tempfile, "mkdtemp", "after"), (subprocess, "Popen", "after"), (shutil, "rmtree", "before")],
)
def test_ctrl_c_at_the_worst_moment_leaves_no_folder_and_no_process(module, step, when, tmp_path, monkeypatch):
    real, made = getattr(module, step), []

    def interrupted(*arguments, **keywords):
        if when == "before":
            signal.raise_signal(signal.SIGINT)
        made.append(real(*arguments, **keywords))
        if when == "after":
            signal.raise_signal(signal.SIGINT)
        return made[-1]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(module, step, interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_in_child("time:sleep", 60, timeout=0.1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path) == []
    assert step != "Popen" or made[0].poll() is not None
