"""Attention against a float64 oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern as jk
from jitkern.reference import attention as reference
from jitkern.runtime import host
from support import assert_gradient, guarded, isa_level, run


def oracle(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    with np.errstate(all="ignore"):
        return reference.attention(q, k, v, mask, q.shape[-1] ** -0.5 if scale is None else scale, causal)[0]


def draw(rng, dtype, heads, key_heads, queries, keys, depth, value_depth):
    shapes = (2, heads, queries, depth), (2, key_heads, keys, depth), (2, key_heads, keys, value_depth)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def check(*arrays, tolerance=None, **options):
    result = run(jk.attention, *arrays, **options)
    assert result.dtype == arrays[0].dtype
    tolerance = tolerance or (3e-6 if result.dtype == np.float32 else 1e-14)
    np.testing.assert_allclose(
        result.astype(float), oracle(*arrays, **options), rtol=tolerance, atol=tolerance
    )
    return result


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
def test_lengths_and_groups(level, rng, dtype, causal):
    lengths = [(1, 1), (1, 203), (2, 5), (3, 100), (7, 3), (16, 16), (45, 403), (33, 20), (110, 37)]
    for queries, keys in lengths:
        for at_end in (True, False):
            check(*(guarded(x, at_end) for x in draw(rng, dtype, 6, 2, queries, keys, 21, 19)), causal=causal)


@pytest.mark.parametrize("queries", [1, 2, 37])
@pytest.mark.parametrize(
    ("kind", "shape"), [("bool", (2, 4, -1, 101)), ("float32", (2, 1, 1, 101)), ("bool", (-1, 1))]
)
def test_masks(native, rng, queries, kind, shape):
    shape = [queries if size == -1 else size for size in shape]
    mask = rng.random(shape) < 0.7 if kind == "bool" else rng.standard_normal(shape).astype(kind)
    check(*draw(rng, "float32", 4, 2, queries, 101, 16, 16), guarded(mask))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", None), ("float64", None), ("float16", 2e-3)])
@pytest.mark.parametrize("depth", [7, 150])
def test_neighbouring_heads_decode_together(native, rng, dtype, tolerance, depth):
    for keys in (1, 16, 37, 70):
        q, *cache = draw(rng, dtype, 12, 12, 1, keys, depth, depth + 2)
        k, v = (guarded(x.swapaxes(1, 2).copy()).swapaxes(1, 2) for x in cache)
        check(q, k, v, tolerance=tolerance)
        seen = rng.random((2, 12, 1, keys)) < 0.6
        expected = check(q, k, v, seen, tolerance=tolerance)
        k[~seen[:, :, 0]], v[~seen[:, :, 0]] = np.inf, np.nan
        np.testing.assert_allclose(jk.attention(q, k, v, seen), expected, atol=tolerance or 1e-6)


@given(st.data())
def test_drawn_shapes(data):
    key_heads, group, queries, keys, depth, value_depth = (
        data.draw(st.integers(1, most)) for most in (3, 10, 40, 200, 70, 140)
    )
    rng = np.random.default_rng(0)
    queries = data.draw(st.sampled_from([1, queries]))
    arrays = draw(rng, "float32", key_heads * group, key_heads, queries, keys, depth, value_depth)
    mask = data.draw(st.sampled_from([None, rng.random((queries, keys)) < 0.5]))
    check(*arrays, mask, causal=data.draw(st.sampled_from([False, True, "bottom_right"])))


@pytest.mark.parametrize("queries", [3, 20])
def test_hidden_and_nan_rows(level, rng, queries):
    q, k, v = draw(rng, "float32", 1, 1, queries, 120, 16, 16)
    mask = np.zeros((queries, 120), np.float32)
    mask[0], mask[2], q[..., 1, 3] = -np.inf, np.finfo(np.float32).min, np.nan
    result = run(jk.attention, q, k, v, mask)
    assert (result[..., 0, :] == 0).all() and np.isnan(result[..., 1, :]).all()
    np.testing.assert_allclose(result[..., 2, :], v.mean(-2), atol=1e-6)
    assert np.isfinite(result[..., 2:, :]).all()


@pytest.mark.parametrize(
    ("queries", "dtype"), [(1, "float32"), (3, "float64"), (35, "float32"), (20, "bfloat16")]
)
@pytest.mark.parametrize("kind", ["causal", "bool", "float"])
def test_a_hidden_key_has_no_effect(level, rng, queries, dtype, kind):
    pytest.importorskip("ml_dtypes")
    q, k, v = draw(rng, dtype, 2, 1, queries, 210, 16, 16)
    seen = np.tri(queries, 210, 210 - queries, bool)
    options = {"causal": "bottom_right"}
    if kind != "causal":
        seen &= (rng.random(seen.shape) < 0.5) & (np.arange(210) % 192 > 70)
        options = {"mask": seen if kind == "bool" else np.where(seen, 0, -np.inf).astype(dtype)}
    expected, tolerance = oracle(q, k, v, seen), 1e-2 if dtype == "bfloat16" else 3e-6
    k[..., ~seen.any(0), :], v[..., ~seen.any(0), :] = np.inf, np.nan
    for key, feature, value in [(-1, 0, np.inf), (-2, 1, np.nan), (100, 2, -np.inf)]:
        v[..., key, feature], expected[..., seen[:, key], feature] = value, value
    np.testing.assert_allclose(run(jk.attention, q, k, v, **options).astype(float), expected, atol=tolerance)


@pytest.mark.parametrize("spoiled", range(4))
def test_gradients_pass_only_between_a_query_and_its_keys(level, rng, spoiled):
    """Token 20 ends one of two packed causal sequences, and is hidden from the other."""
    arrays = [rng.standard_normal((40, 8)) for _ in range(4)]
    mask = np.equal.outer(*[np.arange(40) > 20] * 2)
    gradient = jk.grad(lambda x, grad, mask: (jk.attention(*x, mask, causal=True) * grad).sum())
    expected = gradient(arrays[:3], arrays[3], mask)
    arrays[spoiled][20] = np.nan
    d_q, d_k, d_v = found = gradient(arrays[:3], arrays[3], mask)
    np.testing.assert_allclose(np.array(found)[:, 21:], np.array(expected)[:, 21:], atol=1e-13)
    np.testing.assert_allclose(d_q[:20], expected[0][:20], atol=1e-13)
    assert np.isnan(d_q[20]).all() and np.isnan(d_k[:21]).all() and np.isnan(d_v[:21]).all() == (spoiled != 2)


@pytest.mark.parametrize("spoiled", range(4))
def test_gradients_of_infinities_match_the_reference(native, rng, spoiled):
    arrays = [rng.standard_normal((40, 8), np.float32) for _ in range(4)]
    arrays[spoiled][[0, 20], 3] = np.inf, -np.inf
    gradient = jk.grad(lambda x, grad: (jk.attention(*x, causal=True) * grad).sum())
    with isa_level("reference"), np.errstate(all="ignore"):
        expected = gradient(arrays[:3], arrays[3])
    np.testing.assert_allclose(gradient(arrays[:3], arrays[3]), expected, atol=1e-5)


def test_a_subnormal_query_meets_an_infinite_key(level, rng):
    for queries in (1, 20):
        q, k, v = draw(rng, "float32", 1, 1, queries, 5, 4, 4)
        q[..., 0], k[..., 2, 0] = 1e-40, -np.inf
        assert np.isfinite(check(q, k, v)).all()


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 95), ("float64", 720)])
def test_a_subnormal_weight_meets_an_infinite_value(level, dtype, gap):
    k, v = np.array([[0], [-gap]], dtype), np.array([[1], [np.inf]], dtype)
    for queries in (1, 40):
        assert (run(jk.attention, np.ones((queries, 1), dtype), k, v) == np.inf).all()


def test_the_next_head_is_fetched_ahead(native, rng, monkeypatch):
    monkeypatch.setattr(host, "cache_sizes", lambda: host.CacheSizes(4096, 8192, 16384))
    check(*map(guarded, draw(rng, "float32", 4, 2, 51, 70, 24, 20)))


def test_deep_heads(native, rng):
    check(*draw(rng, "float32", 3, 1, 1, 70, 577, 300))


def test_large_scores_and_scale(level, rng):
    for scale in (40.0, -3, np.float32(0)):
        check(*draw(rng, "float64", 2, 2, 20, 300, 8, 8), scale=scale, tolerance=1e-12)


def test_broadcasting_and_layouts(level, rng):
    q, k, v = draw(rng, "float32", 4, 4, 18, 9, 16, 16)
    check(q[0, 0], k[0, 0], v[0, 0])
    check(q, k[0], v[:, :1])
    check(q[0, :1], k, v)
    check(q[:, :, ::-1], np.asfortranarray(k), v[:, ::-1, ::-1])


def test_heads_of_one_array_are_not_copied(native, rng):
    q, k, v = rng.standard_normal((20, 3, 4, 16), np.float32).transpose(1, 2, 0, 3)
    assert check(q, k, v).swapaxes(0, 1).flags.c_contiguous
    assert "copy" not in str(jk.explain(jk.attention, q, k, v))


@pytest.mark.parametrize(
    "shape",
    [
        (2, 2, 0, 5, 4, 4),
        (2, 2, 20, 0, 4, 4),
        (2, 2, 1, 0, 4, 4),
        (0, 0, 3, 3, 4, 4),
        (2, 1, 20, 3, 0, 4),
        (2, 1, 1, 3, 4, 0),
    ],
)
def test_empty(level, rng, shape):
    check(*draw(rng, "float32", *shape), scale=1.0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow(level, rng, dtype):
    pytest.importorskip("ml_dtypes")
    for queries, keys in [(1, 50), (40, 111)]:
        check(*draw(rng, dtype, 2, 2, queries, keys, 24, 20), tolerance=1e-2 if dtype == "bfloat16" else 1e-3)


def test_a_growing_cache_generates_no_code(native, rng):
    q, k, v = draw(rng, "float32", 4, 2, 1, 300, 16, 16)
    jk.attention(q, k[:, :, :2], v[:, :, :2], causal="bottom_right")
    misses = jk.cache_info().misses
    for keys in range(3, 300, 7):
        result = jk.attention(q, k[:, :, :keys], v[:, :, :keys], causal="bottom_right")
        np.testing.assert_allclose(result, oracle(q, k[:, :, :keys], v[:, :, :keys]), atol=2e-6)
    assert jk.cache_info().misses == misses


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(4,), (3, 4), (3, 4)], {}, ValueError, r"\(4,\)"),
        ([(2, 4), (3, 5), (3, 4)], {}, ValueError, r"\(2, 4\).*\(3, 5\)"),
        ([(5, 2, 4), (2, 3, 4), (2, 3, 4)], {}, ValueError, "divide"),
        ([(2, 4)] * 3, {"mask": np.ones((3, 2), bool)}, ValueError, r"mask.*\(3, 2\)"),
        ([(2, 4)] * 3, {"mask": np.ones((2, 2), int)}, TypeError, "mask.*int64"),
        ([(2, 4)] * 3, {"causal": "left"}, ValueError, "causal.*left"),
        ([(2, 4)] * 3, {"scale": np.ones(2)}, ValueError, "scale"),
    ],
)
def test_bad_input(shapes, options, error, message):
    with pytest.raises(error, match=message):
        jk.attention(*map(np.ones, shapes), **options)


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(1, 7, False), (21, 210, "bottom_right"), (19, 13, True)]
)
def test_gradient(level, rng, queries, keys, causal):
    arrays = draw(rng, "float64", 4, 2, queries, keys, 11, 37)
    bias, scale = rng.standard_normal((4, 1, keys)), np.array(0.4)
    assert_gradient(
        lambda q, k, v, m, s: jk.attention(q, k, v, m, causal=causal, scale=s), *arrays, bias, scale
    )


def test_against_pytorch(rng):
    torch = pytest.importorskip("torch")
    arrays = draw(rng, "float32", 6, 2, 50, 70, 16, 16)
    for options in ({"is_causal": True}, {"attn_mask": torch.tensor(rng.random((50, 70)) < 0.05)}):
        tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
        expected = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)
        expected.sum().backward()
        mask = jk.constant(options["attn_mask"].numpy()) if "attn_mask" in options else None
        result, pull_back = jk.vjp(lambda *x, m=mask: jk.attention(*x, m, causal=m is None), *arrays)
        np.testing.assert_allclose(result, expected.detach(), atol=1e-5)
        for ours, theirs in zip(pull_back(np.ones_like(result)), tensors, strict=True):
            np.testing.assert_allclose(ours, theirs.grad, atol=1e-4)


def test_one_plan_serves_changing_lengths(rng):
    for tokens in range(20, 64):
        q, k, v = draw(rng, "float32", 2, 1, tokens, tokens + 5, 8, 8)
        mask = rng.random((tokens, tokens + 5)) < 0.8
        result = jk.attention(q, k, v, mask, causal="bottom_right")
        np.testing.assert_allclose(result, oracle(q, k, v, mask, "bottom_right"), atol=2e-6)
