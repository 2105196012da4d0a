"""The README, the tutorial and the how-to pages that go on from it run, and print what they say."""

import re
import sys
from pathlib import Path

import pytest

from tests import helpers as h
from tests import servers
from tests.docs.snippets import blocks_of, run_block

PAGES = [["README.md"], ["docs/tutorial.md", "docs/budget.md", "docs/build.md", "docs/pending.md"]]
# The pages that print nothing to compare, with what each needs.
HOW_TO = {"keeping-everyone": (), "hydra": ("hydra", "optuna"), "lora": ("peft",), "teams": ()}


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


@pytest.mark.parametrize("page", HOW_TO)
def test_a_how_to_page_runs(page, request, monkeypatch):
    h.needs(*HOW_TO[page])
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    own = {}
    if page == "lora":
        own = {"sentence-transformers/all-MiniLM-L6-v2": request.getfixturevalue("tiny_bert")}
    elif page == "teams":
        url = request.getfixturevalue("postgres").new_database().replace(f":{servers.IN_A_URL}", "")
        own = {
            "postgresql://desk@db.example.com/unlearning": url,
            "s3://models": request.getfixturevalue("new_bucket")(),
        }
        monkeypatch.setenv("PGPASSWORD", servers.PASSWORD)
    for block in blocks_of(f"docs/{page}.md"):
        for example, real in own.items():
            block.text = block.text.replace(example, real)
        printed = run_block(block)
    assert page != "teams" or "Ticket 'TICKET-17': DONE" in printed
    assert page != "hydra" or (not list(Path("sweep").rglob("*.ckpt")) and list(Path("final").rglob("*.ckpt")))
