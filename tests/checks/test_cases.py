"""Configs from public projects and bug reports. Each names its source; the verdicts are model-labelled."""

import json
from pathlib import Path

import pytest
import tomli_w
import yaml
from pydantic import ValidationError

import epconfig
from epconfig import ConfigError, SessionConfig

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("suffix", "dump"), [("toml", tomli_w.dumps), ("yaml", yaml.safe_dump)])
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case["id"], marks=[pytest.mark.network] * ("model" in case)) for case in CASES]
)
def test_a_case_gets_its_verdict(case, suffix, dump, write, download):
    model = download(*case["model"].split(":")) if "model" in case else None
    findings = epconfig.validate(write(dump(case["config"]), f"case.{suffix}"), model=model)
    severities = {found.severity for found in findings if found.key.startswith(case.get("key", ""))}
    if case["expect"] == "accepted":
        assert "error" not in severities
    else:
        assert severities & ({"error"} if case["expect"] == "error" else {"error", "warning"})
    assert all(found.file and found.line and found.hint for found in findings)


def outcome(make, config):
    try:
        return make(config)
    except ConfigError as refused:
        return refused.findings
    except ValidationError as invalid:
        return invalid.errors()[0]["ctx"]["error"].findings


def test_pydantic_reads_a_config_as_epconfig_does():
    """An application's own models go through pydantic's validator, which epconfig's own calls pass by."""
    for config in [*(case["config"] for case in CASES), {}, {"providers": "cpu", "shapes": {"x": {"min": 1}}}]:
        assert outcome(SessionConfig.model_validate, config) == outcome(lambda each: SessionConfig(**each), config)
