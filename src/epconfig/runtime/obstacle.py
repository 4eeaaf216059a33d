"""What keeps a provider from loading. The factory and `doctor` report the same ones."""

from typing import NamedTuple

from epconfig.errors import ProviderUnavailableError


class Obstacle(NamedTuple):
    reason: str
    fix: str


class Availability(NamedTuple):
    obstacle: Obstacle | None = None
    devices: int | None = None
    """How many it sees. None if it cannot be asked, and then only creating a session will tell."""


class BrokenInstallationError(ProviderUnavailableError):
    """onnxruntime itself cannot be used. Its arguments are those of an Obstacle."""

    def __str__(self) -> str:
        return ": ".join(self.args)
