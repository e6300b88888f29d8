"""The benchmark's own guards: it must not time, or report, a wrong result."""

from argparse import Namespace

import numpy as np
import pytest

import jitkern as jk
from benchmarks import peers, runner
from benchmarks.case import Call, Data, Work
from benchmarks.contest import contest
from benchmarks.interfaces import through
from benchmarks.results import Result, Run

OPTIONS = Namespace(
    peers=["numpy"], interface="function", budget=0.1, threads=1, dtype=None, seed=1, draws=20
)
X = np.linspace(1, 2, 1000, dtype=np.float32)


def run_case(ours, digest=()):
    result = Result("family", "case", "float32", digest=list(digest))
    contest(Work(lambda: Call(ours, X), [peers.numpy(np.sqrt, X)]), result, OPTIONS)
    return result


def test_a_right_result_is_timed_and_survives_saving(tmp_path):
    result = run_case(np.sqrt)
    assert result.ratio > 0 and not result.problems
    Run({}, {}, [result]).save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json").results == [result]


@pytest.mark.parametrize("wrong", [np.exp, lambda x: np.where(x == x[1], np.nan, np.sqrt(x))])
@pytest.mark.parametrize("from_baseline", [False, True])
def test_a_wrong_result_is_not_timed(wrong, from_baseline):
    result = run_case(wrong, run_case(np.sqrt).digest if from_baseline else ())
    assert result.ours is None
    assert "WRONG" in result.problems["jitkern"]


def test_a_baseline_spares_the_peers():
    result = run_case(np.sqrt, run_case(np.sqrt).digest)
    assert result.ours and not result.peers


@pytest.mark.parametrize("interface", ["kernel", "jit"])
def test_a_call_is_restated_for_another_interface(interface):
    image = X.reshape(1, 10, 10, 10)
    for call in (
        Call(jk.max_pool, image, 2),
        Call(jk.add, X, 1.0, out=X.copy()),
        Call(jk.softmax, X, axis=0),
    ):
        restated = through(interface, call)
        assert restated.function is not call.function
        np.testing.assert_array_equal(restated.result(), call.result())
    assert through(interface, Call(np.sqrt, X)) is None


def test_data_repeats_and_is_off_the_cache_line():
    first, second = (Data("name", "float32").normal(3, 100_000) for _ in range(2))
    assert first.ctypes.data % 64 == 16
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("family", runner.FAMILIES)
def test_names_identify_cases(family):
    first, second = ([result.title for _, result in runner.family_cases(family, OPTIONS)] for _ in range(2))
    named = [title for title in first if "/drawn " not in title]
    assert first == second
    assert len(set(named)) == len(named)
