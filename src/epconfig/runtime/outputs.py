"""The files and folders that creating a session makes. A creation that fails leaves none of them."""

import glob
import os
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from epconfig.codes import Code
from epconfig.config.settings import Place
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error
from epconfig.options.kinds import Role

_SAVED_MODEL = "session.optimized_model_filepath"


def make_folders(places: list[Place], undo: ExitStack) -> Iterator[Finding]:
    """TensorRT makes only the last folder of a path, and the profiler none."""
    for place in places:
        if place.is_output:
            folder = Path(place.folder)
            try:
                for missing in reversed([path for path in (folder, *folder.parents) if not path.is_dir()]):
                    missing.mkdir(exist_ok=True)
                    undo.callback(_remove_if_empty, missing)
            except OSError as failure:
                yield _unwritable(place.key, place.folder, failure)


@contextmanager
def guarded_outputs(setup: Setup, model_path: str | None, options: Any) -> Iterator[None]:
    """Around the creation of a session with these SessionOptions."""
    places = setup.places(model_path)
    with ExitStack() as undo:
        setup.provenance.enforce(make_folders(places, undo))
        for place in places:
            if place.role is Role.WRITES and place.key != _SAVED_MODEL and not os.path.lexists(place.path):
                undo.callback(Path(place.path).unlink, missing_ok=True)
        if options.enable_profiling:
            pattern = f"{glob.escape(options.profile_file_prefix)}_*.json"
            undo.callback(_remove_new_profile, pattern, set(glob.glob(pattern)))
        with _staged_model(setup, options):
            try:
                yield
            except BaseException as failure:
                _release_session(failure)
                raise
        undo.pop_all()


@contextmanager
def _staged_model(setup: Setup, options: Any) -> Iterator[None]:
    """Have onnxruntime save in a folder of its own, and move the files into place only when all went well."""
    if not options.optimized_model_filepath:
        yield
        return
    saved = Path(options.optimized_model_filepath)
    try:
        stage = Path(tempfile.mkdtemp(prefix=".epconfig-", dir=saved.parent))
        try:
            options.optimized_model_filepath = str(stage / saved.name)
            yield
            # The model goes last, so that whoever sees it finds its weights.
            for file in sorted(stage.iterdir(), key=lambda file: file.name == saved.name):
                file.replace(saved.parent / file.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            # set_providers() builds the session again from these options, and must not save again.
            options.optimized_model_filepath = ""
    except OSError as failure:
        raise setup.provenance.failure(_unwritable(_SAVED_MODEL, str(saved), failure)) from failure


def _release_session(failure: BaseException | None) -> None:
    """A traceback keeps a half-made session alive, with its device memory and its open files."""
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__cause__


def _remove_new_profile(pattern: str, before: set[str]) -> None:
    new = set(glob.glob(pattern)) - before
    if len(new) == 1:  # With more, one is another worker's, and nothing says which.
        Path(new.pop()).unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _unwritable(key: str, path: str, failure: OSError) -> Finding:
    cause = "a file is in the way" if isinstance(failure, FileExistsError) else failure.strerror
    return error(Code.UNWRITABLE_PATH, key, f"needs {path}, which cannot be written: {cause}")
