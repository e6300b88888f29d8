"""conv and conv_transpose: every kernel against the float64 reference, and that against PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkern as jk
from support import assert_gradient, channels_last, guarded, isa_level, run, steps

TOLERANCES = {"float16": 1e-3, "float32": 2e-6, "float64": 1e-14}


ORDERS = [np.ascontiguousarray, channels_last]


def oracle(function, *arrays, **options):
    with isa_level("reference"), np.errstate(invalid="ignore"):
        return function(*(np.asarray(x).astype(np.float64) for x in arrays), **options)


def assert_close(result, expected, tolerance=None):
    """Compare within a share of the largest output; values that are not finite must be the same."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(
        result, expected, rtol=0, atol=(tolerance or TOLERANCES[result.dtype.name]) * scale
    )


def operands(rng, function, shape, outputs, size, groups=1, dtype="float32"):
    channels = (outputs, shape[1] // groups) if function is jk.conv else (shape[1], outputs // groups)
    shapes = shape, (*channels, *[size] * (len(shape) - 2)), (outputs,)
    return [rng.standard_normal(each).astype(dtype) for each in shapes]


LAYERS = {
    "3x3": (jk.conv, (2, 19, 9, 11), 35, 3, {"padding": 1}),
    "first layer": (jk.conv, (1, 3, 30, 37), 32, 7, {"stride": 2, "padding": 3}),
    "1x1": (jk.conv, (3, 20, 5, 7), 70, 1, {}),
    "strided 1x1": (jk.conv, (2, 7, 15, 16), 9, 1, {"stride": 2}),
    "thin 1x1": (jk.conv, (2, 7, 11, 13), 5, 1, {}),
    "long sums": (jk.conv, (1, 170, 5, 6), 24, 3, {"padding": "same", "dilation": 2}),
    "groups": (jk.conv, (1, 24, 10, 10), 18, 3, {"groups": 6, "padding": ((0, 2), (3, 1))}),
    "groups of 8": (jk.conv, (2, 24, 13, 14), 21, 3, {"groups": 3, "padding": 1}),
    "depthwise": (jk.conv, (2, 21, 19, 37), 21, 3, {"groups": 21, "padding": 1}),
    "depthwise, strided": (jk.conv, (1, 16, 12, 40), 16, 5, {"groups": 16, "stride": 2, "padding": "same"}),
    "depthwise, strided and dilated": (
        jk.conv,
        (2, 19, 41),
        19,
        5,
        {"groups": 19, "stride": 2, "dilation": 2},
    ),
    "depthwise, 3d": (jk.conv, (1, 30, 4, 5, 6), 30, 3, {"groups": 30, "padding": 1}),
    "depthwise, wide 3d": (jk.conv, (2, 7, 5, 4, 25), 7, 3, {"groups": 7, "stride": (2, 1, 2), "padding": 1}),
    "depthwise, 15x15": (jk.conv, (1, 21, 6, 7), 21, 15, {"groups": 21, "padding": 7}),
    "depthwise, dilated": (jk.conv, (1, 18, 31, 14), 18, 3, {"groups": 18, "dilation": 6, "padding": (6, 7)}),
    "depthwise, few channels": (jk.conv, (1, 3, 9, 35), 3, 5, {"groups": 3, "padding": 2}),
    "filter": (jk.conv, (2, 2, 300), 2, 83, {"groups": 2, "padding": 41}),
    "filter, transposed": (jk.conv_transpose, (2, 3, 170), 3, 33, {"groups": 3, "stride": 2, "padding": 15}),
    "few outputs": (jk.conv, (2, 9, 5, 20), 1, 3, {"padding": 1}),
    "one pixel": (jk.conv, (3, 40, 1, 1), 9, 1, {}),
    "1d": (jk.conv, (2, 5, 300), 9, 3, {"dilation": 64, "stride": 9, "padding": 20}),
    "3d": (jk.conv, (1, 4, 5, 6, 7), 17, 2, {"stride": (1, 2, 1), "padding": 1}),
    "up": (jk.conv_transpose, (1, 18, 6, 7), 3, 3, {"stride": 2, "padding": 1, "output_padding": 1}),
    "up, far": (jk.conv_transpose, (2, 5, 4, 3), 6, 9, {"stride": (4, 11), "padding": 3}),
    "up, with holes": (jk.conv_transpose, (2, 6, 19), 20, 2, {"stride": 3, "groups": 2}),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(native, rng, name, order):
    function, shape, outputs, size, options = LAYERS[name]
    x, w, b = operands(rng, function, shape, outputs, size, options.get("groups", 1))
    x.flat[100], x.flat[-1] = np.nan, np.inf
    expected = oracle(function, x, w, b, **options)
    for at_end in (True, False):
        out = guarded(order(np.zeros(expected.shape, np.float32)), at_end)
        run(function, guarded(order(x), at_end), guarded(w, at_end), guarded(b, at_end), **options, out=out)
        assert_close(out, expected)
    result = function(order(x), w, b, **options)
    assert (result.flags.c_contiguous, result.strides[1] == 4) == (
        out.flags.c_contiguous,
        out.strides[1] == 4,
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("function", "sides", "size"),
    [(jk.conv, (11, 13), 1), (jk.conv_transpose, (11, 13), 1), (jk.conv_transpose, (1, 1), 4)],
)
def test_pointwise_layers_are_products(native, rng, function, sides, size, order):
    x, w, b = operands(rng, function, (2, 7, *sides), 40, size)
    assert "pointwise:avx" in str(jk.explain(function, order(x), w, b)).splitlines()[0]
    assert_close(function(order(x), w, b), oracle(function, x, w, b))


@pytest.mark.parametrize(("shape", "outputs"), [((2, 37, 9, 11), 1), ((2, 35, 5, 6, 4), 3)])
def test_few_strided_outputs_sum_along_the_channels(native, rng, shape, outputs):
    x, w, b = operands(rng, jk.conv, shape, outputs, 3)
    x, options = guarded(channels_last(x)), {"stride": 2, "padding": 1}
    assert "by_output:avx" in str(jk.explain(jk.conv, x, w, b, **options)).splitlines()[0]
    for first in (1, np.inf):  # which meets the padding
        w.flat[0] = first
        assert_close(run(jk.conv, x, guarded(w), b, **options), oracle(jk.conv, x, w, b, **options))


@st.composite
def layers(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 9]))
    each_axis = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * axes))  # noqa: E731
    inputs, outputs = (draw(st.sampled_from([1, 3, 17])) for _ in range(2))
    options = {
        "stride": each_axis(1, 2),
        "dilation": each_axis(1, 2),
        "padding": each_axis(0, 2),
        "groups": groups,
    }
    function, size = draw(st.sampled_from([jk.conv, jk.conv, jk.conv_transpose])), draw(st.integers(1, 3))
    shape = (draw(st.integers(1, 3)), groups * inputs, *each_axis(5, 40 // axes**2 + 2))
    dtype = draw(st.sampled_from(list(TOLERANCES)))
    x, w, b = operands(np.random.default_rng(0), function, shape, groups * outputs, size, groups, dtype)
    return function, draw(st.sampled_from(ORDERS))(x), draw(st.sampled_from(ORDERS))(w), b, options


@settings(max_examples=25)
@given(layers(), st.sampled_from(["avx512", "avx2"]), st.booleans())
def test_drawn_layers(layer, isa, constant):
    function, x, w, b, options = layer
    with isa_level(isa if jk.isa() == "avx512" else "avx2"):
        result = run(function, guarded(x), jk.constant(w) if constant else guarded(w), b, **options)
    assert_close(result, oracle(function, x, w, b, **options))


def test_against_pytorch():
    torch = pytest.importorskip("torch")

    @settings(max_examples=15)
    @given(layers())
    def compare(layer):
        function, *arrays, options = layer
        arrays = [x.astype(np.float64) for x in arrays]
        if function is jk.conv_transpose:
            options |= {"output_padding": tuple(stride - 1 for stride in options["stride"])}
        theirs = getattr(torch.nn.functional, f"{function.__name__}{arrays[0].ndim - 2}d")
        expected = theirs(*map(torch.tensor, arrays), **options).numpy()
        assert_close(oracle(function, *arrays, **options), expected)
        assert_close(function(*arrays, **options), expected)

    compare()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("size", "groups"), [(3, 1), (3, 24), (1, 1)])
def test_bias_residual_and_post_run_in_the_kernel(native, rng, order, size, groups):
    x, w, b = operands(rng, jk.conv, (2, 24, 6, 9), 24, size, groups)
    residual = guarded(order(rng.standard_normal(x.shape, np.float32)))
    sums = oracle(jk.conv, x, w, b, padding="same", groups=groups) + residual
    for post, expected in (
        (jk.relu, np.maximum(sums, 0)),
        (jk.elu, np.where(sums > 0, sums, np.expm1(sums))),
    ):
        arguments = order(x), jk.constant(w), b
        options = {"padding": "same", "groups": groups, "residual": residual, "post": post}
        assert_close(run(jk.conv, *arguments, **options), expected)
        assert len(steps(jk.conv, *arguments, **options)) == 1


@pytest.mark.parametrize(
    ("shape", "size", "groups", "order"),
    [
        ((1, 256, 14, 14), 3, 1, channels_last),
        ((2, 33, 23, 30), 3, 1, np.asarray),
        ((2, 42, 15, 18), 3, 2, channels_last),
        ((1, 48, 201), 5, 1, channels_last),
    ],
)
def test_winograd(native, rng, shape, size, groups, order):
    x, w, b = operands(rng, jk.conv, shape, 40 * groups, size, groups)
    x, weight, options = (
        guarded(order(np.maximum(x, 0))),
        jk.constant(w),
        {"padding": "same", "groups": groups},
    )
    assert "Winograd" in steps(jk.conv, x, weight, b, **options)[0]
    assert "Winograd" not in " ".join(steps(jk.conv, x, w, b, **options))
    assert_close(run(jk.conv, x, weight, b, **options), oracle(jk.conv, x, w, b, **options), 1e-5)
    for special in (np.inf, np.nan, 3e38, 1e20, -1e7, 1e5):  # 3e38 overflows only in a transform
        x[(0, 1, *[5] * (x.ndim - 2))] = special
        small = jk.constant(w / 16)
        result, expected = jk.conv(x, small, b, **options), oracle(jk.conv, x, small, b, **options)
        assert_close(result, expected, 1e-5)
        untouched = oracle(jk.conv, x == x.dtype.type(special), w != 0, **options) == 0
        if not np.isnan(special):
            assert_close(result[untouched], expected[untouched], 1e-5)


def test_winograd_keeps_regions_of_zeros(native, rng):
    x, w, _ = operands(rng, jk.conv, (1, 33, 23, 30), 40, 3)
    x *= rng.random((23, 30)) < 0.05
    for special in (1, np.inf):
        w.flat[0] = special
        assert "Winograd" in steps(jk.conv, x, jk.constant(w), padding=1)[0]
        result, expected = jk.conv(x, jk.constant(w), padding=1), oracle(jk.conv, x, w, padding=1)
        assert_close(result, expected, 1e-5)
        assert ((result == 0) == (expected == 0)).all()


@pytest.mark.parametrize(
    ("function", "size", "options"), [(jk.conv, 5, {"stride": 2}), (jk.conv_transpose, 3, {"padding": 3})]
)
def test_winograd_ignores_pixels_that_no_output_reads(native, rng, function, size, options):
    for length in (30, 32, 34):  # so that some last patch is cut short
        x, w, b = operands(rng, function, (1, 64, length, length), 64, size)
        x, weight = channels_last(x), jk.constant(w)
        assert "Winograd" in steps(function, x, weight, b, **options)[0]
        expected = function(x, weight, b, **options)
        x[0, 3, -1, 9] = x[0, 3, 9, -1] = 1e10
        assert np.array_equal(function(x, weight, b, **options), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("function", "shape", "outputs", "size", "options"),
    [
        (jk.conv, (2, 35, 9, 11), 2, 3, {"padding": 1}),
        (jk.conv_transpose, (2, 25, 7, 6), 3, 3, {"stride": 2, "padding": 1}),
        (jk.conv_transpose, (2, 17, 23), 2, 20, {"stride": 10, "padding": 3}),
    ],
)
def test_few_outputs_add_shifted_planes(native, rng, function, shape, outputs, size, options, order):
    x, w, b = operands(rng, function, shape, outputs, size)
    x = guarded(order(x))
    assert "shifted planes" in steps(function, x, w, b, **options)[-1]
    for special in (1, -np.inf, np.nan):
        w.flat[0] = special
        assert_close(run(function, x, guarded(w), b, **options), oracle(function, x, w, b, **options))


@pytest.mark.parametrize(
    ("function", "shape", "order", "prepare"),
    [
        (jk.conv, (2, 90, 17, 19), np.asarray, guarded),
        (jk.conv, (3, 17, 3, 8, 5), channels_last, jk.constant),
        (jk.conv, (3, 90, 9, 10), channels_last, jk.constant),
        (jk.conv_transpose, (2, 20, 9, 8), channels_last, jk.constant),
    ],
)
def test_taps_in_the_padding_are_skipped(native, rng, function, shape, order, prepare):
    x, w, b = operands(rng, function, shape, 21, 3)
    x, options = guarded(order(x)), {"padding": 7, "dilation": 7}
    assert "skipping padding" in steps(function, x, prepare(w), b, **options)[-1]
    for special in (1, np.inf):
        w.flat[0] = special
        assert_close(run(function, x, prepare(w), b, **options), oracle(function, x, w, b, **options))


@pytest.mark.parametrize(("function", "order"), [(jk.conv, np.asarray), (jk.conv_transpose, channels_last)])
def test_a_dilated_layer_runs_on_its_subgrids(native, rng, function, order):
    x, w, b = operands(rng, function, (2, 64, 23, 35), 64, 3)
    x, options = guarded(order(x)), {"padding": (2, 4), "dilation": (2, 3)}
    assert any("Winograd" in step for step in steps(function, x, jk.constant(w), b, **options))
    for special in (1, np.inf):
        w.flat[0] = x[0, 1, -1, -1] = special
        result = run(function, x, jk.constant(w), b, **options)
        assert_close(result, oracle(function, x, w, b, **options), 1e-5)


@pytest.mark.parametrize("special", [1, np.inf])
@pytest.mark.parametrize("prepare", [np.asarray, jk.constant])
def test_only_a_finite_depthwise_weight_may_skip_the_padding(native, rng, prepare, special):
    x, w, b = operands(rng, jk.conv, (1, 3, 17, 75), 3, 3, 3)
    w[1, 0, 0, 2], options = special, {"stride": 2, "padding": 1, "groups": 3}
    assert_close(run(jk.conv, guarded(x), prepare(w), b, **options), oracle(jk.conv, x, w, b, **options))


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("groups", "prepare"), [(1, np.asarray), (1, jk.constant), (4, np.asarray), (32, jk.constant)]
)
def test_a_transposed_weight_reaches_only_its_own_outputs(native, rng, groups, prepare, special):
    x, w, b = operands(rng, jk.conv_transpose, (2, 32, 12, 13), 32, 4, groups)
    x, w[9, 0, 0, 3] = channels_last(x), special
    options = {"stride": 2, "padding": 1, "groups": groups}
    result = run(jk.conv_transpose, guarded(x), prepare(w), b, **options, post=jk.negative)
    assert_close(-result, oracle(jk.conv_transpose, x, w, b, **options), 1e-5)
    assert np.count_nonzero(~np.isfinite(result)) == 2 * 11 * 12  # the first row and last column fall outside
    (gradient,) = jk.vjp(lambda image: jk.conv(image, w, **options), result)[1](x)
    assert (np.isfinite(gradient) == np.isfinite(result)).all()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("groups", [1, 24])
