import numpy as np
import pytest
from numpy.testing import assert_array_equal
from vector_harness import DTYPES, build, each_isa, elementwise, page_between_guards, run, samples, widths

from jitkern.runtime import host
from jitkern.vector.dtypes import STORAGE

pytestmark = [each_isa, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def numpy_dtype(storage):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if storage == "bfloat16" else storage)


def converted(x, storage):
    """Round once to nearest even, and saturate."""
    if "int" in storage:
        info, whole = np.iinfo(storage), np.nan_to_num(np.rint(x.astype(np.longdouble)))
        return whole.clip(info.min, info.max).astype(storage)
    if storage == "bfloat16":
        step = np.maximum(np.frexp(x.astype(np.longdouble))[1] - 8, -133)
        x = np.ldexp(np.rint(np.ldexp(x.astype(np.longdouble), -step)), step).astype(np.float32)
    return x.astype(numpy_dtype(storage))


def test_bfloat16_is_rounded_alike_with_the_processors_own_instruction(isa):
    own = next(each for each in host.usable_isas() if each.name == isa.name)
    tails = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = np.add.outer(np.arange(1 << 16, dtype=np.uint32) << 16, tails).ravel().view(np.float32)
    for lanes in widths(isa, "float32"):
        stored = [elementwise(each, lambda x: x, lanes, numpy_dtype("bfloat16"), x) for each in (isa, own)]
        np.testing.assert_array_equal(*(each.view(np.uint16) for each in stored))


@pytest.mark.parametrize("storage", STORAGE)
def test_stores_round_and_saturate_and_loads_widen(isa, storage):
    for dtype in DTYPES:
        x = samples(dtype, count=1024)
        x[:3] = (
            (1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 1e-39)
            if "float" in dtype
            else (2**30 + 2**22 + 1, 257, -3)
        )
        expected = converted(x, storage)
        for lanes in widths(isa, dtype, storage)[-3:]:
            stored = elementwise(isa, lambda x: x, lanes, expected.dtype, x)
            assert_array_equal(stored.astype(np.longdouble), expected.astype(np.longdouble))
            loaded = elementwise(isa, lambda x: x, lanes, STORAGE[storage][1], stored)
            assert_array_equal(loaded, stored.astype(loaded.dtype))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("static", [True, False])
def test_tails_touch_nothing_past_the_end(isa, storage, static):
    dtype, natural = numpy_dtype(storage), STORAGE[storage][1]
    source, target = page_between_guards().view(dtype), page_between_guards().view(dtype)
    source[:] = np.arange(len(source)) % 99

    def body(b, start, copy, wide, n):
        for count in b.switch(n, range(lanes + 1)) if static else [n]:
            x = b.load(start, storage, lanes=lanes, count=count, fill=5)
            b.store(copy, x, storage, count=count)
            b.store(wide, x)

    for lanes in widths(isa, storage):
        kernel = build(isa, body, 4)
        for count in range(lanes + 1):
            target[:], wide, first = 0, np.zeros(lanes, natural), len(source) - count
            kernel(
                source.ctypes.data + first * dtype.itemsize,
                target.ctypes.data + first * dtype.itemsize,
                wide,
                count,
            )
            assert list(wide) == [*source[first:].astype(natural), *[5] * (lanes - count)]
            assert_array_equal(target[first:], source[first:])
            assert not target[:first].any()


@pytest.mark.parametrize("storage", STORAGE)
def test_any_mask_and_broadcast(isa, storage):
    def body(b, source, copy, flags, flags_copy, spread):
        mask = b.load_mask(flags, dtype, lanes=lanes)
        b.store(copy, b.load(source, storage, dtype, lanes=lanes, mask=mask), storage, mask=mask)
        b.store_mask(flags_copy, ~mask)
        b.store(spread, b.broadcast(source, storage, dtype, lanes=lanes) + 1)

    for dtype in DTYPES[:2]:
        for lanes in widths(isa, dtype, storage):
            x, flags = np.arange(3, 3 + lanes).astype(numpy_dtype(storage)), np.arange(lanes) % 3 != 1
            copy, flags_copy, spread = np.ones_like(x), np.zeros_like(flags), np.zeros(lanes, dtype)
            run(isa, body, x, copy, flags, flags_copy, spread)
            assert_array_equal(copy, np.where(flags, x, np.ones_like(x)))
            assert_array_equal(flags_copy, ~flags)
            assert_array_equal(spread, float(x[0]) + 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_dtype", DTYPES[2:])
def test_gather_and_scatter_skip_masked_lanes(isa, dtype, index_dtype):
    def body(b, source, order, gathered, scattered):
        picks = b.load(order, index_dtype, lanes=lanes)
        x = b.gather(source, picks, dtype, mask=picks < 99, fill=-1)
        b.store(gathered, x)
        b.scatter(scattered, picks, x, mask=picks < 99)

    for lanes in widths(isa, dtype, index_dtype):
        table, indices = np.arange(1, 100, dtype=dtype), np.arange(lanes, dtype=index_dtype)[::-1] * 3
        indices[1::3] = 2**30
        gathered, scattered = np.zeros(lanes, dtype), np.zeros_like(table)
        run(isa, body, table, indices, gathered, scattered)
        assert_array_equal(gathered, np.where(indices < 99, indices + 1, -1))
        assert_array_equal(scattered, np.where(np.isin(table - 1, indices), table, 0))


@pytest.mark.parametrize("storage", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_integers_tables_buffers_and_streaming(isa, storage):
    x, copy, wide = np.array([-2]).astype(storage), np.zeros(2, storage), page_between_guards().view(np.int64)

    def body(b, copy, wide):
        staged = b.buffer(20000) + 19968
        b.prefetch(wide + 2**40, 2)
        b.store_int(staged, b.load_int(b.table(x), storage))
        b.store_int(copy, b.load_int(staged), storage)
        b.store(wide, b.broadcast(staged, "int64"), stream=True)
        b.fence()

    run(isa, body, copy, wide)
    assert list(copy) == [x[0], 0]
    assert list(wide[:4]) == [x[0]] * 4
