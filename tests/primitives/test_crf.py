import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from jitkern.reference import crf
from support import guarded, run


def expected(emissions, transitions, start=None, end=None, offsets=None):
    zeros = np.zeros(len(transitions), transitions.dtype)
    start, end = (zeros if x is None else x for x in (start, end))
    with np.errstate(all="ignore"):
        return crf.crf_decode(
            emissions, transitions, start, end, [0, len(emissions)] if offsets is None else offsets
        )


def scores(rng, rows, tags, dtype="float32", draw=None):
    draw = draw or rng.standard_normal
    return [draw(shape).astype(dtype) for shape in ((rows, tags), (tags, tags), tags, tags)]


def test_the_path_beats_every_other(level, rng):
    emissions, transitions, start, end = scores(rng, 6, 3, "float64")

    def score(path):
        path = np.array(path)
        moves = transitions[path[:-1], path[1:]].sum()
        return start[path[0]] + emissions[range(6), path].sum() + moves + end[path[-1]]

    best = max(itertools.product(range(3), repeat=6), key=score)
    assert tuple(run(jk.crf_decode, emissions, transitions, start, end)) == best


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("tags", [1, 2, 5, 8, 16, 17, 33, 128, 300])
def test_ragged_batches_with_ties_and_special_values(native, rng, dtype, tags):
    offsets = np.array([0, 0, 1, 9, 9, 11, 30])
    for specials, at_end in itertools.product(
        ([], [-np.inf] * 9, [np.inf, -np.inf], [np.nan]), (True, False)
    ):
        arrays = scores(rng, 30, tags, dtype, lambda shape: rng.integers(-3, 4, shape))
        for array in arrays[: 1 if at_end else 4]:
            array.flat[rng.integers(0, array.size, len(specials))] = specials
        arrays = [guarded(x, at_end) for x in (*arrays, offsets)]
        np.testing.assert_array_equal(run(jk.crf_decode, *arrays), expected(*arrays))


@given(st.integers(0, 40), st.sampled_from([3, 9, 20]), st.integers(0, 99))
def test_one_sequence(rows, tags, seed):
    emissions, transitions, _, _ = scores(np.random.default_rng(seed), rows, tags)
    path = run(jk.crf_decode, emissions, transitions)
    assert path.dtype == np.int64
    np.testing.assert_array_equal(path, expected(emissions, transitions))


@pytest.mark.parametrize("shape", [(3, 7), (5, 1), (1, 4), (0, 3), (2, 0), (600, 20)])
def test_equal_lengths(level, rng, shape):
    emissions = rng.standard_normal((*shape, 8), np.float32)[..., :5]
    transitions = rng.standard_normal((5, 5), np.float32)
    wanted = np.reshape([expected(each, transitions) for each in emissions], shape)
    np.testing.assert_array_equal(jk.crf_decode(emissions, transitions), wanted)


def test_other_layouts_and_dtypes(native, rng):
    emissions, transitions, _, _ = scores(rng, 12, 6, draw=lambda shape: rng.integers(-9, 9, shape))
    for given_emissions in (
        emissions[::-1],
        np.asfortranarray(emissions),
        emissions.astype("float16"),
        emissions.astype(int),
    ):
        path = jk.crf_decode(given_emissions, transitions.T)
        np.testing.assert_array_equal(path, expected(given_emissions, transitions.T))


def test_bad_arguments(level, rng):
    emissions, transitions, start, _ = scores(rng, 4, 3)
    with pytest.raises(ValueError, match=r"transitions must have shape \(3, 3\)"):
        jk.crf_decode(emissions, transitions[:2])
    with pytest.raises(ValueError, match="end must have shape"):
        jk.crf_decode(emissions, transitions, start, start[:2])
    with pytest.raises(ValueError, match="at least one tag"):
        jk.crf_decode(np.zeros((4, 0)), np.zeros((0, 0)))
    for offsets in ([0, 3, 2, 4], [0, 5], [1, 4]):
        with pytest.raises(ValueError, match="offsets"):
            jk.crf_decode(emissions, transitions, offsets=np.array(offsets))


def test_kernel(rng):
    emissions, transitions, _, _ = scores(rng, 9, 4)
    for kernel in jk.candidates(jk.CrfDecode(tags=4)):
        np.testing.assert_array_equal(kernel(emissions, transitions), expected(emissions, transitions))