def test_skipped_padding_takes_part_in_the_sums(native, rng, order, groups):
    x, w, _ = operands(rng, jk.conv, (2, 24, 9, 29), 24, 3, groups)
    options = {"padding": (3, 0), "groups": groups}
    grad = rng.standard_normal((2, 24, 13, 27), np.float32)
    w[5, 0, 0, 1] = grad[1, 7, 0, 4] = x[0, 20, -1, -1] = np.inf  # that output reads only padding

    def both(x, w, grad):
        y = jk.conv(x, w, **options, post=jk.silu)
        return y, jk.vjp(lambda w: jk.conv(x, w, **options), w)[1](grad)[0]

    results = jk.jit(both)(guarded(order(x)), w, guarded(order(grad)))
    for result, expected in zip(results, oracle(both, x, w, grad), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(("groups", "sides"), [(1, ()), (1, (6,)), (32, ())])
def test_open_lengths_change_no_bit(native, rng, groups, sides):
    w = rng.standard_normal((32, 32 // groups, *[3] * (1 + len(sides))), np.float32)
    constant, layer = jk.constant(w), lambda x, w: jk.conv(x, w, padding=1, groups=groups)
    both = lambda x, w: (layer(x, constant), *jk.vjp(layer, x, w)[1](x))  # noqa: E731
    reused = jk.jit(both)
    for batch in (5, 6, 7, 9):
        x = channels_last(rng.standard_normal((batch, 32, 6 if sides else 60 * batch, *sides), np.float32))
        results = reused(x, w)
    assert [y.tobytes() for y in results] == [y.tobytes() for y in jk.jit(lambda *given: both(*given))(x, w)]


@pytest.mark.parametrize("groups", [1, 32])
def test_threads_give_the_same_bits(native, rng, groups):
    x, w, _ = operands(rng, jk.conv, (3, 32, 30, 30), 32, 3, groups)
    forward = lambda x, w: jk.conv(x, w, padding=1, groups=groups)  # noqa: E731
    before, results = jk.get_num_threads(), []
    try:
        for threads in (1, 7):
            jk.set_num_threads(threads)
            gradients = jk.grad(lambda x, w: jk.square(forward(x, w)).sum(), argnums=(0, 1))(x, w)
            results.append([y.tobytes() for y in (forward(x, w), forward(x, jk.constant(w)), *gradients)])
    finally:
        jk.set_num_threads(before)
    assert results[0] == results[1]


@pytest.mark.parametrize("groups", [1, 8])
def test_new_batches_and_lengths_share_code(native, rng, groups):
    w = rng.standard_normal((8, 8 // groups, 3), np.float32)
    for index in range(30):
        if index == 15:
            generated = jk.cache_info().misses
        x = channels_last(rng.standard_normal((2 + index % 3, 8, 300 + 7 * index), np.float32))
        assert_close(jk.conv(x, w, padding=1, groups=groups), oracle(jk.conv, x, w, padding=1, groups=groups))
    assert jk.cache_info().misses == generated


def test_edges(level):
    x, w, b = (
        np.ones((1, 2, 2, 2), np.float32),
        np.ones((3, 2, 1, 1), np.float32),
        np.arange(3, dtype=np.float32),
    )
    y = jk.conv(x, w, b, padding=5)
    assert (y[0, :, 0, 0] == b).all() and (y[0, :, 5, 5] == b + 2).all() and y.sum() == 144 * 3 + 24
    assert jk.conv(x[:0], w).shape == (0, 3, 2, 2) and jk.conv(x, w[:0]).shape == (1, 0, 2, 2)
    assert (jk.conv(x[:, :0], w[:, :0], b) == b[:, None, None]).all()
    assert jk.conv_transpose(x, w.swapaxes(0, 1), stride=3, padding="same").shape == (1, 3, 6, 6)
    assert jk.conv([[[1, 2, 3]]], [[[10, 1]]]).tolist() == [[[12, 23]]]


def test_residual_of_a_single_column(native, rng):
    x, w, _ = operands(rng, jk.conv, (2, 1, 9, 3), 8, 3)
    residual = rng.standard_normal((2, 8, 7, 1), np.float32)
    assert_close(run(jk.conv, x, w, residual=residual), oracle(jk.conv, x, w) + residual)


def test_any_strides(native, rng):
    x, w, _ = operands(rng, jk.conv, (2, 12, 9, 20), 5, 3)
    for view in (x[..., ::-1], x[..., ::2], x.swapaxes(2, 3), np.broadcast_to(x[:1, :1], x.shape)):
        assert_close(run(jk.conv, view, w[:, ::-1], padding=1), oracle(jk.conv, view, w[:, ::-1], padding=1))


@pytest.mark.parametrize(
    ("function", "shapes", "options", "error", "message"),
    [
        (jk.conv, [(1, 4, 5), (2, 3, 3)], {}, ValueError, r"\(1, 4, 5\).*\(2, 3, 3\)"),
        (jk.conv, [(4, 5), (2, 4)], {}, ValueError, "spatial"),
        (jk.conv, [(1, 4, 5), (2, 4, 3), (3,)], {}, ValueError, "bias"),
        (jk.conv, [(1, 4, 5), (3, 2, 3)], {"groups": 2}, ValueError, "groups"),
        (jk.conv, [(1, 4, 5), (2, 4, 6)], {}, ValueError, "does not fit"),
        (jk.conv, [(1, 4, 5), (2, 4, 3)], {"stride": 0}, ValueError, "stride"),
        (jk.conv, [(1, 4, 5), (2, 4, 3)], {"dilation": 1.5}, TypeError, "dilation"),
        (jk.conv, [(1, 4, 5), (2, 4, 3)], {"padding": "full"}, ValueError, "padding"),
        (jk.conv_transpose, [(1, 4, 5), (2, 4, 3)], {}, ValueError, r"\(1, 4, 5\).*\(2, 4, 3\)"),
        (jk.conv_transpose, [(1, 4, 5), (4, 4, 3)], {"output_padding": 1}, ValueError, "output_padding"),
        (jk.conv_transpose, [(1, 4, 5), (4, 4, 3)], {"padding": 4}, ValueError, "padding"),
        (jk.quantized_conv, [(1, 4, 5), (4, 4, 3)], {}, TypeError, "int8"),
    ],
)
def test_bad_arguments(function, shapes, options, error, message):
    with pytest.raises(error, match=message):
        function(*map(np.ones, shapes), **options)


@pytest.mark.parametrize(
    "attrs", [jk.Conv(4, 4, 3, padding=1, groups=4), jk.ConvTranspose(3, 5, (2,), stride=2)]
)
def test_every_candidate(rng, attrs):
    arrays = [rng.standard_normal(x.shape, np.float32) for x in attrs.example()]
    *kernels, reference = jk.candidates(attrs)
    assert reference.name == "reference"
    for kernel in kernels:
        assert_close(kernel(*arrays), reference(*arrays))


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("3x3", channels_last),
        ("groups", np.asarray),
        ("depthwise", channels_last),
        ("depthwise, strided", np.asarray),
        ("depthwise, 3d", channels_last),
        ("up", np.asarray),
        ("1x1", channels_last),
        ("thin 1x1", np.asarray),
        ("groups", channels_last),
        ("groups of 8", channels_last),
        ("long sums", np.asarray),
        ("few outputs", channels_last),
    ],
)
def test_gradients(native, rng, name, order):
    function, shape, outputs, size, options = LAYERS[name]
    x, w, b = operands(rng, function, shape, outputs, size, options.get("groups", 1), "float64")
    layer = lambda x, w, b: function(x, w, b, **options)  # noqa: E731
    assert_gradient(layer, guarded(order(x)), w, b, tolerance=1e-5)
    run(jk.grad(lambda *arrays: layer(*arrays).sum(), argnums=(0, 1, 2)), order(x), w, b)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("isa", "outputs"), [("avx512", 18), ("avx2", 18), ("avx2", 4)])
def test_bytes_are_exact(rng, isa, outputs, dtype):
    x = channels_last(rng.integers(0, 256, (2, 14, 6, 7)).astype(dtype))
    w = rng.choice(np.array([-128, 127], np.int8), (outputs, 7, 3, 3))
    scales, zero_points = rng.random(outputs), rng.integers(-3, 3, outputs)
    with isa_level(isa):
        total = run(jk.conv, guarded(x), guarded(w), padding=1, groups=2)
        scaled = run(jk.quantized_conv, x, w, 0.5, scales, 100, zero_points, padding=1, groups=2)
    assert total.dtype == np.int32 and (total == oracle(jk.conv, x, w, padding=1, groups=2)).all()
    real = (w - zero_points[:, None, None, None]) * scales[:, None, None, None]
    assert_close(scaled, oracle(jk.conv, (x - 100.0) / 2, real, padding=1, groups=2))


def test_long_depthwise_sums_of_bytes_are_exact(native):
    x, w = np.full((1, 3, 700), 255, np.uint8), np.full((3, 1, 601), 127, np.int8)
    assert (run(jk.conv, x, w, groups=3) == 601 * 255 * 127).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-6), ("bfloat16", 4e-3), ("int8", 2e-2)])
def test_narrow_weights(native, rng, dtype, tolerance):
    x, w, b = operands(rng, jk.conv, (2, 33, 9, 9), 40, 3)
    weight, options = jk.constant(w, dtype=dtype), {"padding": 1, "dilation": 2}
    assert_close(
        run(jk.conv, guarded(x), weight, b, **options), oracle(jk.conv, x, weight, b, **options), tolerance
    )
