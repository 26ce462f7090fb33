"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from manual import OF_OTHER_FRAMEWORKS, ROOT, examples, run_examples

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = [page for page in PAGES if examples(page) and page not in OF_OTHER_FRAMEWORKS]
RELEASED = sorted((ROOT / "tests" / "formats").glob("manual-*/*.md"))

MARKS_BY_PAGE = {"evaluating.md": [pytest.mark.download, pytest.mark.costly]}


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def current_case(page):
    return pytest.param(page, id=page.name, marks=MARKS_BY_PAGE.get(page.name, []))


@pytest.mark.slow
@pytest.mark.parametrize("page", [current_case(page) for page in RUNNABLE])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.slow
@pytest.mark.costly
@pytest.mark.parametrize("page", RELEASED, ids=lambda page: f"{page.parent.name}-{page.name}")
def test_the_examples_of_earlier_releases_run_unchanged(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"
