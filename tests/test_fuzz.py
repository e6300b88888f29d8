"""A short, seeded run of the fuzzer."""

import pytest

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
