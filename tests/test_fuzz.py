"""A short, seeded run of the fuzzer."""

import numpy as np
import pytest

import fuzz
import jitkern as jk
from fuzz import trial
from fuzz_cases import CASES, ONE_OF_EACH_KIND
from jitkern.graph.function import Function


def test_every_public_function_has_a_case():
    assert set(CASES) == {name for name in jk.__all__ if isinstance(getattr(jk, name), Function)}


@pytest.mark.parametrize("name", [*ONE_OF_EACH_KIND, "jit"])
def test_trials_match_the_reference(name):
    for seed in range(3):
        trial(name, seed)


@pytest.mark.parametrize("way", dict.fromkeys(fuzz.WAYS))
def test_each_way_gets_results_and_not_only_errors(way, monkeypatch):
    results, compare = [], fuzz.compare
    monkeypatch.setattr(fuzz, "compare", lambda *args: results.append(compare(*args)) or results[-1])
    monkeypatch.setattr(fuzz, "WAYS", [way])
    for seed in range(6):
        trial("embedding_bag", seed)  # which takes integers beside floats
    assert sum(map(bool, results)) > len(results) / 2


def test_argmax_of_one_element_beside_its_input(native):
    def program(x):
        y = -x
        return np.roll(y, 1, -1).reshape(-1) - y.argmax(-1).astype("float32") - y.reshape(-1)

    assert not jk.jit(program)(np.ones((40, 1))).any()


def test_extreme_of_a_value_that_is_the_same_along_its_row(native):
    x = np.ones((3, 40))
    assert jk.jit(lambda x: np.zeros_like(x).max(-1))(x).tolist() == [0, 0, 0]
    assert jk.jit(lambda x: x[None].argmax(0).max())(x) == 0


def test_a_view_without_axes_is_updated_in_place():
    def program(x):
        y = x + 1
        last = y[..., -1]
        last += 1
        alias = copy = last.copy()
        copy += 1
        return y, np.pad(alias, 1)

    assert [y.tolist() for y in jk.jit(program)(np.zeros(2))] == [[1, 2], 3]
