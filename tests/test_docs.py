"""The manual's snippets run as written, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from tests.programs import cli, steps

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])


def snippets(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return found


def run_python(*pages):
    names = {}
    for page in pages:
        for snippet in snippets(page, "python"):
            exec(compile(snippet, page, "exec"), names)


def test_the_readmes_loop_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_python("README.md")
        assert steps("run") == [100]


def test_the_training_and_merging_pages_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python("docs/training.md", "docs/merging.md")
    assert steps("run") == [20, 40, 60, 61]
    for line in "".join(snippets("docs/merging.md", "sh")).splitlines():
        assert "61" in cli(*shlex.split(line)[1:]).stdout


@pytest.mark.parametrize(
    ("page", "uri", "step"), [("restoring", "tuesday", 10), ("restarting", "run", 4)]
)
def test_a_page_runs_twice(tmp_path, monkeypatch, page, uri, step):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_python(f"docs/{page}.md")
    assert steps(uri)[-1] == step


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
