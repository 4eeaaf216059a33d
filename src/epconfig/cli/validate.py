import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import click

from epconfig.api import check_paths
from epconfig.cli.arguments import format_option, timeout_option
from epconfig.cli.output import print_findings, print_json, say
from epconfig.codes import Code
from epconfig.errors import ConfigError
from epconfig.options.names import counted, suggest


def _known_codes(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> set[str]:
    known = [code.value for code in Code]
    codes = {code.strip().lower() for value in values for code in value.split(",")}
    for unknown in sorted(codes.difference(known)):
        raise click.BadParameter(f"{unknown!r} is not a finding code. {suggest(unknown, known) or ''}".strip())
    return codes


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--model", metavar="FILE", help="Check against this model, not the config's own.")
@click.option("--onnxruntime", metavar="RELEASES", help="Check for these releases: 1.22, or '>=1.22'.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ignore", metavar="CODE", multiple=True, callback=_known_codes, help="Leave out this code. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Also create each session, on stand-in libraries if there is no card.")
@timeout_option("each dry run")
@format_option("text", "json", "github", "sarif")
def validate(
    paths: Sequence[str],
    model: str | None,
    onnxruntime: str | None,
    strict: bool,
    ignore: set[str],
    dry_run: bool,
    timeout: float,
    output_format: str,
) -> None:
    """Check config files or folders, with no GPU and no onnxruntime."""
    try:
        result = check_paths(paths, model, onnxruntime, timeout if dry_run else None, ignore)
    except ConfigError as refused:
        raise click.BadParameter(refused.findings[0].message, param_hint="--onnxruntime") from None
    findings = result.findings
    counts = Counter(found.severity for found in findings)
    if output_format == "json":
        print_json({"findings": list(map(asdict, findings))})
    elif output_format == "sarif":
        from epconfig.cli.pipelines import sarif

        print_json(sarif(findings))
    else:
        if output_format == "github":
            from epconfig.cli.pipelines import github_annotation

            for found in findings:
                say(github_annotation(found))
        else:
            print_findings(findings)
        others = f"; passed over {counted(result.passed_over, 'other file')}" if result.passed_over else ""
        totals = f"{counted(counts['error'], 'error')}, {counted(counts['warning'], 'warning')}"
        say(f"Checked {counted(result.checked, 'file')}: {totals}{others}")
    sys.exit(1 if counts["error"] or (strict and counts["warning"]) else 0)
