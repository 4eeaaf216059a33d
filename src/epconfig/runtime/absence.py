"""Why a session lacks a provider that it was given, or has it in name only."""

from dataclasses import replace
from typing import Any

from epconfig.codes import Code
from epconfig.config.editing import for_any_model, without
from epconfig.config.setup import Setup
from epconfig.errors import error
from epconfig.model.tiny import tiny_model
from epconfig.options.provider import StringConfigProviderOptions, short_name
from epconfig.options.session import SessionSettings
from epconfig.runtime import plugins
from epconfig.runtime.availability import NOT_LOADED, probe
from epconfig.runtime.installed import VERSION
from epconfig.runtime.native import session_arguments
from epconfig.runtime.obstacle import Obstacle
from epconfig.runtime.readback import placement_of
from epconfig.runtime.session import Session

_DOES_NOT_START = Obstacle(
    "its backend does not start", "supply the library, driver or setting that onnxruntime's log on standard error names"
)


def obstacle_shown_by(session: Any, provider: StringConfigProviderOptions, setup: Setup) -> Obstacle | None:
    """Raises if the provider can load, and so must have been left out for its options."""
    if provider.provider in session.get_providers():
        is_idle = provider._late_backend and _takes_no_node(session, provider)
        if not is_idle or takes_a_tiny_model(provider, setup):
            return None
        rest = [f"{short_name(provider)}.{name}" for name in provider.options if name not in provider._late_backend]
        [bare] = without(replace(setup, providers=(provider,)), rest).providers
        if not rest or not takes_a_tiny_model(bare, setup):
            return _DOES_NOT_START
    elif not probe(provider, setup).devices:
        return NOT_LOADED
    predicate = f"can load here, but onnxruntime {VERSION} refused its options and went on without it"
    hint = "its log on standard error names the option"
    raise setup.provenance.failure(error(Code.REFUSED_BY_RUNTIME, short_name(provider), predicate, hint))


def takes_a_tiny_model(provider: StringConfigProviderOptions, setup: Setup) -> bool:
    alone = replace(setup, providers=(provider,), session=SessionSettings(), shapes={}, arenas={})
    alone = for_any_model(alone)
    try:
        session = Session(tiny_model(), **plugins.attached(session_arguments(alone, None), alone))
    except Exception:
        return False
    return provider.provider in session.get_providers() and not _takes_no_node(session, provider)


def _takes_no_node(session: Any, provider: StringConfigProviderOptions) -> bool:
    """False where onnxruntime keeps no record."""
    return (placement_of(session) or {}).get(provider.provider) == 0
