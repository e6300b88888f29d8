import itertools

import numpy as np
import pytest

from jitkern.generators.transpose_plan import transposing_copy
from jitkern.runtime import host
from jitkern.runtime.execute import Execution
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Sizes
from jitkern.runtime.views import Buffer, View
from support import guarded


def copy_into(target, source):
    views = View.of(source, Buffer()), View.of(target, Buffer())
    plan = Plan(host.isa(), 1, Sizes())
    found = transposing_copy(*views, host.isa())
    found.lower(plan)
    Execution(plan, {views[0].buffer: source, views[1].buffer: target}).run()
    return found


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "float16"])
def test_every_kind_of_tile_keeps_the_bits_and_stays_in_bounds(native, rng, dtype):
    packings = set()
    for rows, columns in itertools.product([2, 3, 6, 11, 16, 37], repeat=2):
        noise = rng.integers(0, 256, (2, rows, columns * np.dtype(dtype).itemsize), np.uint8)
        source = guarded(noise.view(dtype), at_end=rows % 2 == 1).swapaxes(1, 2)
        target = guarded(np.zeros(source.shape, dtype))
        packings.add(copy_into(target, source).tile.packed)
        assert target.tobytes() == source.tobytes()
    assert packings == {"", "source", "target"}


@pytest.mark.parametrize(
    "shape", [(3, 2, 5, 40), (2, 3, 40, 3), (1, 2, 1100, 70), (900, 3, 9, 10), (1, 1, 3, 40000)]
)
def test_gaps_reversed_axes_conversion_and_many_work_items(native, rng, shape):
    source = rng.standard_normal((*shape[:-1], shape[-1] + 2))[::-1, :, ::-1, 1:-1].transpose(1, 0, 3, 2)
    frame = np.zeros((*source.shape[:-1], source.shape[-1] + 2), np.float32)
    copy_into(frame[..., 1:-1], source)
    np.testing.assert_array_equal(frame, np.pad(source.astype(np.float32), [(0, 0)] * 3 + [(1, 1)]))


@pytest.mark.parametrize("offset", [0, 1, 13])
def test_tiles_shifted_for_alignment_cover_everything(native, rng, offset):
    source = guarded(rng.standard_normal((1056, 272), "float32"), at_end=False)[5:, offset:].T
    frame = guarded(np.zeros((272 - offset, 1056), np.float32))
    assert copy_into(frame[:, 5:], source).aligns == (True, True)
    np.testing.assert_array_equal(frame, np.pad(source, [(0, 0), (5, 0)]))


@pytest.mark.parametrize(("rows", "dtype"), [(2000, "int32"), (1999, "int32"), (1001, "float64")])
def test_a_large_transpose_streams_only_whole_lines(native, rows, dtype):
    source = np.arange(rows * 1600, dtype=np.int32).reshape(rows, 1600)[3:].T
    frame = guarded(np.zeros((1600, rows), dtype))
    assert copy_into(frame[:, 3:], source).stream
    assert (frame[:, 3:] == source).all()
    assert not frame[:, :3].any()


@pytest.mark.parametrize("channels", [3, 4, 37])
def test_short_runs_are_moved_whole(native, rng, channels):
    source = guarded(rng.integers(256, size=(2, 35, 50, channels), dtype=np.uint8)).swapaxes(1, 2)
    target = guarded(np.zeros(source.shape, np.uint8))
    copy_into(target, source)
    assert (target == source).all()


def test_other_copies_are_declined(native):
    x = np.zeros((8, 8), np.float32)
    for source in (x, x[::-1], np.broadcast_to(x[:, :1], x.shape), np.zeros((8, 16), np.float32)[:, ::2].T):
        assert transposing_copy(View.of(source), View.of(x), host.isa()) is None


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_long_rows_of_narrow_elements_move_as_bytes(native, rng, dtype):
    source = guarded(rng.integers(0, 256, (3, 310)).astype(dtype))[:, 9:]
    memory = guarded(np.zeros((3, 303), dtype))
    copy_into(memory[:, 2:], source)
    assert np.array_equal(memory, np.pad(source, ((0, 0), (2, 0))))
