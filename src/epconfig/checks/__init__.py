"""Rules: small functions from a setup, and sometimes its model, to findings."""

from collections.abc import Iterator

from epconfig.checks import arenas, cuda, options, providers, session, shapes, tensorrt, unused, webgpu
from epconfig.config.setup import Setup
from epconfig.errors import Finding

_RULES = (
    providers.listed_once,
    providers.required_are_listed,
    providers.order,
    providers.same_device,
    providers.same_stream,
    options.needs_are_met,
    options.open_families,
    options.cpu_takes_none,
    options.cautions,
    options.memory_limits,
    cuda.attention_kernels,
    cuda.user_stream,
    tensorrt.caches,
    tensorrt.tactics,
    webgpu.own_device,
    session.optimizers_exist,
    session.one_layer_assignment,
    session.minimal_build,
    session.cpu_fallback,
    session.inter_op_threads,
    session.sharing_needs_auto,
    session.affinities,
    session.forced_by_a_provider,
    arenas.sharing_is_allowed,
    arenas.cuda_arena,
    shapes.table,
    shapes.strings,
    unused.tables,
    unused.cache_dir,
)


def check_setup(setup: Setup) -> Iterator[Finding]:
    """The rules that need no release, no model and no file system."""
    for rule in _RULES:
        yield from rule(setup)
