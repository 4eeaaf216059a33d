"""Tables that no provider will ever get."""

from collections.abc import Iterator

from epconfig.config.schema import PROVIDERS
from epconfig.config.setup import Setup
from epconfig.config.stack import Stack
from epconfig.errors import Code, Finding, warning
from epconfig.options.provider import profile_keys


def unused_tables(setup: Setup, stack: Stack) -> Iterator[Finding]:
    """A table for a provider that only another environment or layer lists is in good use."""
    listed = {*setup.names, *stack.providers_listed_anywhere}
    inherited = stack.files[:-1]  # A shared base has tables for files that we cannot see.
    for key in (*PROVIDERS, "shapes") if setup.knows("providers") else ():
        origin = setup.provenance.origins.get(key)
        users = [key] if key in PROVIDERS else [name for name, table in setup.tables.items() if profile_keys(table)]
        is_filled = any(other.startswith(f"{key}.") for other in setup.provenance.origins)
        if origin and origin.source not in inherited and listed.isdisjoint(users) and is_filled:
            yield _unused(key, users[0])


def unused_shapes(setup: Setup) -> Iterator[Finding]:
    """For a setup built in code, which has no other environment."""
    if setup.shapes and not setup.provenance.origins and not any(map(profile_keys, setup.providers)):
        yield _unused("shapes", "tensorrt")


def _unused(key: str, provider: str) -> Finding:
    predicate = f"has no effect: providers never lists {provider}"
    return warning(Code.IGNORED_OPTION, key, predicate, "list it, or remove the table")
