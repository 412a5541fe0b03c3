"""The docs' Python examples run, and their links lead somewhere."""

import re

import pytest
from verdicts import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDER_PAGES = sorted(
    page for name in ("matrix", "properties", "reference") for page in ROOT.glob(f"{name}/*.md")
)


def test_the_examples_run(pytester):
    blocks = [
        block
        for page in PAGES
        for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text())
        if "import" in block
    ]
    pytester.makepyfile(**{f"test_block_{index}": block for index, block in enumerate(blocks)})
    counts = pytester.runpytest_inprocess("-p", "no:benchmark").parseoutcomes()
    assert counts["passed"] > len(blocks) and not counts.keys() & {"failed", "errors"}


@pytest.mark.parametrize("page", PAGES + FOLDER_PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
