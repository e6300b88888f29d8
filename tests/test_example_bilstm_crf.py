"""The tagger example, run as a user runs it."""

import runpy
import sys
from pathlib import Path


def test_it_learns_to_tag_unseen_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bilstm_crf.py", "They want to book a room. She reads the book."])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/bilstm_crf.py"), run_name="__main__")
    accuracy, first, second = capsys.readouterr().out.splitlines()
    assert int(accuracy.split("%")[0]) >= 70
    assert "book/VERB" in first and "book/NOUN" in second
