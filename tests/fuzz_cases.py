"""For each public function, a way to draw valid arguments. `fuzz` varies their layouts, and spoils them."""

import numpy as np

import jitkern as jk

CASES = {}
IN_PLACE = ("sgd", "adam", "adamw")


def case(names):
    """Register a function that takes a `Draw` and the function's name, and returns (args, kwargs)."""
    return lambda draw: CASES.update(dict.fromkeys(names.split(), draw)) or draw


@case(" ".join(sorted({*jk.Eltwise.functions, "copy", "stop_gradient"} - {"clip", "invert"})))
def unary(d, name):
    options = {"relu": {"slope": 0.1}, "elu": {"alpha": 0.5}, "gelu": {"approximate": "tanh"}}.get(name, {})
    x = d.values(d.shape(0, 4))
    if d.chance(0.3) and x.dtype.kind == "f":  # in the domain, as one NaN in a loss hides its gradient
        x = np.asarray(np.tanh(abs(x.astype(float))) * 0.8 + (1.1 if name == "arccosh" else 0.1), x.dtype)
    return [x], d.some(**options)


@case(" ".join(name for name in jk.Binary.functions if "bitwise" not in name and "shift" not in name))
def binary(d, name):
    shape = d.shape(0, 4)
    x, y = d.values(d.broadcastable(shape)), d.values(d.broadcastable(shape))
    whole = d.integers(d.broadcastable(shape), 5, d.pick("int8", "uint8", "int16", "int64", "bool"))
    x = d.pick(x, x, x, x, d.integers(shape, 100, d.pick("int8", "int32", "int64")))
    return [x, d.pick(y, y, y, whole, 2, 5, -0.5, np.float32(3))][:: d.pick(1, 1, -1)], {}


@case("bitwise_and bitwise_or bitwise_xor left_shift right_shift invert where clip weighted_sum")
def other_maps(d, name):
    shape, dtype = d.shape(0, 3), d.pick("int32", "int64", "bool", "uint8")
    x, y = d.values(shape), d.values(d.broadcastable(shape))
    bits = [d.integers(shape, 100, dtype) for _ in range(1 if name == "invert" else 2)]
    return {
        "weighted_sum": [[x, d.values(shape), y], [0.5, -2.0, 3]],
        "where": [d.integers(d.broadcastable(shape), 2, "bool"), x, y],
        "clip": [x, -0.5, y],
    }.get(name, bits), {}


