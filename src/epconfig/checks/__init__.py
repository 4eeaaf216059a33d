"""Rules: small functions from a setup, and sometimes its model, to findings."""

from collections.abc import Iterator

from epconfig.checks import (
    arenas,
    cuda,
    openvino,
    options,
    providers,
    session,
    shapes,
    tensorrt,
    unused,
    webgpu,
    xnnpack,
)
from epconfig.config.setup import Setup
from epconfig.errors import Finding

_RULES = (
    providers.listed_once,
    providers.names_are_known,
    providers.rivals,
    providers.required_are_listed,
    providers.order,
    providers.same_device,
    providers.device_reaches_one,
    providers.same_stream,
    options.needs_are_met,
    options.overridden,
    options.exclusions,
    options.requirements,
    options.open_families,
    options.cpu_takes_none,
    options.cautions,
    options.memory_limits,
    cuda.attention_kernels,
    cuda.user_stream,
    tensorrt.caches,
    tensorrt.tactics,
    openvino.precision,
    openvino.properties,
    webgpu.own_device,
    xnnpack.two_pools,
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
    unused.plugins,
    unused.cache_dir,
)


def check_setup(setup: Setup) -> Iterator[Finding]:
    """The rules that need no release, no model and no file system."""
    for rule in _RULES:
        yield from rule(setup)
