"""The manual's examples run, and its lists are complete."""

import re
import shutil

import pytest

import epconfig
from epconfig.codes import Code
from tests.support.models import DEMO, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.mark.parametrize(
    ("language", "text"),
    [
        pytest.param(language, text, id=f"{page.name}-{language}")
        for page in PAGES
        for language in ("toml", "yaml")
        for text in blocks(page, language)
        if not text.startswith("# .")  # Another tool's file.
    ],
)
def test_a_config_in_the_docs_has_no_mistake(write, language, text):
    write("", "base.toml")
    findings = epconfig.validate(write(text, f"config.{language}"))
    assert [found for found in findings if found.code != "missing-file"] == []


@pytest.mark.machine("full")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "session" in "".join(blocks(page, "python"))], ids=lambda page: page.name
)
def test_the_python_of_a_page_runs(page, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(DEMO, tmp_path / "model.onnx")
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names["session"].get_providers()[0] != "CPUExecutionProvider"


def test_the_table_of_codes_says_what_explain_says():
    listed = re.findall(r"(?m)^\| `([a-z0-9-]+)` \| (.*) \|$", (ROOT / "docs/findings.md").read_text())
    assert dict(listed) == {code.value: code.meaning for code in Code}


def test_every_public_name_is_in_the_library_page():
    page = (ROOT / "docs/library.md").read_text()
    assert [name for name in epconfig.__all__ if not re.search(rf"\b{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
