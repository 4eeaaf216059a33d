"""Session settings that depend on each other, or on the providers."""

from collections.abc import Iterator

from epconfig.config.setup import Setup
from epconfig.errors import Code, Finding, error, warning
from epconfig.options.entries import AFFINITIES, DISABLE_CPU_FALLBACK


def cpu_fallback(setup: Setup) -> Iterator[Finding]:
    if setup.session.entries.get(DISABLE_CPU_FALLBACK) and "cpu" in setup.names and setup.knows("providers"):
        key = f"session.entries.{DISABLE_CPU_FALLBACK}"
        yield error(Code.CONFLICTING_OPTIONS, key, "forbids the CPU, but providers lists it", "remove one of the two")


def inter_op_threads(setup: Setup) -> Iterator[Finding]:
    threads = setup.session.inter_op_num_threads or 0
    if threads > 1 and setup.session.execution_mode != "parallel" and setup.knows("session.execution_mode"):
        hint = 'set execution_mode = "parallel", or use intra_op_num_threads'
        yield warning(Code.IGNORED_OPTION, "session.inter_op_num_threads", "does nothing in sequential mode", hint)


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
