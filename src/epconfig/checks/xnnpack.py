"""XNNPACK's thread pool, beside the session's."""

from collections.abc import Iterator

from epconfig.codes import Code
from epconfig.config.setup import Setup
from epconfig.errors import Finding, warning
from epconfig.options.entries import INTRA_OP_SPINNING
from epconfig.options.session import native_entries
from epconfig.options.xnnpack import XNNPACKProviderOptions


def two_pools(setup: Setup) -> Iterator[Finding]:
    xnnpack, of_session = setup.listed(XNNPACKProviderOptions), setup.session.intra_op_num_threads
    if not xnnpack or not setup.knows_table("session") or native_entries(setup.session).get(INTRA_OP_SPINNING) == "0":
        return
    if of_session != 1 and (xnnpack.intra_op_num_threads or of_session or 1) != 1:
        key = f"{'xnnpack' if xnnpack.intra_op_num_threads else 'session'}.intra_op_num_threads"
        predicate = "gives XNNPACK a pool of its own, from which the session's spinning threads take the CPUs"
        hint = f"turn the entry {INTRA_OP_SPINNING} off, or give the session one thread and XNNPACK the rest"
        yield warning(Code.SUSPICIOUS_VALUE, key, predicate, hint)
