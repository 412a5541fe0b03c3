"""The pages' Python examples run, and their links and anchors lead somewhere."""

import json
import os
import re

import pytest
from verdicts import ROOT

from seqcheck.processes.lifetime import fork

FOLDERS = (".", "docs", "matrix", "properties", "reference", "results")
PAGES = sorted(page for folder in FOLDERS for page in (ROOT / folder).glob("*.md"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    linked = page.parent / path if path else page
    return linked.exists() and (not anchor or anchor in anchors(linked))


def test_the_examples_run(pytester):
    blocks = [
        block
        for page in PAGES
        for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text())
        if "import" in block
    ]
    pytester.makepyfile(**{f"test_block_{index}": block for index, block in enumerate(blocks)})
    outcomes = pytester.path / "outcomes.json"

    def run():
        done = pytester.runpytest_inprocess("-p", "no:benchmark")
        outcomes.write_text(json.dumps(done.parseoutcomes()))

    # A run in this very process would unload the modules that it imported, and break later tests.
    os.waitpid(fork(run), 0)
    counts = json.loads(outcomes.read_text())
    assert counts["passed"] > len(blocks) and not counts.keys() & {"failed", "errors"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
