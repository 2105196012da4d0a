import runpy
import sys

import pytest

from tests import helpers as h


def test_the_face_recipe_erases_a_person_and_their_name(monkeypatch, capsys):
    h.photos("faces", [f"person_{letter}" for letter in "abcdefgh"], each=5)
    monkeypatch.setattr(sys, "argv", ["faces.py", "faces", "--epochs", "2"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(h.REPO / "recipes/faces.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert not stop.value.code and "Done: 5 removed from a model" in printed and "15 of 20 examples" in printed
    assert not h.holders(printed.partition("(1): '")[2][:8].encode(), "runs")
