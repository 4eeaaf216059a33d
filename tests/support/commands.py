import json
import subprocess

from click.testing import CliRunner

from epconfig.cli import main


def epconfig(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments, status=0):
    result = epconfig(*arguments, "--format", "json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def output_of(*command, cwd=None, status=0):
    result = subprocess.run(list(map(str, command)), cwd=cwd, text=True, capture_output=True)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr * bool(status)
