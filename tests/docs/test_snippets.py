"""The README, the tutorial and the how-to pages that go on from it run, and print what they say."""

import re
import sys
from pathlib import Path

import pytest

from tests.docs.snippets import blocks_of, run_block

PAGES = [["README.md"], ["docs/tutorial.md", "docs/budget.md", "docs/build.md", "docs/pending.md"]]


def comparable(text: str) -> list[list[str]]:
    """The words of each line, without the times, the figures and the order of files, which depend on the machine."""
    masked = re.sub(r"(?<![\w-])\d[\d,.:T+-]*( [µm]?s\b)?", "0", text)
    return sorted(line.split() for line in masked.splitlines())


@pytest.mark.parametrize("pages", PAGES, ids=lambda pages: pages[0])
def test_every_snippet_runs_and_prints_what_the_page_says(pages, monkeypatch):
    home, printed = str(Path.cwd()), ""
    # A script finds the modules that lie beside it.
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    for page in pages:
        blocks = blocks_of(page)
        assert len(blocks) >= 2, page
        for block in blocks:
            if block.language == "text":
                assert comparable(printed.replace(home, "")) == comparable(block.text), page
            else:
                printed = run_block(block)
