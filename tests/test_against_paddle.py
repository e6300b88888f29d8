"""jitkern against the kernels that Paddle's own JIT library picks, on values that Paddle does not clamp."""

import numpy as np
import pytest

import jitkern as jk
from benchmarks.case import Data
from benchmarks.peers import native

pytest.importorskip("paddle")
pytestmark = pytest.mark.parametrize("width", [7, 64, 100])


@pytest.fixture
def data(request):
    return Data(request.node.name, "float32")


def assert_matches(ours, paddle_entry):
    expected = paddle_entry.prepare().result()
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("VRelu", "relu"),
        ("VSquare", "square"),
        ("VExp", "exp"),
        ("VSigmoid", "sigmoid"),
        ("VTanh", "tanh"),
        ("VIdentity", "reorder"),
    ],
)
def test_unary(data, width, kind, name):
    x = data.normal(width)
    assert_matches(getattr(jk, name)(x), native.paddle_vector(kind, x, data.zeros(width)))


@pytest.mark.parametrize(("kind", "name"), [("VAdd", "add"), ("VSub", "subtract"), ("VMul", "multiply")])
def test_binary(data, width, kind, name):
    x, y = data.normal(2, width)
    assert_matches(getattr(jk, name)(x, y), native.paddle_vector(kind, x, y, data.zeros(width)))


@pytest.mark.parametrize(("kind", "name"), [("VAddBias", "add"), ("VScal", "multiply")])
def test_scalar_operand(data, width, kind, name):
    x, number = data.normal(width), data.normal(1)
    assert_matches(
        getattr(jk, name)(x, number.item()), native.paddle_vector(kind, number, x, data.zeros(width))
    )


def test_add_relu(data, width):
    x, y = data.normal(2, width)
    fused = jk.jit(lambda x, y: jk.relu(x + y))
    assert_matches(fused(x, y), native.paddle_vector("VAddRelu", x, y, data.zeros(width)))


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt"])
def test_seq_pool(data, width, mode):
    x = data.normal(13, width)
    assert_matches(jk.seq_pool(x, mode=mode), native.paddle_seq_pool(x, data.zeros(width), mode))


@pytest.mark.parametrize("rows", [1, 5])
def test_matmul(data, width, rows):
    a, b = data.weight(rows, 30), data.normal(30, width)
    assert_matches(jk.matmul(a, b), native.paddle_matmul(a, b, data.zeros(rows, width)))


def test_layer_norm(data, width):
    x, (weight, bias) = data.normal(5, width), data.normal(2, width)
    assert_matches(jk.layer_norm(x, weight, bias), native.paddle_layer_norm(x, weight, bias))


@pytest.mark.parametrize("kind", ["LSTMCtHt", "LSTMC1H1"])
def test_lstm_cell(data, width, kind):
    gates, c = data.normal(1, 4 * width), data.normal(1, width)
    h, _ = jk.lstm_cell(gates, c if kind == "LSTMCtHt" else None, gate_order="cifo")
    assert_matches(h, native.paddle_cell(kind, gates, c))


@pytest.mark.parametrize("kind", ["GRUH1", "GRUHtPart1", "GRUHtPart2"])
def test_gru_cell(data, width, kind):
    gates, h = data.normal(3 * width), data.normal(width)
    options = {"gate_order": "urc", "update_selects": "candidate", "reset_only": kind == "GRUHtPart1"}
    ours = jk.gru_cell(gates, None if kind == "GRUH1" else h, **options)
    assert_matches(ours, native.paddle_cell(kind, gates, h))


def test_crf_decode(data, width):
    emissions, transitions = data.normal(20, width), data.normal(width, width)
    assert_matches(jk.crf_decode(emissions, transitions), native.paddle_crf(emissions, transitions))


@pytest.mark.parametrize("rows", [None, np.array([4, 0, 3])])
def test_sgd(data, width, rows):
    param, grad = data.normal(6, width), data.normal(6 if rows is None else len(rows), width)
    ours = param.copy()
    jk.sgd(ours, grad, 0.1, rows)
    assert_matches(ours, native.paddle_sgd(param, grad, 0.1, rows))


@pytest.mark.parametrize(("name", "options"), [("adam", {}), ("adamw", {"weight_decay": 0.05})])
def test_adam(data, width, name, options):
    param, grad = data.normal(2, width)
    ours = param.copy()
    getattr(jk, name)(ours, grad, data.zeros(width), data.zeros(width), step=1, lr=0.1, **options)
    assert_matches(ours, native.paddle_adam(param, grad, 0.1, options.get("weight_decay", 0)))
