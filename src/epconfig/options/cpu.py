from typing import ClassVar

from epconfig.options.provider import StringConfigProviderOptions


class CPUProviderOptions(StringConfigProviderOptions):
    """The CPU provider. It takes no options of its own: its threads and its arena are session settings."""

    provider: ClassVar[str] = "CPUExecutionProvider"
    _noun: ClassVar[str] = "a CPU option; that provider takes none"
