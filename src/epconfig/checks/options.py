"""Options that do nothing, or not what was meant, as they are set."""

from collections.abc import Iterator
from pathlib import PureWindowsPath

from epconfig.config.setup import Setup
from epconfig.errors import Code, Finding, error, warning
from epconfig.options.cuda import CUDAProviderOptions
from epconfig.options.declaration import Needs
from epconfig.options.entries import ENTRIES
from epconfig.options.names import either

# The arena's first block alone is this large.
_SMALLEST_USEFUL_LIMIT = 2**20


def needs_are_met(setup: Setup) -> Iterator[Finding]:
    refused_names = {key.partition(".")[2].removeprefix("entries.") for key in setup.refused}
    for setting in setup.settings(unlisted=True):
        needs = setting.option.mark(Needs)
        is_idle = setting.checked and setting.value and not setting.in_effect
        if needs and is_idle and refused_names.isdisjoint(needs.any_of):
            predicate = f"does nothing without {either(needs.any_of)}"
            yield warning(Code.IGNORED_OPTION, setting.key, predicate, "set that too, or remove this")


def open_families(setup: Setup) -> Iterator[Finding]:
    for name in setup.session.entries:
        if name not in ENTRIES:
            predicate = "is sent, but cannot be checked, and onnxruntime ignores a misspelt entry"
            yield warning(Code.UNKNOWN_OPTION, f"session.entries.{name}", predicate, "move it to session.unchecked")


def cpu_takes_none(setup: Setup) -> Iterator[Finding]:
    for name in setup.tables["cpu"].options if "cpu" in setup.tables else ():
        yield warning(Code.IGNORED_OPTION, f"cpu.unchecked.{name}", "does nothing: the CPU provider reads no options")


def memory_limit_is_plausible(setup: Setup) -> Iterator[Finding]:
    cuda = setup.tables.get("cuda")
    limit = cuda.gpu_mem_limit if isinstance(cuda, CUDAProviderOptions) else None
    if limit is not None and limit < _SMALLEST_USEFUL_LIMIT:
        hint = f'add a unit, as in "{limit}{"GiB" if limit < 256 else "MiB"}"' if limit else "remove it for no limit"
        yield warning(Code.SUSPICIOUS_VALUE, "cuda.gpu_mem_limit", f"is {limit} bytes, too few for a model", hint)


def cache_beside_context_model(setup: Setup) -> Iterator[Finding]:
    for setting in setup.settings(unlisted=True):
        if setting.option.name == "trt_engine_cache_path" and setting.relative_to:
            path = PureWindowsPath(str(setting.value))  # It understands both kinds of slash.
            if path.anchor or ".." in path.parts:
                predicate = "must lie inside the context model's folder, or that model is refused when it is loaded"
                yield error(Code.CONFLICTING_OPTIONS, setting.key, predicate, "use a relative path with no '..'")


def user_stream(setup: Setup) -> Iterator[Finding]:
    cuda = setup.tables.get("cuda")
    if not isinstance(cuda, CUDAProviderOptions):
        return
    if cuda.has_user_compute_stream not in (None, bool(cuda.user_compute_stream)):
        predicate = "disagrees with user_compute_stream, from which onnxruntime works it out"
        yield error(Code.CONFLICTING_OPTIONS, "cuda.has_user_compute_stream", predicate, "remove it")
    if cuda.user_compute_stream and cuda.gpu_external_alloc and cuda.gpu_external_free:
        predicate = "cannot be used with an external allocator"
        yield error(Code.CONFLICTING_OPTIONS, "cuda.user_compute_stream", predicate, "keep one of the two")
