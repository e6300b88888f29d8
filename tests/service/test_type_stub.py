"""Editors, type checkers and `help` see real signatures."""

import os
import pydoc
import runpy
from pathlib import Path

import pytest

import jitkern as jk

ROOT = Path(__file__).parents[2]

PROGRAM = """
import numpy as np
import jitkern as jk

x = np.ones((1, 3, 8, 8), np.float32)
y = jk.conv(x, jk.constant(x), [0.5], padding=1, post=jk.relu)
total: float = jk.sum(jk.add(y, 1, out=y), axis=(0, 1)).item()
normalized, mean, variance = jk.layer_norm(y, return_stats=True)
name: str = jk.kernel(jk.SeqPool(width=64, mode="mean")).name
hits: int = jk.cache_info().hits
jk.softmax(x, axis="last")  # type: ignore[arg-type]
jk.sgd(x, x, 0.1, out=x)  # type: ignore[call-arg]
"""


def test_the_stub_is_current():
    tool = runpy.run_path(os.fspath(ROOT / "tools/write_type_stub.py"))
    assert tool["PATH"].read_text() == tool["stub"](), "run: python tools/write_type_stub.py"


def test_mypy_accepts_a_program_and_finds_its_two_mistakes(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    report, _, status = api.run(["--strict", "--config-file=", "--follow-imports=silent", "-c", PROGRAM])
    assert status == 0, report


def test_help_shows_the_signature_and_the_docstring():
    text = pydoc.render_doc(jk.softmax, renderer=pydoc.plaintext)
    assert "softmax(x, axis=-1, *, out=None)" in text and jk.softmax.__doc__.splitlines()[0] in text
    assert all(getattr(jk, name).__doc__ for name in jk.__all__)
