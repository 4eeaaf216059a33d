"""Session settings that depend on each other, or on the providers."""

from collections.abc import Collection, Iterator

from epconfig.codes import Code
from epconfig.config.additions import saves_onnx
from epconfig.config.setup import Setup
from epconfig.errors import Finding, error, warning
from epconfig.options.entries import (
    AFFINITIES,
    DISABLE_CPU_FALLBACK,
    DISABLED_OPTIMIZERS,
    LAYERS_BY_ANNOTATION,
    LAYERS_BY_NAME,
    MINIMAL_BUILD,
    SAVE_FORMAT,
)
from epconfig.options.kinds import shown
from epconfig.options.names import all_of, counted, suggest
from epconfig.options.optimizers import OPTIMIZERS
from epconfig.options.provider import forced_settings, short_name
from epconfig.options.threads import AUTO, automatic


def cpu_fallback(setup: Setup) -> Iterator[Finding]:
    if setup.session.entries.get(DISABLE_CPU_FALLBACK) and "cpu" in setup.names and setup.knows("providers"):
        key = f"session.entries.{DISABLE_CPU_FALLBACK}"
        yield error(Code.CONFLICTING_OPTIONS, key, "forbids the CPU, but providers lists it", "remove one of the two")


def inter_op_threads(setup: Setup) -> Iterator[Finding]:
    is_several = setup.session.inter_op_num_threads not in (None, 0, 1)
    if is_several and setup.session.execution_mode != "parallel" and setup.knows("session.execution_mode"):
        hint = 'set execution_mode = "parallel", or use intra_op_num_threads'
        yield warning(Code.IGNORED_OPTION, "session.inter_op_num_threads", "does nothing in sequential mode", hint)


def sharing_needs_auto(setup: Setup) -> Iterator[Finding]:
    if (setup.cpus_shared_by or 1) > 1 and not automatic(setup.session) and setup.knows_table("session"):
        hint = f'set session.intra_op_num_threads = "{AUTO}", or remove this'
        yield warning(Code.IGNORED_OPTION, "cpus_shared_by", f'does nothing unless threads are "{AUTO}"', hint)


def affinities(setup: Setup) -> Iterator[Finding]:
    if AFFINITIES in setup.session.entries and setup.knows("session.intra_op_num_threads"):
        needed = str(setup.session.entries[AFFINITIES]).count(";") + 2
        if setup.session.intra_op_num_threads != needed:
            yield error(
                Code.CONFLICTING_OPTIONS,
                f"session.entries.{AFFINITIES}",
                f"needs intra_op_num_threads = {needed}",
                "it takes one group for each thread but the caller's",
            )


def forced_by_a_provider(setup: Setup) -> Iterator[Finding]:
    for provider in setup.providers:
        for name, forced in forced_settings(provider).items():
            if getattr(setup.session, name) not in (None, forced):
                predicate = f"is changed to {shown(forced)} wherever {short_name(provider)} loads"
                yield warning(Code.IGNORED_OPTION, f"session.{name}", predicate, "remove it")


def optimizers_exist(setup: Setup) -> Iterator[Finding]:
    names = str(setup.session.entries.get(DISABLED_OPTIMIZERS, "")).split(";")
    if unknown := [name for name in names if name and name not in OPTIMIZERS]:
        predicate = f"holds {all_of(unknown)}, which onnxruntime ignores: it has no optimizer of that name"
        hint = suggest(unknown[0], OPTIMIZERS) or "a name from a newer release goes in session.unchecked"
        yield warning(Code.IGNORED_OPTION, setup.entry_key(DISABLED_OPTIMIZERS), predicate, hint)


def one_layer_assignment(setup: Setup) -> Iterator[Finding]:
    if {LAYERS_BY_NAME, LAYERS_BY_ANNOTATION} <= setup.session.entries.keys():
        predicate = f"makes creation fail together with {LAYERS_BY_ANNOTATION}"
        yield error(Code.CONFLICTING_OPTIONS, setup.entry_key(LAYERS_BY_NAME), predicate, "keep one of the two")


def minimal_build(setup: Setup) -> Iterator[Finding]:
    is_known = setup.knows("session.optimized_model_filepath", setup.entry_key(SAVE_FORMAT))
    saves_ort = setup.session.optimized_model_filepath and not saves_onnx(setup)
    if setup.session.entries.get(MINIMAL_BUILD) == "save" and is_known and not saves_ort:
        predicate = '= "save" makes creation fail unless a .ort model is saved'
        hint = "set optimized_model_filepath to a .ort file, or remove this"
        yield error(Code.CONFLICTING_OPTIONS, setup.entry_key(MINIMAL_BUILD), predicate, hint)


def fits_the_processors(setup: Setup, usable: Collection[int]) -> Iterator[Finding]:
    """`usable` counts from 0, as the system does. CI's processors are not a server's, so this is for creation."""
    if isinstance(threads := setup.session.intra_op_num_threads, int) and threads > len(usable):
        predicate = f"is {threads}, but this process may use {counted(len(usable), 'processor')}, so they will contend"
        yield warning(Code.SUSPICIOUS_VALUE, "session.intra_op_num_threads", predicate, f"use {len(usable)} or fewer")
    for group in filter(None, str(setup.session.entries.get(AFFINITIES, "")).split(";")):
        first, dash, last = group.partition("-")
        processors = range(int(first), int(last) + 1) if dash else map(int, group.split(","))
        if not any(processor - 1 in usable for processor in processors):
            predicate = f"holds {group}, where this process may use no processor"
            hint = "processors count from 1; one that does not exist leaves its thread unpinned"
            yield warning(Code.SUSPICIOUS_VALUE, setup.entry_key(AFFINITIES), predicate, hint)
