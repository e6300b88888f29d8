"""Whole training steps: forward, backward and the update."""

from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Shape, Work

RATE = 1e-3
Model = Callable[[Any, Any, Any], Any]  # (operations, parameters, input) -> logits


def torch_operations(torch: Any) -> Any:
    """PyTorch's layers under jitkern's names, so that one definition of a model serves both."""
    functional = torch.nn.functional

    def lstm(x: Any, w_ih: Any, w_hh: Any, bias: Any) -> Any:
        state = x.new_zeros(1, x.shape[1], w_hh.shape[1])
        weights = [w_ih, w_hh, bias, torch.zeros_like(bias)]
        y, h, c = torch.lstm(x, (state, state), weights, True, 1, 0.0, True, False, False)
        return y, h[0], c[0]

    def gru(x: Any, *weights: Any) -> Any:
        state = x.new_zeros(1, x.shape[1], weights[1].shape[1])
        y, h = torch.gru(x, state, weights, True, 1, 0.0, True, False, False)
        return y, h[0]

    return SimpleNamespace(
        **{name: getattr(functional, name) for name in ("relu", "gelu", "linear")},
        lstm=lstm,
        gru=gru,
        conv=functional.conv2d,
        max_pool=functional.max_pool2d,
        attention=lambda *qkv, causal: functional.scaled_dot_product_attention(*qkv, is_causal=causal),
        layer_norm=lambda x, weight: functional.layer_norm(x, weight.shape, weight),
        batch_norm=lambda x, weight: functional.batch_norm(x, None, None, weight, training=True),
        embedding_bag=lambda table, indices, mode: functional.embedding_bag(indices, table, mode=mode),
    )