@case("argmax argmin logsumexp max mean min norm prod std sum var")
def reduction(d, name):
    shape = d.shape(1, 4)
    several = tuple(axis for axis in range(len(shape)) if d.chance(0.5))
    axis = d.pick(None, d.axis(shape), *([] if name.startswith("arg") else [several]))
    x = d.values(shape)
    if name == "prod":  # a long product gathers an error for each factor
        x = np.where(d.integers(shape, 1 + x.size // 100, "bool"), 1, 1 + x / 16).astype(x.dtype)
    options = {"p": d.pick(1, 2, 3, np.inf)} if name == "norm" else {}
    return [x], d.some(keepdims=True, **options) | {"axis": axis}


@case("softmax log_softmax")
def softmax(d, name):
    shape = d.shape(1, 4)
    return [d.values(shape)], d.some(axis=d.axis(shape))


@case("layer_norm rms_norm")
def row_norm(d, name):
    shape = d.shape(1, 3)
    bias = {"bias": d.values(shape[-1:])} if name == "layer_norm" else {}
    return [d.values(shape)], d.some(weight=d.values(shape[-1:]), return_stats=True, **bias) | {"eps": 0.01}


@case("batch_norm group_norm prelu channel_shuffle lrn")
def per_channel(d, name):
    groups = d.count(1, 4)
    x = d.image(groups * d.size(10, low=1))
    channel = lambda: d.values(x.shape[1:2])  # noqa: E731
    affine = d.some(weight=channel(), bias=channel(), return_stats=True) | {"eps": 0.01}
    return {
        "batch_norm": ([x, *d.pick([], [channel(), abs(channel())])], affine),
        "group_norm": ([x, groups], affine),
        "prelu": ([x, d.pick(channel(), 0.25)], {}),
        "channel_shuffle": ([x, groups], {}),
        "lrn": ([x, d.count(1, 6)], d.some(alpha=0.1, beta=0.6, k=2.0, within_channel=True)),
    }[name]


@case("matmul gemm")
def product(d, name):
    m, n, k = d.size(), d.size(), d.size()
    if name == "gemm":
        options = d.some(c=d.values(d.broadcastable((m, n))), alpha=0.5, beta=-2.0)
        return [d.values((m, k)), d.weight((k, n))], options
    batch = d.shape(0, 2, most=4)
    a, b = (*d.broadcastable(batch), m, k), (*d.broadcastable(batch), k, n)
    a, b = d.pick(a, a, a, (k,)), d.pick(b, b, b, (k,))
    whole = [d.integers(a, 256, d.pick("uint8", "int8")), d.integers(b, 256, "int8")]
    whole = d.pick(whole, [d.integers(x, 100, d.pick("int64", "int32", "uint8", "bool")) for x in (a, b)])
    return d.pick(*[[d.values(a), d.weight(b)]] * 4, [d.weight(a), d.values(b)], whole), {}


@case("linear quantized_matmul")
def layer(d, name):
    m, n, k = d.size(), d.size(), d.size()
    if name == "quantized_matmul":
        d.precisions.add("float32")  # in which scales are applied
        a, b = d.integers((m, k), 256, d.pick("uint8", "int8")), d.integers((k, n), 256, "int8")
        options = d.some(a_zero_point=d.pick(3, d.integers((m, 1), 9)), b_zero_point=d.integers((n,), 9))
        options |= d.some(a_scale=d.pick(0.5, d.values((m, 1))), b_scale=d.pick(0.5, d.values((n,))))
        return [a, d.pick(b, jk.constant(b))], options
    rows = d.pick((m,), (m,), (), (3, m))
    options = d.some(bias=d.values((n,)), residual=d.values((*rows, n)), post=d.pick(jk.relu, jk.gelu))
    return [d.values((*rows, k)), d.weight((n, k))], options


def window(d, ndim):
    """Return a size, a stride and a dilation."""
    square = [(d.pick(1, 3, 3, 5),) * ndim, (d.pick(1, 1, 2),) * ndim, (1,) * ndim]
    return d.pick(square, [tuple(d.count(1, most) for _ in range(ndim)) for most in (4, 3, 2)])


def convolution(d, name):
    dense, depthwise = (1, d.size(40, 1), d.size(70, 1)), (d.size(40, 1), 1, d.pick(1, 1, 2))
    grouped, few_outputs = (d.count(2, 4), d.count(1, 9), d.count(1, 20)), (1, d.count(16, 90), d.count(1, 5))
    groups, inputs, outputs = d.pick(dense, dense, depthwise, grouped, few_outputs)
    x = d.image(groups * inputs)
    size, stride, dilation = window(d, x.ndim - 2)
    pairs = tuple((d.count(0, 3), d.count(0, 3)) for _ in size)
    padding = d.pick(tuple(n // 2 for n in size), pairs, "same")
    channels = (groups * outputs, inputs) if name == "conv" else (groups * inputs, outputs)
    options = d.some(stride=stride, dilation=dilation, post=jk.relu, bias=d.values((groups * outputs,)))
    if name == "conv_transpose" and "stride" in options:
        options |= d.some(output_padding=tuple(d.count(0, step - 1) for step in stride))
    elif name == "conv" and padding == "same" and "stride" not in options:
        options |= d.some(residual=d.values((len(x), groups * outputs, *x.shape[2:])))
    d.afford(x.size * outputs * np.prod(size))
    return [x, d.weight((*channels, *size))], options | {"groups": groups, "padding": padding}


case("conv")(convolution)


@case("conv_transpose quantized_conv")
def other_convolutions(d, name):
    if name == "conv_transpose":
        return convolution(d, name)
    (x, weight), options = convolution(d, "conv")
    d.precisions.add("float32")  # in which scales are applied
    x, weight = d.integers(x.shape, 256, d.pick("uint8", "int8")), d.integers(weight.shape, 256, "int8")
    options |= d.some(
        x_scale=0.01, weight_scale=d.values(weight.shape[:1]), x_zero_point=3, weight_zero_point=2
    )
    return [x, d.pick(weight, jk.constant(weight))], options


@case("max_pool avg_pool resample")
def pooling(d, name):
    x = d.image(d.size(40, low=1))
    size, stride, dilation = window(d, x.ndim - 2)
    if name == "resample":
        options = d.pick({}, {"mode": "linear"}, {"mode": "linear", "align_corners": True})
        return [x, tuple(d.size(12, low=1) for _ in size)], options
    own = {"dilation": dilation} if name == "max_pool" else {"count_include_pad": False}
    return [x, size], d.some(stride=stride, padding=tuple(n // 2 for n in size), ceil_mode=True, **own)


@case("attention")
def attention(d, name):
    batch, heads, queries, keys, depth = d.size(2), d.size(3, low=1), d.size(), d.size(), d.size(40, low=1)
    heads, queries = (4 * heads, 1) if d.chance(0.2) else (heads, queries)  # a decoding step
    q = d.values((batch, heads * d.pick(1, 2), queries, depth), scale=1.0)
    k, v = (d.values((batch, heads, keys, width), scale=1.0) for width in (depth, d.pick(depth, 7)))
    mask = d.pick(d.integers((queries, keys), 3, "bool"), d.values((batch, 1, 1, keys)))
    mask = d.pick(mask, mask, np.arange(keys) < d.integers((batch, 1, d.pick(1, queries), 1), keys + 1))
    d.afford(q.size * keys * 4)
    return [q, k, v], d.some(mask=mask, causal=d.pick(True, "bottom_right"), scale=0.2)


@case("lstm gru rnn")
def recurrent(d, name):
    steps, batch, inputs, hidden = d.size(5), d.size(9), d.size(20, low=1), d.size(70, low=1)
    width = {"lstm": 4, "gru": 3, "rnn": 1}[name] * hidden
    weight = lambda *shape: d.weight(shape, scale=0.5 / shape[1] ** 0.5)  # noqa: E731  # so errors do not grow
    own = {"bias": d.values((width,))}
    state = d.size(20, low=1) if name == "lstm" and d.chance(0.3) else hidden
    if name == "lstm":
        own |= {"c0": d.values((batch, hidden)), "peephole": d.values((3, hidden), 0.2), "gate_order": "cifo"}
    if name == "gru":
        own = {"b_ih": own["bias"], "b_hh": d.values((width,)), "linear_before_reset": False}
        own |= {"gate_order": d.pick("urc", "ucr", "cru")}
        own |= {"update_selects": "candidate", "attention": d.values((steps, batch), 0.2)}
    options = d.some(
        h0=d.values((batch, state)), lengths=d.integers((batch,), steps + 1), reverse=True, **own
    )
    if state != hidden:
        options["projection"] = weight(state, hidden)
    d.afford(steps * batch * width * (inputs + hidden))
    return [d.values((steps, batch, inputs)), weight(width, inputs), weight(width, state)], options


@case("lstm_cell gru_cell to_blocked from_blocked crf_decode")
def others(d, name):
    rows, width = d.size(), d.size(40, low=1)
    if name == "to_blocked":
        return [d.image(width), d.pick(4, 8, 16)], {}
    if name == "from_blocked":
        return [d.values((d.size(3), 2, d.size(9), d.size(9), 8)), d.count(9, 16)], {}
    if name == "crf_decode":
        scores = lambda *shape: d.integers(shape, 9, d.dtype)  # noqa: E731  # whole, so that ties are exact
        d.afford(rows * width**2 * 10)
        options = d.some(start=scores(width), end=scores(width), offsets=d.offsets(rows))
        return [scores(rows, width), scores(width, width)], options
    gates = d.values((rows, width * (4 if name == "lstm_cell" else 3)))
    own = {"peephole": d.values((3, width))} if name == "lstm_cell" else {"recurrent": d.values(gates.shape)}
    return [gates, *d.pick([], [d.values((rows, width))])], d.some(**own)


@case("reorder broadcast_to concat pad")
def movement(d, name):
    shape = d.shape(1, 4)
    x, axis, length = d.values(shape), d.axis(shape), d.size(9)
    other = d.values([length if i == axis % len(shape) else size for i, size in enumerate(shape)])
    dtype = d.pick("float64", "float32", "float16", "bfloat16", "int8", "uint8", "int32")
    return {
        "reorder": ([x], d.some(dtype=dtype, order=d.pick("F", "channels_last"))),
        "broadcast_to": ([d.values(d.broadcastable(shape)), shape], {}),
        "concat": ([[x, other, x], axis], {}),
        "pad": ([x, [(d.count(0, 3), d.count(0, 3)) for _ in shape]], d.some(value=3)),
    }[name]


@case("seq_pool embedding embedding_bag")
def bags(d, name):
    table, mode = d.weight((d.size(low=1), d.size()), 2.0), d.pick("sum", "mean", "sqrt", "max")
    rows, indices = table.shape[0], d.integers((d.size(),), table.shape[0])
    if name == "seq_pool":
        return [table], d.some(offsets=d.offsets(rows), mode=mode)
    if name == "embedding":
        return [table, d.pick(indices, d.integers(d.shape(0, 2, most=20), rows))], {}
    bags = d.pick(*[[indices, d.offsets(len(indices))]] * 2, [d.integers((d.size(), d.size(9)), rows)])
    options = d.pick({"mode": mode}, {"weights": d.values(bags[0].shape)}) | d.some(padding_idx=0)
    return [table, *bags], options


@case("sgd adam adamw")
def optimizer(d, name):
    shape = (d.size(low=1), d.size())
    sparse = d.some(rows=d.integers((d.size(),), shape[0]))
    grad = d.values((len(sparse["rows"]), shape[1]) if sparse else shape)
    if name == "sgd":
        return [d.values(shape), grad, 0.1], sparse
    options = d.some(v_max=abs(d.values(shape)), lr=0.1) | sparse | {"step": d.size(low=1), "eps": 0.01}
    return [d.values(shape), grad, d.values(shape), abs(d.values(shape))], options


ONE_OF_EACH_KIND = sorted({draw: name for name, draw in CASES.items()}.values())
