"""The `epconfig` command."""

import click

from epconfig.cli.output import log_to_stderr
from epconfig.cli.run import run
from epconfig.cli.show import show
from epconfig.cli.validate import validate


@click.group(commands=[validate, run, show], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="epconfig")
@click.pass_context
def main(context: click.Context) -> None:
    """Check and run ONNX Runtime session configs.

    Exit status: 0 fine, 1 errors found or the job failed, 2 wrong usage.
    """
    context.with_resource(log_to_stderr())
