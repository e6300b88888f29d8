"""Recurrent layers and cells against a float64 oracle, and against PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkern as jk
from support import assert_gradient, guarded, implementations, isa_level, run, threads

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
# A kind, its optional arrays and its options.
VARIANTS = [
    ("lstm", [], {}),
    ("lstm", ["bias", "h0", "c0", "peephole", "lengths"], {"gate_order": "cifo", "reverse": True}),
    ("lstm", ["h0", "projection", "lengths"], {"activations": ("sigmoid", "relu", "identity")}),
    ("gru", ["b_ih", "b_hh", "h0", "attention", "lengths"], {"reverse": True}),
    (
        "gru",
        ["b_hh", "h0", "lengths"],
        {"linear_before_reset": False, "gate_order": "ucr", "update_selects": "candidate"},
    ),
    ("rnn", ["bias", "h0", "lengths"], {"activations": "relu"}),
]


def draw(rng, kind, names, dtype, steps, batch, hidden):
    rows, width = GATES[kind] * hidden, hidden // 2 + 1 if "projection" in names else hidden
    shapes = {"x": (steps, batch, 5), "w_ih": (rows, 5), "w_hh": (rows, width), "h0": (batch, width)}
    shapes |= {"c0": (batch, hidden), "peephole": (3, hidden), "projection": (width, hidden)}
    shapes |= {"attention": (steps, batch), "bias": (rows,), "b_ih": (rows,), "b_hh": (rows,)}
    arrays = {}
    for name in ["x", "w_ih", "w_hh", *names]:
        if name == "lengths":
            arrays[name] = np.r_[steps - steps // 3, rng.integers(0, steps + 1, batch)][:batch]
        else:
            scale = hidden**-0.5 if name in ("w_hh", "projection") else 0.5
            arrays[name] = (rng.standard_normal(shapes[name]) * scale).astype(dtype)
    return arrays


def oracle(function, arrays, options):
    wide = {name: x if name == "lengths" else np.asarray(x, np.float64) for name, x in arrays.items()}
    with isa_level("reference"):
        return function(**wide, **options)


def check(kind, arrays, options, tolerance=None):
    dtype = arrays["x"].dtype
    tolerance = tolerance or (5e-6 if dtype == np.float32 else 1e-14)
    results = run(getattr(jk, kind), **arrays, **options)
    for result, expected in zip(results, oracle(getattr(jk, kind), arrays, options), strict=True):
        assert result.dtype == dtype and result.shape == expected.shape
        np.testing.assert_allclose(result.astype(float), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("kind", "names", "options"), VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "steps", "batch", "hidden"),
    [("float32", 7, 1, 83), ("float32", 5, 9, 70), ("float64", 5, 3, 7), ("float32", 3, 2, 67)],
)
def test_layers(native, rng, kind, names, options, dtype, steps, batch, hidden):
    arrays = draw(rng, kind, names, dtype, steps, batch, hidden)
    check(kind, {name: guarded(x) for name, x in arrays.items()}, options)


@settings(max_examples=6)
@given(st.sampled_from(VARIANTS), st.integers(0, 4), st.integers(0, 15), st.integers(1, 140))
def test_drawn_shapes(variant, steps, batch, hidden):
    kind, names, options = variant
    arrays = draw(np.random.default_rng(0), kind, names, "float32", steps, batch, hidden)
    check(kind, {name: np.asfortranarray(x) for name, x in arrays.items()}, options)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0), (1, 1)])
def test_empty(level, rng, steps, batch):
    kind, names, options = VARIANTS[1]
    check(kind, draw(rng, kind, names, "float32", steps, batch, 4), options)


@pytest.mark.parametrize(("batch", "hidden"), [(1, 400), (3, 333), (200, 20)])
def test_threads_change_no_bit(rng, batch, hidden):
    kind, names, options = VARIANTS[4]
    arrays, results = draw(rng, kind, names, "float32", 6, batch, hidden), []
    for count in (1, 3):
        with threads(count):
            results.append(jk.gru(**arrays, **options)[0])
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], oracle(jk.gru, arrays, options)[0], atol=5e-6)


def test_constants_are_packed_once_and_lengths_generate_nothing(rng):
    x, *weights = draw(rng, "lstm", [], "float32", 60, 60, 16).values()
    constants = [jk.constant(w) for w in weights]
    assert len(implementations(jk.lstm, x, *constants)) < len(implementations(jk.lstm, x, *weights))
    for steps in range(20, 60):
        misses, part = jk.cache_info().misses, x[:steps, : 79 - steps].copy()
        y, *_ = jk.lstm(part, *constants)
        assert steps < 30 or jk.cache_info().misses == misses
    expected, *_ = oracle(jk.lstm, {"x": part, "w_ih": weights[0], "w_hh": weights[1]}, {})
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow(native, rng, dtype):
    pytest.importorskip("ml_dtypes")
    check("gru", draw(rng, "gru", ["h0"], dtype, 4, 1, 70), {}, tolerance=1e-2)


@pytest.mark.parametrize("cap", ["avx512", "avx2"])
@pytest.mark.parametrize(("storage", "error"), [("bfloat16", 5e-3), ("int8", 3e-2)])
@pytest.mark.parametrize(("variant", "batch", "hidden"), [(2, 7, 99), (4, 1, 330)])
def test_narrow_constants(rng, cap, storage, error, variant, batch, hidden):
    kind, names, options = VARIANTS[variant]
    arrays = draw(rng, kind, names, "float32", 4, batch, hidden)
    arrays |= {name: jk.constant(arrays[name], storage) for name in ("w_hh", "projection") if name in arrays}
    with isa_level(cap):
        check(kind, arrays, options, tolerance=error)


def test_a_decaying_state_is_never_subnormal(native):
    h0, zeros = np.ones((1, 16), np.float32), np.zeros((200, 1, 16), np.float32)
    y, _ = run(jk.rnn, zeros, zeros[:16, 0], np.eye(16, dtype=np.float32) / 2, h0=h0)
    assert ((y == 0) | (y >= np.finfo(np.float32).tiny)).all() and y[100].all()
    assert np.float32(1e-40) * 1 != 0


@pytest.mark.parametrize("weight", [np.inf, 1e38])
def test_a_subnormal_state_meets_a_huge_weight(level, weight):
    """Unit 0 is subnormal from the start, and unit 1 from the first step on. Units 2 and 3 see them."""
    w_hh, h0 = np.diag(np.float32([1, 1e-10, 0, 0])), np.float32([[1e-40, 1e-30, 0, 0]])
    w_hh[2, 0] = w_hh[3, 1] = weight
    y, _ = jk.rnn(np.zeros((2, 1, 1), np.float32), np.zeros((4, 1), np.float32), w_hh, h0=h0)
    np.testing.assert_allclose(y[:, 0, 2:], np.tanh([[1e-40 * weight, np.inf], [1e-40 * weight] * 2]), 1e-4)


@pytest.mark.parametrize("first", [np.inf, 1e38])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_subnormal_gate_meets_a_huge_first_state(level, steps, first):
    x, w_ih = np.zeros((steps, 1, 1), np.float32), np.float32([[0], [-88], [0], [0]])
    x[0] = 1
    *_, c = jk.lstm(x, w_ih, w_ih * 0, c0=np.float32([[first]]))
    np.testing.assert_allclose(c, first * np.exp(-88) * 0.5 ** (steps - 1), 1e-4)


def test_a_subnormal_cell_state_meets_an_infinite_peephole(level):
    x, w, peephole = (
        np.zeros((2, 1, 1), np.float32),
        np.ones((4, 1), np.float32),
        np.zeros((3, 1), np.float32),
    )
    peephole[0] = -np.inf  # shuts the input gate
    *_, c = jk.lstm(x, w, w, c0=np.float32([[1e-40]]), peephole=peephole)
    np.testing.assert_allclose(c, 2.5e-41, 1e-3)


def test_nan_stays_in_its_sequence(level, rng):
    arrays = draw(rng, "lstm", [], "float32", 3, 2, 5)
    arrays["x"][1, 0, 0] = np.nan
    assert np.isnan(jk.lstm(**arrays)[0]).all(-1).tolist() == [[False, False], [True, False], [True, False]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": np.array([1, 4])}, ValueError, r"lengths\[1\].*not 4"),
        ({"lengths": np.array([-1, 2], np.int32)}, ValueError, r"lengths\[0\].*not -1"),
        ({"lengths": np.ones(2)}, TypeError, "lengths.*float64"),
        ({"w_ih": np.ones((16, 6))}, ValueError, r"w_ih.*\(3, 2, 5\).*\(16, 6\)"),
        ({"h0": np.ones((1, 4))}, ValueError, r"h0.*\(2, 4\).*\(1, 4\)"),
        ({"peephole": np.ones(4)}, ValueError, "peephole"),
        ({"gate_order": "iffo"}, ValueError, "gate_order.*iffo"),
        ({"activations": ("tanh", "tanh", "gelu")}, ValueError, "activations.*gelu"),
    ],
)
def test_bad_input(level, rng, change, error, message):
    arrays = draw(rng, "lstm", [], "float32", 3, 2, 4)
    for _ in range(2):
        with pytest.raises(error, match=message):
            jk.lstm(**arrays | change)


@pytest.mark.parametrize(("kind", "names", "options"), VARIANTS[1:])
def test_gradient(level, rng, kind, names, options):
    arrays = draw(rng, kind, names, "float64", 4, 3, 7)
    lengths = jk.constant(arrays.pop("lengths"))
    keys = list(arrays)

    def function(*values):
        y, *states = getattr(jk, kind)(**dict(zip(keys, values, strict=True)), lengths=lengths, **options)
        return jk.concat([y.reshape(-1), *(state.reshape(-1) for state in states)])

    assert_gradient(function, *arrays.values())


@pytest.mark.parametrize(("kind", "names", "options"), VARIANTS[1:])
def test_gradients_ignore_the_padding(level, rng, kind, names, options):
    arrays = draw(rng, kind, names, "float64", 4, 3, 7)
    del arrays["lengths"]
    lengths = np.array([4, 0, 2])

    @jk.grad
    def gradient(arrays, lengths):
        return sum((y * y).sum() for y in getattr(jk, kind)(**arrays, lengths=lengths, **options))

    expected = gradient(arrays, lengths)
    for name in {"x", "attention"} & set(arrays):
        arrays[name][:, 1], arrays[name][2:, 2] = np.nan, np.inf
    for name, found in gradient(arrays, lengths).items():
        np.testing.assert_array_equal(found, expected[name], err_msg=name)


def test_cells_are_one_step(level, rng):
    a = draw(rng, "lstm", ["c0", "peephole"], "float32", 1, 3, 21)
    gates = a["x"][0] @ a["w_ih"].T
    for c in (a.pop("c0"), None):
        results = run(jk.lstm_cell, gates, c, peephole=a["peephole"], gate_order="cifo")
        np.testing.assert_allclose(
            results, oracle(jk.lstm, a, {"c0": c, "gate_order": "cifo"})[1:], atol=2e-6
        )
    a = draw(rng, "gru", ["h0", "attention"], "float32", 1, 3, 21)
    gates, h, scores = a["x"][0] @ a["w_ih"].T, a["h0"], a["attention"][0]
    result = run(jk.gru_cell, gates, h, h @ a["w_hh"].T, attention=scores)
    np.testing.assert_allclose(result, oracle(jk.gru, a, {})[1], atol=2e-6)
    gates[:, :42] += h @ a["w_hh"][:42].T
    gates[:, 42:] += run(jk.gru_cell, gates, h, reset_only=True) @ a["w_hh"][42:].T
    expected = oracle(jk.gru, a, {"linear_before_reset": False})[1]
    np.testing.assert_allclose(run(jk.gru_cell, gates, h, attention=scores), expected, atol=2e-6)


@pytest.mark.parametrize(("kind", "projected"), [("lstm", 0), ("lstm", 6), ("gru", 0), ("rnn", 0)])
def test_against_pytorch(level, kind, projected):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    options = {"proj_size": projected} if projected else {}
    layer = getattr(torch.nn, kind.upper())(5, 11, bidirectional=True, dtype=torch.float64, **options)
    x, lengths = torch.randn(6, 3, 5, dtype=torch.float64), np.array([4, 6, 1])
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    expected = torch.nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0].detach().chunk(2, -1)
    for reverse, weights in enumerate(layer.all_weights):
        w_ih, w_hh, b_ih, b_hh, *projection = (w.detach().numpy() for w in weights)
        biases = (b_ih, b_hh) if kind == "gru" else (b_ih + b_hh,)
        extra = {"projection": projection[0]} if projected else {}
        y, *_ = getattr(jk, kind)(x.numpy(), w_ih, w_hh, *biases, lengths=lengths, reverse=reverse, **extra)
        np.testing.assert_allclose(y, expected[reverse], atol=1e-14)


def test_kernel_object(rng):
    arrays = draw(rng, "gru", [], "float32", 3, 2, 6)
    kernels = jk.candidates(jk.Rnn("gru", 5, 6, reverse=True))
    assert kernels[-1].name == "reference"
    for kernel in kernels:
        np.testing.assert_allclose(
            kernel(*arrays.values())[0], oracle(jk.gru, arrays, {"reverse": True})[0], atol=1e-6
        )
