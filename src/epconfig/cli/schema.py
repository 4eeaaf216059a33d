import click

from epconfig.cli.arguments import format_option
from epconfig.cli.output import print_json
from epconfig.config.json_schema import json_schema


@click.command()
@format_option("json")
def schema(output_format: str) -> None:
    """Print the JSON Schema of a config file, for editors."""
    print_json(json_schema())
