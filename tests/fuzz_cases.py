"""For each public function, a way to draw valid arguments. `fuzz` varies their layouts, and spoils them."""

import numpy as np

import jitkern as jk

CASES = {}


def case(*names):
    """Register a function that takes a `Draw` and the function's name, and returns (args, kwargs)."""
    return lambda draw: CASES.update(dict.fromkeys(names, draw)) or draw


@case(
    *"abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil copy cos cosh elu erf exp exp2 expm1 floor gelu "
    "hardsigmoid hardswish isfinite isinf isnan log log10 log1p log2 log_sigmoid logical_not mish negative "
    "reciprocal relu rint round rsqrt sigmoid sign signbit silu sin sinh softplus sqrt square stop_gradient "
    "tan tanh trunc".split()
)
def unary(d, name):
    options = {"relu": {"slope": 0.1}, "elu": {"alpha": 0.5}, "gelu": {"approximate": "tanh"}}.get(name, {})
    return [d.values(d.shape(0, 4))], d.some(**options)


@case(
    *"add arctan2 copysign divide equal floor_divide fmax fmin greater greater_equal hypot less less_equal "
    "logaddexp logical_and logical_or logical_xor maximum minimum multiply not_equal power remainder "
    "subtract".split()
)
def binary(d, name):
    shape = d.shape(0, 4)
    return [d.values(d.broadcastable(shape)), d.pick(d.values(d.broadcastable(shape)), 2, -0.5)], {}


