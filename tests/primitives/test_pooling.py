"""max_pool, avg_pool, resample and lrn."""

from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jitkern as jk
from jitkern.primitives.shared.windows import is_channels_last
from jitkern.runtime.views import View
from support import assert_gradient, channels_last, guarded, implementations, isa_level, run, threads


def image(shape, dtype="float32", last=False, at_end=True):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return guarded(channels_last(x) if last else x, at_end)


@st.composite
def images(draw):
    axes = draw(st.integers(1, 3))
    spatial = [draw(st.integers(1, 9)) for _ in range(axes - 1)] + [
        draw(st.sampled_from([1, 4, 7, 16, 33, 70]))
    ]
    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 5, 16, 21])), *spatial)
    dtype = draw(st.sampled_from(["float32", "float32", "float64", "float16"]))
    return image(shape, dtype, draw(st.booleans()), draw(st.booleans()))


@st.composite
def pools(draw):
    """An image, a mode and the arguments of a window that fits."""
    x, mode = draw(images()), draw(st.sampled_from(["max", "avg"]))
    sizes = [
        draw(st.sampled_from([size for size in (1, 2, 3, 4, 5, 16) if size <= n + 1])) for n in x.shape[2:]
    ]
    options = {
        "stride": [draw(st.sampled_from([1, 2, 3, size])) for size in sizes],
        "padding": [
            draw(st.integers(size > n, size // 2)) for size, n in zip(sizes, x.shape[2:], strict=True)
        ],
        "ceil_mode": draw(st.booleans()),
    }
    if mode == "avg":
        options["count_include_pad"] = draw(st.booleans())
    else:
        fits = zip(sizes, x.shape[2:], strict=True)
        options["dilation"] = [draw(st.integers(1, 2)) if 2 * size <= n else 1 for size, n in fits]
    return x, mode, sizes, options


def assert_close(y, expected):
    tolerance = {8: 1e-12, 4: 2e-6, 2: 2e-3}[y.itemsize] if y.dtype.kind == "f" else 0
    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, rtol=tolerance, atol=tolerance)


def check(function, x, *args, **options):
    """Compare generated code with the reference in float64."""
    y = run(function, x, *args, **options)
    assert y.dtype == x.dtype
    assert (np.moveaxis(y, 1, -1) if is_channels_last(View.of(x)) else y).flags.c_contiguous
    with isa_level("reference"):
        assert_close(y, function(x.astype(np.float64), *args, **options))


def in_torch(name, x, *args, **options):
    torch = pytest.importorskip("torch")
    return getattr(torch.nn.functional, name)(torch.tensor(x.astype(np.float64)), *args, **options).numpy()


@st.composite
def resamplings(draw):
    x, mode = draw(images()), draw(st.sampled_from(["nearest", "linear"]))
    size = [draw(st.sampled_from([1, 3, n, 2 * n, n // 3 + 1, n + 5])) for n in x.shape[2:]]
    return x, size, mode, mode == "linear" and draw(st.booleans())


@given(pools())
def test_drawn_pools(native, case):
    x, mode, size, options = case
    check(getattr(jk, f"{mode}_pool"), x, size, **options)


@given(resamplings())
def test_drawn_resamplings(native, case):
    check(jk.resample, *case)


@given(images(), st.integers(1, 11), st.sampled_from([0.75, 0.6]), st.booleans())
def test_drawn_lrn(native, x, size, beta, within_channel):
    check(jk.lrn, x, size, 0.3, beta, 2.0, within_channel)


@given(pools())
def test_pools_match_pytorch(case):
    x, mode, size, options = case
    assume(x.ndim < 5 or all(k <= n for k, n in zip(size, x.shape[2:], strict=True)))  # it refuses others
    expected = in_torch(f"{mode}_pool{len(size)}d", x, size, **options)
    assert_close(getattr(jk, f"{mode}_pool")(x, size, **options), expected)


@given(resamplings())
def test_resample_matches_pytorch(case):
    x, size, mode, align_corners = case
    if mode == "nearest":
        # Where a centre lies on a border between pixels, PyTorch's rounding may pick either.
        axes = zip(x.shape[2:], size, strict=True)
        assume(all(((2 * np.arange(m) + 1) * n % (2 * m)).all() or n % m == 0 for n, m in axes))
        expected = in_torch("interpolate", x, size, mode="nearest-exact")
    else:
        name = ("linear", "bilinear", "trilinear")[len(size) - 1]
        expected = in_torch("interpolate", x, size, mode=name, align_corners=align_corners)
    assert_close(jk.resample(*case), expected)


@given(images(), st.integers(1, 8), st.sampled_from([0.75, 0.6]))
def test_lrn_matches_pytorch(x, size, beta):
    assert_close(jk.lrn(x, size, 0.3, beta, 2.0), in_torch("local_response_norm", x, size, 0.3, beta, 2.0))


def check_gradient(function, x):
    """Compare with central differences, and then generated float32 code with that."""
    assert_gradient(function, x.astype(np.float64))
    gradient = jk.grad(lambda x: (function(x) ** 2).sum())
    with isa_level("reference"):
        expected = gradient(x.astype(np.float64))
    tolerance = {8: 1e-12, 4: 1e-5, 2: 1e-2}[x.itemsize] * np.abs(expected).max()
    np.testing.assert_allclose(run(gradient, x), expected, atol=tolerance)


@settings(max_examples=settings().max_examples // 2)
@given(pools())
def test_pooling_gradients(native, case):
    x, mode, size, options = case
    x = x.astype(np.float32) + image(x.shape) * 1e-2 if x.itemsize == 2 else x  # without ties
    check_gradient(partial(getattr(jk, f"{mode}_pool"), size=size, **options), x)


@settings(max_examples=settings().max_examples // 2)
@given(resamplings())
def test_resampling_gradients(native, case):
    x, *arguments = case
    check_gradient(lambda x: jk.resample(x, *arguments), x)


@pytest.mark.parametrize(("size", "last", "within"), [(4, False, False), (5, True, False), (2, True, True)])
def test_lrn_gradients(native, size, last, within):
    check_gradient(lambda x: jk.lrn(x, size, 0.3, within_channel=within), image((2, 6, 3, 5), last=last))


@pytest.mark.parametrize("channels", [9, 32])
def test_a_gradient_with_groups_of_planes_in_the_lanes(native, channels):
    check_gradient(partial(jk.max_pool, size=3, stride=2, padding=1), image((2, channels, 5, 6)))


@pytest.mark.parametrize("last", [False, True])
def test_the_first_largest_tap_gets_the_gradient(level, last):
    x = image((1, 17, 4, 4), last=last)
    x[...], x[..., 0, 0] = 1, 0
    gradient = run(jk.grad(lambda x: jk.max_pool(x, 2).sum()), x)
    assert (gradient == [[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]).all()


@pytest.mark.parametrize("last", [False, True])
def test_threads_change_no_bit(native, last):
    def everything(x):
        parts = jk.max_pool(x, 3, stride=2), jk.avg_pool(x, 2), jk.resample(x, 50, "linear"), jk.lrn(x, 5)
        return sum((part**2).sum() for part in parts)

    x, results = image((3, 13, 45, 37), last=last), []
    for count in (1, 3):
        with threads(count):
            results.append(jk.grad(everything)(x))
    np.testing.assert_array_equal(*results)


def test_known_values(level):
    row = np.arange(1.0, 6.0).reshape(1, 1, 5)
    assert jk.avg_pool(row, 2, ceil_mode=True).ravel().tolist() == [1.5, 3.5, 5]
    assert jk.max_pool(-row, 3, stride=1, padding="same").ravel().tolist() == [-1, -1, -2, -3, -4]
    assert jk.max_pool(row, 2**24 - 1, stride=2, padding=2**23 - 1).ravel().tolist() == [5, 5, 5]
    assert jk.resample(row[..., :2], 4, "linear").ravel().tolist() == [1, 1.25, 1.75, 2]
    assert jk.resample(row, 2).ravel().tolist() == [2, 4]
    assert_close(jk.lrn(row, 2, 2.0, 1.0, 0.0, within_channel=True), row / [1, 5, 13, 25, 41])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_special_values_reach_their_windows_only(native, last, special):
    for channels in (3, 17):
        x = image((1, channels, 6, 19), last=last)
        x[0, 1, ::5, ::6] = special
        check(jk.max_pool, x, 3, stride=2, padding=1)
        check(jk.avg_pool, x, 3, stride=1, padding=1)
        check(jk.resample, x, (9, 38), "linear")
        check(jk.lrn, x, 2)
    assert np.isnan(jk.max_pool(x, (6, 19))[0, 1]).all() == np.isnan(special)


@pytest.mark.parametrize(
    "view",
    [np.s_[:, :, 1:-1, 2:], np.s_[::-1, :, ::-2], np.s_[:, 1:], np.s_[..., ::2], np.s_[:0], np.s_[:, :0]],
)
@pytest.mark.parametrize("last", [False, True])
def test_views_and_empty_batches(native, view, last):
    x = image((2, 4, 8, 12), last=last)[view]
    check(jk.max_pool, x, 2)
    check(jk.avg_pool, x, x.shape[2:])
    check(jk.resample, x, 5, "linear")
    check(jk.lrn, x, 3)


@pytest.mark.parametrize("last", [False, True])
def test_both_orders_take_one_pass(native, last):
    x = image((2, 20, 9, 9), last=last)
    assert len(implementations(jk.max_pool, x, 3)) == len(implementations(jk.resample, x, 4)) == 1
    assert len(implementations(jk.lrn, x, 5)) == 1


@pytest.mark.parametrize(("size", "stride"), [(16, 9), (33, 20), (100, 50)])
def test_long_windows_far_apart(native, size, stride):
    x = image((2, 3, 301))
    check(jk.max_pool, x, size, stride=stride, padding=5, ceil_mode=True)
    check(jk.avg_pool, x, size, stride=stride, padding=5, count_include_pad=False)


def test_wide_pixels_and_long_signals_are_staged_one_by_one(native):
    for x in (image((2, 150, 7, 9), last=True), image((1, 17, 4000), last=True)):
        check(jk.max_pool, x, 2, stride=3, padding=1)
        check(jk.resample, x, 2, "linear")
        check(jk.resample, x, 3)


@pytest.mark.parametrize("last", [False, True])
def test_what_follows_runs_in_registers(native, last):
    x, block = (
        image((2, 19, 5, 21), last=last),
        jk.jit(lambda x: jk.gelu(jk.avg_pool(x, 3, stride=1, padding=1) + x)),
    )
    assert len(implementations(block, x)) == 1
    check(block, x)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_run_as_generated_code(native, rng, dtype):
    x = rng.integers(-(2**63), 2**63, (2, 17, 5, 41))
    x = x > 2**62 if dtype == "bool" else x.astype(dtype)
    for pixels in (guarded(x), guarded(channels_last(x))):
        np.testing.assert_array_equal(run(jk.resample, pixels, (10, 41)), x.repeat(2, 2), strict=True)
        np.testing.assert_array_equal(
            run(jk.resample, pixels, (1, 82)), x[:, :, 2:3].repeat(2, 3), strict=True
        )
        for size in (2, 31) if dtype not in ("uint32", "uint64") else ():
            windows = np.lib.stride_tricks.sliding_window_view(
                np.pad(x, 1, "edge")[1:-1, 1:-1], (2, size), (2, 3)
            )
            expected = windows[:, :, ::2, ::size].max((4, 5))
            np.testing.assert_array_equal(
                run(jk.max_pool, pixels, (2, size), padding=1), expected, strict=True
            )


def test_pixels_far_apart_are_picked_one_by_one(native):
    x = image((2, 3, 5, 81))
    np.testing.assert_array_equal(run(jk.resample, x, (10, 9)), x[..., 4::9].repeat(2, 2))
    assert "MoveIndexed" in str(jk.explain(jk.resample, x, (10, 9)))
    check_gradient(lambda x: jk.resample(x, (10, 9)), x)


def test_integers():
    x = np.array([[[-3, -7, 100, 101]]], np.int8)
    np.testing.assert_array_equal(jk.max_pool(x, 2, padding=1), x[..., [0, 2, 3]], strict=True)
    np.testing.assert_array_equal(jk.resample(x, 2), x[..., 1::2], strict=True)
    np.testing.assert_array_equal(jk.avg_pool(x, 2), np.array([[[-5, 100.5]]]), strict=True)


@pytest.mark.parametrize(
    ("attrs", "function"),
    [
        (jk.Pool("max", (3, 3), stride=2), partial(jk.max_pool, size=3, stride=2)),
        (jk.Pool("avg", 2), partial(jk.avg_pool, size=2)),
        (jk.Resample((5, 20), "linear"), partial(jk.resample, size=(5, 20), mode="linear")),
        (jk.Lrn(3), partial(jk.lrn, size=3)),
    ],
)
def test_every_candidate(attrs, function):
    x = image((2, 3, 8, 9))
    for kernel in jk.candidates(attrs):
        assert_close(kernel(x), function(x.astype(np.float64)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jk.max_pool(x, 5), "does not fit"),
        (lambda x: jk.max_pool(x, 2, padding=2), "padding must be at most half"),
        (lambda x: jk.avg_pool(x, 0), "size must be at least 1, not 0"),
        (lambda x: jk.avg_pool(x[0, 0], 2), "x must have shape"),
        (lambda x: jk.resample(x[..., :0], 2), "at least one pixel"),
        (lambda x: jk.resample(x, 2, "cubic"), "mode must be one of"),
        (lambda x: jk.resample(x, 2, align_corners=True), "needs mode 'linear'"),
        (lambda x: jk.lrn(x, 0), "size must be at least 1"),
        (lambda x: jk.lrn(x, 3, alpha=x), "alpha must have 0 axes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 2, 4, 4)))


@pytest.mark.parametrize("rows", [1, 2])  # a single row is read where it lies
def test_large_images_prefetch_past_their_end(native, monkeypatch, rows):
    for limit in ("CACHED_BYTES", "STREAM_BYTES"):
        monkeypatch.setattr(f"jitkern.generators.taps.separable.{limit}", 0)
    x = image((1, 3, 6, 74))
    expected = x.reshape(1, 3, -1, rows, 37, 2).max((3, 5))
    assert np.array_equal(run(jk.max_pool, x, (rows, 2), out=guarded(np.zeros_like(expected))), expected)
