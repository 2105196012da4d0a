"""What the pages refer to exists, and the API reference is current."""

import re
from pathlib import Path

import pytest

from scripts import api_reference
from tests import helpers as h
from tests.docs.snippets import FENCE, ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_the_files_and_tests_that_a_page_names_exist(page):
    text = prose(page)
    paths = re.findall(r"`(\w+/[\w/]+\.py|configs/\w+\.yaml)`", text)
    assert not [path for path in paths if not (ROOT / path).exists() and not (ROOT / "torch_unlearn" / path).exists()]
    tests = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "tests").rglob("test_*.py"))
    assert not [name for name in re.findall(r"`(test_(?:\w+?_){3}\w+)`", text) if f"def {name}(" not in tests]


def test_the_readme_lists_every_page():
    assert not [page.name for page in DOCS if f"](docs/{page.name})" not in prose(ROOT / "README.md")]


def test_the_api_reference_is_current():
    is_current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render()
    assert is_current, "Run: python -m scripts.api_reference"


def test_no_two_files_of_the_package_have_one_name():
    names = [path.name for path in (h.REPO / "torch_unlearn").rglob("*.py") if path.name != "__init__.py"]
    assert len(names) > 100 and len(set(names)) == len(names)