@case("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
def bits(d, name):
    shape, dtype = d.shape(0, 3), d.pick("int32", "int64", "bool", "uint8")
    return [d.integers(shape, 100, dtype) for _ in range(1 if name == "invert" else 2)], {}


@case("where", "clip", "weighted_sum")
def ternary(d, name):
    shape = d.shape(0, 3)
    x, y = d.values(shape), d.values(d.broadcastable(shape))
    if name == "weighted_sum":
        return [[x, d.values(shape)], [0.5, -2.0]], {}
    return [d.integers(d.broadcastable(shape), 2, "bool"), x, y] if name == "where" else [x, -0.5, y], {}


@case("argmax", "argmin", "logsumexp", "max", "mean", "min", "norm", "prod", "std", "sum", "var")
def reduction(d, name):
    shape = d.shape(1, 4)
    several = tuple(axis for axis in range(len(shape)) if d.pick(True, False))
    axis = d.pick(None, d.axis(shape), *([] if name.startswith("arg") else [several]))
    x = d.values(shape)
    options = {"p": d.pick(1, 2, 3, np.inf)} if name == "norm" else {}
    return [(1 + x / 256).astype(x.dtype) if name == "prod" else x], d.some(
        axis=axis, keepdims=True, **options
    )


@case("softmax", "log_softmax")
def softmax(d, name):
    shape = d.shape(1, 4)
    return [d.values(shape)], d.some(axis=d.axis(shape))


@case("layer_norm", "rms_norm")
def row_norm(d, name):
    shape = d.shape(1, 3)
    bias = {"bias": d.values(shape[-1:])} if name == "layer_norm" else {}
    return [d.values(shape)], d.some(weight=d.values(shape[-1:]), return_stats=True, **bias) | {"eps": 0.01}


@case("batch_norm", "group_norm", "prelu", "channel_shuffle", "lrn", "to_blocked")
def per_channel(d, name):
    groups = d.size(4, low=1)
    x = d.image(groups * d.size(10, low=1))
    channel = lambda: d.values(x.shape[1:2])  # noqa: E731
    affine = d.some(weight=channel(), bias=channel(), return_stats=True) | {"eps": 0.01}
    return {
        "batch_norm": ([x, *d.pick([], [channel(), abs(channel())])], affine),
        "group_norm": ([x, groups], affine),
        "prelu": ([x, d.pick(channel(), 0.25)], {}),
        "channel_shuffle": ([x, groups], {}),
        "lrn": ([x, d.size(6, low=1)], d.some(alpha=0.1, beta=0.6, k=2.0, within_channel=True)),
        "to_blocked": ([x, d.pick(4, 8, 16)], {}),
    }[name]


@case("from_blocked")
def from_blocked(d, name):
    return [d.values((d.size(3), 2, d.size(9), d.size(9), 8)), d.size(16, low=9)], {}


@case("matmul", "gemm", "linear")
def product(d, name):
    m, n, k = d.size(), d.size(), d.size()
    if name == "matmul":
        batch = d.shape(0, 2, most=4)
        a, b = (*d.broadcastable(batch), m, k), (*d.broadcastable(batch), k, n)
        return [d.values(d.pick(a, a, (k,))), d.weight(d.pick(b, b, (k,)))], {}
    if name == "gemm":
        options = d.some(c=d.values(d.broadcastable((m, n))), alpha=0.5, beta=-2.0)
        return [d.values((m, k)), d.weight((k, n))], options
    rows = d.pick((m,), (), (3, m))
    options = d.some(bias=d.values((n,)), residual=d.values((*rows, n)), post=d.pick(jk.relu, jk.tanh))
    return [d.values((*rows, k)), d.weight((n, k))], options


def window(d, ndim):
    return [
        tuple(d.size(most, low=low) for _ in range(ndim)) for low, most in ((1, 3), (1, 3), (0, 2), (1, 2))
    ]


@case("conv", "conv_transpose")
def convolution(d, name):
    groups, inputs, outputs = d.pick((1, d.size(20, 1), d.size(40, 1)), (d.size(20, 1), 1, 1), (2, 3, 5))
    x = d.image(groups * inputs)
    size, stride, padding, dilation = window(d, x.ndim - 2)
    channels = (groups * outputs, inputs) if name == "conv" else (groups * inputs, outputs)
    options = d.some(stride=stride, padding=padding, dilation=dilation, post=jk.relu)
    options |= d.some(bias=d.values((groups * outputs,)))
    return [x, d.weight((*channels, *size))], options | {"groups": groups}


@case("max_pool", "avg_pool", "resample")
def pooling(d, name):
    x = d.image(d.size(40, low=1))
    size, stride, _, dilation = window(d, x.ndim - 2)
    if name == "resample":
        options = d.pick({}, {"mode": "linear"}, {"mode": "linear", "align_corners": True})
        return [x, tuple(d.size(12, low=1) for _ in size)], options
    own = {"dilation": dilation} if name == "max_pool" else {"count_include_pad": False}
    return [x, size], d.some(stride=stride, padding=tuple(n // 2 for n in size), ceil_mode=True, **own)


@case("attention")
def attention(d, name):
    batch, heads, queries, keys, depth = d.size(2), d.size(3, low=1), d.size(), d.size(), d.size(40, low=1)
    q = d.values((batch, heads * d.pick(1, 2), queries, depth))
    k, v = (d.values((batch, heads, keys, width)) for width in (depth, d.pick(depth, 7)))
    mask = d.pick(d.integers((queries, keys), 3, "bool"), d.values((batch, 1, 1, keys)))
    return [q, k, v], d.some(mask=mask, causal=d.pick(True, "bottom_right"), scale=0.2)


@case("lstm", "gru", "rnn")
def recurrent(d, name):
    steps, batch, inputs, hidden = d.size(5), d.size(9), d.size(20, low=1), d.size(40, low=1)
    width = {"lstm": 4, "gru": 3, "rnn": 1}[name] * hidden
    own = {
        "lstm": {"bias": d.values((width,)), "c0": d.values((batch, hidden))},
        "gru": {"b_ih": d.values((width,)), "b_hh": d.values((width,)), "linear_before_reset": False},
        "rnn": {"bias": d.values((width,))},
    }[name]
    options = d.some(
        h0=d.values((batch, hidden)), lengths=d.integers((batch,), steps + 1), reverse=True, **own
    )
    return [d.values((steps, batch, inputs)), d.weight((width, inputs)), d.weight((width, hidden))], options


@case("lstm_cell", "gru_cell")
def cell(d, name):
    batch, hidden = d.size(9), d.size(low=1)
    gates = d.values((batch, hidden * (4 if name == "lstm_cell" else 3)))
    return [gates, *d.pick([], [d.values((batch, hidden))])], {}


@case("reorder", "broadcast_to", "concat", "pad")
def movement(d, name):
    shape = d.shape(1, 4)
    x, axis = d.values(shape), d.axis(shape)
    other = d.values([d.size(9) if i == axis % len(shape) else size for i, size in enumerate(shape)])
    return {
        "reorder": ([x], d.some(dtype=d.pick("float64", "float16", "int8"), order="F")),
        "broadcast_to": ([d.values(d.broadcastable(shape)), shape], {}),
        "concat": ([[x, other, x], axis], {}),
        "pad": ([x, [(d.size(3), d.size(3)) for _ in shape]], d.some(value=3)),
    }[name]


@case("seq_pool", "embedding", "embedding_bag")
def bags(d, name):
    table, mode = d.values((d.size(low=1), d.size())), d.pick("sum", "mean", "sqrt", "max")
    indices = d.integers((d.size(),), len(table))
    if name == "seq_pool":
        return [table], d.some(offsets=d.offsets(len(table)), mode=mode)
    if name == "embedding":
        return [table, d.pick(indices, d.integers(d.shape(0, 2), len(table)))], {}
    options = d.pick({"mode": mode}, {"weights": d.values(indices.shape)}) | d.some(padding_idx=0)
    return [table, indices, d.offsets(len(indices))], options


@case("sgd", "adam", "adamw")
def optimizer(d, name):
    shape = (d.size(low=1), d.size())
    sparse = d.some(rows=d.integers((d.size(),), shape[0]))
    grad = d.values((len(sparse["rows"]), shape[1]) if sparse else shape)
    if name == "sgd":
        return [d.values(shape), grad, 0.1], sparse
    options = d.some(v_max=abs(d.values(shape)), lr=0.1) | sparse | {"step": d.size(low=1), "eps": 0.01}
    return [d.values(shape), grad, d.values(shape), abs(d.values(shape))], options


@case("crf_decode")
def crf(d, name):
    steps, tags = d.size(), d.size(40, low=1)
    scores = lambda *shape: d.integers(shape, 9, d.dtype)  # noqa: E731  # whole numbers, so that ties are exact
    options = d.some(start=scores(tags), end=scores(tags), offsets=d.offsets(steps))
    return [scores(steps, tags), scores(tags, tags)], options
