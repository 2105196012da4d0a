"""`status --reference` and `report`."""

import json
import shutil
from datetime import date
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import record_request
from torch_unlearn.checkpoint import tickets
from torch_unlearn.cli.main import main

pytestmark = pytest.mark.usefixtures("any_database")
MARKUP = '<img src=x onerror="alert(1)">&'


class Page(HTMLParser):
    def __init__(self, path="requests.html"):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture
def data(any_database):
    return h.saved(h.Net(), subjects=kit.OWNERS, budget=120, options={"enable_checkpointing": False})[2]


def ask(capsys, *references):
    capsys.readouterr()
    code = main(["status", "run", "--json", "--reference", *references])
    return code, json.loads(capsys.readouterr().out)


def test_each_ticket_of_one_batch_has_its_own_state(data, capsys):
    record_request("run", subjects=["person00", "nobody"], reference={"person00": "T-1", "nobody": "T-2"})
    code, (first, second) = ask(capsys, "t-1 ", "T-2")
    assert (code, first["state"], first["models"], first["finished"]) == (
        3,
        "pending",
        [str(Path("run").resolve())],
        None,
    )
    assert (second["state"], second["unverified"], second["files"], ask(capsys, "T-2")[0]) == ("done", 1, [], 0)
    data.unlearn([])
    code, (first,) = ask(capsys, "T-1")
    assert (code, first["state"], first["files"][0]["became"], first["unverified"]) == (0, "done", "replaced", 0)
    data.readmit(subjects="person00")
    assert ask(capsys, "T-1")[1][0]["state"] == "readmitted"
    code, refusal = ask(capsys, "T-3")
    assert code == 2 and "has the reference 'T-3'" in refusal["error"]


def test_a_stale_file_that_comes_back_opens_its_ticket_again(data, capsys):
    backup = Path(kit.PATH).read_bytes()
    assert data.unlearn(subjects="person00", reference="T-1").done
    Path("run/backup.ckpt").write_bytes(backup)
    assert ask(capsys, "T-1")[1][0]["state"] == "pending"


def test_the_page_puts_overdue_tickets_first_and_keeps_text_as_text(data, monkeypatch):
    record_request("run", subjects="stranger", reference=MARKUP)
    record_request("run", subjects="person01", reference="asked with Person02")
    with monkeypatch.context() as patch:
        patch.setattr("torch_unlearn.ledger.ledger.clock", lambda: "2020-01-31T10:00:00+00:00")
        record_request("run", subjects="person02", reference="LATE")
    record_request("run", ids=[119])
    shutil.copy(kit.PATH, "run/person01.ckpt")
    assert main(["report", "run"]) == main(["report", "run", "requests.html"]) == 0
    page = Page()
    shown = [text for text in page.texts if text in ("LATE", "asked with (erased)", "#4", MARKUP)]
    assert shown[:4] == ["LATE", "asked with (erased)", "#4", MARKUP] and {"Overdue", "2020-02-29"} <= set(page.texts)
    assert not {"img", "script", "link"} & page.tags and "person0" not in " ".join(page.texts).lower()


def test_the_page_has_every_open_ticket_and_the_latest_others(data, monkeypatch):
    monkeypatch.setattr(tickets, "MOST_CLOSED", 1)
    for name in ("person00", "ann", "bob"):
        record_request("run", subjects=name, reference=f"T-{len(name)}{name[0]}")
    assert main(["report", "run"]) == main(["report", "run", "one.html", "--reference", "T-3a"]) == 0
    assert [{text for text in Page(path).texts if text.startswith("T-")} for path in ("requests.html", "one.html")] == [
        {"T-8p", "T-3b"},
        {"T-3a"},
    ]
    Path("mine.html").write_text("mine")
    assert main(["report", "run", "mine.html"]) == 2 and Path("mine.html").read_text() == "mine"


def test_a_ticket_is_due_in_a_month_or_as_the_settings_say(data, capsys):
    assert tickets.due_date(date(2026, 12, 15), None) == date(2027, 1, 15)
    h.write_settings("due_days = 45")
    record_request("run", subjects="ann", reference="T-1")
    (ticket,) = ask(capsys, "T-1")[1]
    assert (date.fromisoformat(ticket["due"]) - date.fromisoformat(ticket["recorded"][:10])).days == 45