def torch_step(loss_of: Callable[[Any], Any], optimizer: Any) -> Call:
    """A step whose checked result is the next step's loss, which depends on the gradients and the update."""
    torch = peers.load_torch()

    def step() -> Any:
        with torch.enable_grad():
            loss = loss_of(torch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Call(step).giving(lambda _: step())


def train(data: Data, model: Model, params: list[Array], x: Array, flops: float = 0) -> Work:
    """Adam on the cross-entropy of a model whose last parameter is the bias of its logits."""
    batch = x.shape[1] if x.ndim == 3 else len(x)  # Sequences have their steps first.
    labels = data.rng.integers(len(params[-1]), size=batch)

    def loss_of(params: Any, x: Any, targets: Any) -> Any:
        return -jk.log_softmax(model(jk, params, x))[np.arange(batch), targets].mean()

    def step(params: Any, moments: Any, x: Any, targets: Any, number: Any) -> Any:
        loss, gradients = jk.value_and_grad(loss_of)(params, x, targets)
        for param, gradient, (m, v) in zip(params, gradients, moments, strict=True):
            jk.adam(param, gradient, m, v, step=number, lr=RATE)
        return loss

    def ours() -> Call:
        moments = [(data.zeros(*param.shape), data.zeros(*param.shape)) for param in params]
        state = [data.copy(param) for param in params], moments, x, labels
        compiled = jk.jit(step)
        return Call(compiled, *state, 1).giving(lambda _: compiled(*state, 2))

    def in_torch() -> Call:
        weights = [peers.tensors(data.copy(param)).requires_grad_() for param in params]
        inputs, targets = peers.tensors([x, labels])
        operations = torch_operations(peers.load_torch())
        return torch_step(
            lambda torch: torch.nn.functional.cross_entropy(model(operations, weights, inputs), targets),
            peers.load_torch().optim.Adam(weights, RATE, fused=True),
        )

    return Work(ours, [Entry("torch", in_torch)], flops)


def mlp(data: Data, batch: int, widths: Shape) -> Work:
    """A perceptron."""

    def model(ops: Any, params: Any, x: Any) -> Any:
        for index in range(0, len(params) - 2, 2):
            x = ops.relu(ops.linear(x, *params[index : index + 2]))
        return ops.linear(x, *params[-2:])

    params = [array for k, n in pairwise(widths) for array in (data.weight(n, k), data.zeros(n))]
    # Three products a layer, but the first layer's input needs no gradient.
    flops = 2 * batch * (3 * sum(w.size for w in params[::2]) - params[0].size)
    return train(data, model, params, data.normal(batch, widths[0]), flops)


def cnn(data: Data, shape: Shape) -> Work:
    """Two convolutions, pooling and a classifier."""

    def model(ops: Any, params: Any, x: Any) -> Any:
        x = ops.relu(ops.conv(x, *params[:2], padding=1))
        x = ops.max_pool(ops.relu(ops.conv(x, *params[2:4], padding=1)), 2)
        return ops.linear(x.reshape(shape[0], -1), *params[4:])

    shapes = (16, shape[1], 3, 3), (32, 16, 3, 3), (10, 32 * (shape[2] // 2) * (shape[3] // 2))
    params = [array for weight in shapes for array in (data.weight(*weight), data.zeros(weight[0]))]
    return train(data, model, params, data.normal(*shape))


def mobilenet(data: Data, shape: Shape, last: bool = False) -> Work:
    """An inverted residual block, with batch statistics, and a classifier."""
    channels, wide = shape[1], 4 * shape[1]

    def model(ops: Any, params: Any, x: Any) -> Any:
        y = ops.relu(ops.batch_norm(ops.conv(x, params[0]), weight=params[1]))
        y = ops.relu(ops.batch_norm(ops.conv(y, params[2], padding=1, groups=wide), weight=params[3]))
        return ops.linear((ops.conv(y, params[4]) + x).mean((2, 3)), *params[5:])

    params = [data.weight(wide, channels, 1, 1), data.normal(wide), data.weight(wide, 1, 3, 3)]
    params += [
        data.normal(wide),
        data.weight(channels, wide, 1, 1),
        data.weight(10, channels),
        data.zeros(10),
    ]
    return train(data, model, params, data.image(shape, last))


def transformer(data: Data, shape: Shape, heads: int) -> Work:
    """A causal block on (tokens, batch, width), and a classifier."""
    tokens, batch, width = shape

    def model(ops: Any, params: Any, x: Any) -> Any:
        x = x.swapaxes(0, 1)
        qkv = ops.linear(ops.layer_norm(x, params[0]), params[1]).reshape(batch, tokens, 3, heads, -1)
        context = ops.attention(*(qkv[:, :, part].swapaxes(1, 2) for part in range(3)), causal=True)
        x = x + ops.linear(context.swapaxes(1, 2).reshape(x.shape), params[2])
        x = x + ops.linear(ops.gelu(ops.linear(ops.layer_norm(x, params[3]), params[4])), params[5])
        return ops.linear(x.mean(1), *params[6:])

    params = [
        data.normal(width),
        data.weight(3 * width, width),
        data.weight(width, width),
        data.normal(width),
    ]
    params += [data.weight(4 * width, width), data.weight(width, 4 * width), data.weight(10, width)]
    return train(data, model, [*params, data.zeros(10)], data.normal(*shape))


def recurrent(data: Data, kind: str, shape: Shape, hidden: int) -> Work:
    """A classifier on the last state of an LSTM or a GRU."""

    def model(ops: Any, params: Any, x: Any) -> Any:
        return ops.linear(getattr(ops, kind)(x, *params[:-2])[1], *params[-2:])

    gates, biases = (4 * hidden, 1) if kind == "lstm" else (3 * hidden, 2)
    cell = [data.weight(gates, shape[2]), data.weight(gates, hidden), *data.zeros(biases, gates)]
    return train(data, model, [*cell, data.weight(10, hidden), data.zeros(10)], data.normal(*shape))


def bag_of_words(data: Data, table_shape: Shape, texts: Shape) -> Work:
    """A classifier on the mean of each text's embeddings. Both sides update the whole table."""

    def model(ops: Any, params: Any, x: Any) -> Any:
        return ops.linear(ops.embedding_bag(params[0], x, mode="mean"), *params[1:])

    params = [data.normal(*table_shape), data.weight(4, table_shape[1]), data.zeros(4)]
    return train(data, model, params, data.rng.integers(table_shape[0], size=texts))


def sparse_bag_of_words(data: Data, table_shape: Shape, texts: Shape) -> Work:
    """A regression on the sum of each text's embeddings. Both sides update only the rows that were used."""
    table, indices = data.normal(*table_shape), data.rng.integers(table_shape[0], size=texts)
    targets = data.normal(texts[0], table_shape[1])
    eps = 1e-20  # Negligible, since SparseAdam adds it before the bias correction, and Adam after.

    def loss_of(table: Any, indices: Any, targets: Any) -> Any:
        return ((jk.embedding_bag(table, indices) - targets) ** 2).mean()

    @jk.jit
    def step(table: Any, m: Any, v: Any, indices: Any, targets: Any, number: Any) -> Any:
        loss, gradient = jk.value_and_grad(loss_of, sparse=True)(table, indices, targets)
        jk.adam(table, gradient.values, m, v, step=number, lr=RATE, eps=eps, rows=gradient.rows)
        return loss

    def ours() -> Call:
        state = data.copy(table), data.zeros(*table_shape), data.zeros(*table_shape), indices, targets
        return Call(step, *state, 1).giving(lambda _: step(*state, 2))

    def in_torch() -> Call:
        weight, (ids, wanted) = peers.tensors(data.copy(table)), peers.tensors([indices, targets])
        functional = peers.load_torch().nn.functional
        return torch_step(
            lambda _: functional.mse_loss(
                functional.embedding_bag(ids, weight, mode="sum", sparse=True), wanted
            ),
            peers.load_torch().optim.SparseAdam([weight.requires_grad_()], RATE, eps=eps),
        )

    return Work(ours, [Entry("torch", in_torch)])


NAMED = [
    Case(sparse_bag_of_words, (200_000, 32), (64, 30)),
    Case(bag_of_words, (5000, 32), (64, 30)),
    Case(mlp, 32, (64, 64, 10)),
    Case(mlp, 64, (784, 128, 64, 10)),
    Case(mlp, 512, (1024, 1024, 1024, 10), label="large"),
    Case(cnn, (32, 1, 8, 8)),
    Case(cnn, (16, 3, 32, 32)),
    Case(mobilenet, (8, 16, 28, 28)),
    Case(transformer, (64, 8, 128), 4),
    Case(recurrent, "lstm", (20, 16, 32), 64),
]


def draw(draw: Draw) -> Case:
    """Any of the models, in any shape."""
    batch, steps, side, heads = draw.size(2, 32), draw.size(4, 100), draw.size(6, 40), draw.size(1, 6)
    table, texts = (draw.size(100, 100_000), draw.size(4, 128)), (draw.size(4, 200), steps)
    return draw.pick(
        Case(mlp, draw.size(4, 200), (*(draw.size(8, 500) for _ in range(3)), draw.size(2, 20))),
        Case(cnn, (batch, draw.size(1, 8), side, side)),
        Case(mobilenet, (batch, draw.size(4, 32), side, side), last=draw.flag()),
        Case(transformer, (steps, batch, heads * draw.pick(8, 16, 32, 48)), heads),
        Case(recurrent, draw.pick("lstm", "gru"), (steps, batch, draw.size(4, 128)), draw.size(8, 200)),
        Case(draw.pick(bag_of_words, sparse_bag_of_words), table, texts),
    )
