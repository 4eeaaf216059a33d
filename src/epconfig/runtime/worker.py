"""A setup, fitted to the process that is about to create its session."""

from epconfig.config.setup import Setup
from epconfig.runtime.processors import with_threads_counted


def for_this_process(setup: Setup) -> Setup:
    return with_threads_counted(setup)
