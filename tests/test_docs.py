"""The manual's examples run, and its lists are complete."""

import re
import shutil
import sys

import pytest

import epconfig
from epconfig.codes import Code
from tests.support.commands import output_of
from tests.support.models import CPU, DEMO, ROOT, WEBGPU

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNING = ROOT / "docs/running.md"
RECIPES = [ROOT / "docs/recipes.md", ROOT / "docs/ray.md"]  # tests/recipes runs these.
LAST_PROVIDER = "print(session.get_providers()[0])"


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


def run_the_python_of(page, folder):
    shutil.copytree(ROOT / "configs", folder / "configs")
    shutil.copy(DEMO, folder / "model.onnx")
    return output_of(sys.executable, "-c", "\n".join([*blocks(page, "python"), LAST_PROVIDER]), cwd=folder).split()[-1]


@pytest.mark.machine("full")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "session" in "".join(blocks(page, "python")) and page not in (RUNNING, *RECIPES)],
    ids=lambda page: page.name,
)
def test_the_python_of_a_page_runs(page, tmp_path):
    assert run_the_python_of(page, tmp_path) != CPU


@pytest.mark.machine("no_cuda", "webgpu")
def test_the_examples_of_running_compute_what_they_say(machine, tmp_path):
    assert run_the_python_of(RUNNING, tmp_path) == (WEBGPU if machine == "webgpu" else CPU)


def test_the_table_of_codes_says_what_explain_says():
    listed = re.findall(r"(?m)^\| `([a-z0-9-]+)` \| (.*) \|$", (ROOT / "docs/findings.md").read_text())
    assert dict(listed) == {code.value: code.meaning for code in Code}


def test_every_public_name_is_in_the_pages_on_the_library():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("library.md", "memory.md", "running.md"))
    assert [name for name in epconfig.__all__ if not re.search(rf"\b{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
