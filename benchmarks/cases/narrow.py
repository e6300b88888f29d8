"""Weights and tables in bfloat16, float16 and int8, against peers in the same precision.

The first peer of each case works in float32: it gives the expected result, and the time to improve on.
"""

from functools import partial
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Shape, Work
from benchmarks.peers.graphs import Graph, onnx

DTYPES = ("float32",)
TOLERANCE = 5e-2
ARITHMETIC = {"float16": "float32", "bfloat16": "bfloat16", "int8": "int8"}


def quantized(w: Array) -> tuple[Array, Array]:
    """Weights as int8, and the scale of each row."""
    scales = abs(w).max(1) / 127
    return np.rint(w / scales[:, None]).astype(np.int8), scales


def torch_bfloat16(name: str, *arrays: Array, **options: Any) -> Entry:
    """A PyTorch call on tensors converted beforehand."""
    return Entry(
        "torch", lambda: peers.torch_call(name, *(peers.tensors(x).bfloat16() for x in arrays), **options)
    )


def int8_peers(x: Array, w: Array, b: Array) -> list[Entry]:
    """Linear layers that quantize their input on each call."""

    def in_torch() -> Call:
        torch = peers.load_torch()
        scales = peers.tensors(quantized(w)[1]).double()
        weight = torch.quantize_per_channel(
            peers.tensors(w), scales, torch.zeros(len(w)).long(), 0, torch.qint8
        )
        packed = torch.ops.quantized.linear_prepack(weight, peers.tensors(b))
        return peers.torch_call("ops.quantized.linear_dynamic", x, packed, False)

    values, scales = quantized(w)
    constants = {"w": values.T.copy(), "scales": scales, "b": b}
    dynamic = Graph('y = com.microsoft.DynamicQuantizeMatMul(x, w, scales, "", b)', {"x": x}, **constants)
    # OpenVINO takes its int8 path when the input's scale is fixed, which spares it a pass.
    nodes = """xq = QuantizeLinear(x, step, zero) xd = DequantizeLinear(xq, step, zero)
        wd = DequantizeLinear<axis=1>(w, scales) z = MatMul(xd, wd) y = Add(z, b)"""
    static = Graph(nodes, {"x": x}, step=abs(x).max() / 127, zero=np.uint8(128), **constants)
    return [
        Entry("torch", in_torch),
        Entry("onnxruntime", dynamic.onnxruntime),
        Entry("openvino", static.openvino),
    ]


def linear(data: Data, dtype: str, mnk: tuple[int, int, int]) -> Work:
    """A layer with narrow weights, and float32 input and output."""
    m, n, k = mnk
    x, w, b = data.normal(m, k), data.weight(n, k), data.normal(n)
    rivals = [peers.numpy(lambda: x @ w.T + b)]
    if dtype == "int8":
        rivals += int8_peers(x, w, b)
    elif dtype == "bfloat16":
        graph = Graph("y = Gemm<transB=1>(x, w, b)", {"x": x}, w=w, b=b)
        rivals += [
            torch_bfloat16("nn.functional.linear", x, w, b),
            Entry("openvino", partial(graph.openvino, "bf16")),
        ]
    return Work(
        lambda: Call(jk.linear, x, jk.constant(w, dtype=dtype), jk.constant(b)),
        rivals,
        flops=2 * m * n * k,
        read=x.nbytes + w.size * (1 if dtype == "int8" else 2),
        tolerance=TOLERANCE,
        arithmetic=ARITHMETIC[dtype],
    )


def conv(data: Data, dtype: str, shape: Shape, out: int, size: int) -> Work:
    """A channels-last convolution with narrow weights."""
    x, w = data.image(shape, last=True), data.weight(out, shape[1], size, size)
    layer = f"y = Conv<pads={[size // 2] * 4}>"
    rivals = [peers.torch("conv2d", x, w, padding=size // 2)]
    if dtype == "int8":
        values, scales = quantized(w.reshape(out, -1))
        nodes = f"""xq = QuantizeLinear(x, step, zero) xd = DequantizeLinear(xq, step, zero)
            wd = DequantizeLinear<axis=0>(w, scales) {layer}(xd, wd)"""
        constants = {"w": values.reshape(w.shape), "scales": scales, "step": abs(x).max() / 127}
        rivals += onnx(nodes, {"x": x}, zero=np.uint8(128), **constants)
    else:
        graph = Graph(f"{layer}(x, w)", {"x": x}, w=w)
        rivals += [
            torch_bfloat16("conv2d", x, w, padding=size // 2),
            Entry("openvino", partial(graph.openvino, "bf16")),
        ]
    return Work(
        lambda: Call(jk.conv, x, jk.constant(w, dtype=dtype), padding=size // 2),
        rivals,
        flops=2 * w.size * x.size // shape[1],
        tolerance=TOLERANCE,
        arithmetic=dtype,
    )


def halves(data: Data, dtype: str, mnk: tuple[int, int, int]) -> Work:
    """A product of plain 16-bit arrays."""
    m, n, k = mnk
    a, b = data.normal(m, k), data.normal(k, n)

    def in_torch() -> Call:
        narrow = getattr(peers.load_torch(), dtype)
        return peers.torch_call("mm", *(peers.tensors(x).to(narrow) for x in (a, b)))

    return Work(
        lambda: Call(jk.matmul, *(jk.reorder(x, dtype=dtype) for x in (a, b))),
        [peers.numpy(np.dot, a, b), Entry("torch", in_torch)],
        flops=2 * m * n * k,
        tolerance=TOLERANCE,
        arithmetic=ARITHMETIC[dtype],
    )


def integer_matmul(data: Data, mnk: tuple[int, int, int], plain: bool = False, scaled: bool = False) -> Work:
    """uint8 by int8, which is a constant unless `plain`: exactly, or with a scale and a zero point."""
    m, n, k = mnk
    a, b = data.rng.integers(256, size=(m, k), dtype=np.uint8), data.rng.integers(-128, 128, (k, n), np.int8)
    inputs, constants = ({"a": a, "b": b}, {}) if plain else ({"a": a}, {"b": b})
    function, options, node, wide = jk.matmul, (), "y = MatMulInteger(a, b)", a.astype(np.float64)
    if scaled:
        function, options, wide = jk.quantized_matmul, (0.5, 0.5, 3), (wide - 3) / 4
        node = "y = com.microsoft.MatMulIntegerToFloat(a, b, scale, scale, zero)"
        constants |= {"scale": np.float32(0.5), "zero": np.uint8(3)}
    runtimes = onnx(node, inputs, **constants)[: 1 if scaled else 2]
    return Work(
        lambda: Call(function, a, b if plain else jk.constant(b), *options),
        [peers.numpy(np.dot, wide, b.astype(np.float64)), *runtimes],
        flops=2 * m * n * k,
        tolerance=1e-6 if scaled else 1e-12,
        arithmetic="int8",
    )


def bags(data: Data, dtype: str, table_shape: Shape, count: int) -> Work:
    """Sums of about 40 rows of a narrow table."""
    table, offsets = data.normal(*table_shape), data.offsets(count, 40)
    indices, starts = data.rng.integers(len(table), size=offsets[-1]), offsets[:-1]

    def in_torch() -> Call:
        if dtype == "int8":
            packed = peers.load_torch().ops.quantized.embedding_bag_byte_prepack(peers.tensors(table))
            return peers.torch_call(
                "ops.quantized.embedding_bag_byte_rowwise_offsets", packed, indices, starts
            )
        narrow = peers.tensors(table).to(getattr(peers.load_torch(), dtype))
        return peers.torch_call("embedding_bag", narrow, indices, starts)

    return Work(
        lambda: Call(jk.embedding_bag, jk.constant(table, dtype=dtype), indices, offsets),
        [peers.torch("embedding_bag", table, indices, starts), Entry("torch", in_torch)],
        read=len(np.unique(indices)) * table_shape[1] * (1 if dtype == "int8" else 2),
        tolerance=TOLERANCE,
    )


def lstm(data: Data, dtype: str, shape: Shape, hidden: int) -> Work:
    """An LSTM with narrow weights."""
    x, w_ih, w_hh = data.normal(*shape), data.weight(4 * hidden, shape[2]), data.weight(4 * hidden, hidden)
    state, settings = data.zeros(1, shape[1], hidden), (False, 1, 0.0, False, False, False)
    return Work(
        lambda: Call(jk.lstm, x, jk.constant(w_ih, dtype), jk.constant(w_hh, dtype)),
        [peers.torch("lstm", x, [state, state], [w_ih, w_hh], *settings)],
        tolerance=TOLERANCE,
    )


def attention(data: Data, shape: Shape) -> Work:
    """Self-attention on bfloat16 arrays."""
    arrays, name = data.normal(3, *shape), "nn.functional.scaled_dot_product_attention"
    return Work(
        lambda: Call(jk.attention, *(jk.reorder(x, dtype="bfloat16") for x in arrays)),
        [peers.torch(name, *arrays), torch_bfloat16(name, *arrays)],
        tolerance=TOLERANCE,
    )


NARROW = ("bfloat16", "int8")
LAYERS = ((128, 3072, 768), (512, 768, 768), (16, 1536, 384), (1, 4096, 4096))
NAMED = [
    *(Case(lstm, dtype, (30, batch, 256), 256) for dtype in NARROW for batch in (1, 24)),
    *(Case(attention, (1, 12, tokens, 64)) for tokens in (128, 512)),
    *(Case(linear, dtype, mnk) for dtype in NARROW for mnk in LAYERS),
    *(Case(conv, dtype, (1, 128, 28, 28), 128, 3) for dtype in NARROW),
    *(Case(conv, dtype, (1, 1024, 14, 14), 256, 1) for dtype in NARROW),
    Case(integer_matmul, (256, 512, 512)),
    *(Case(bags, dtype, (500_000, 128), 8192) for dtype in (*NARROW, "float16")),
]


def draw(draw: Draw) -> Case:
    """Any linear layer, or a product of 16-bit floats or of bytes."""
    mnk = draw.size(1, 500), draw.size(8, 3000), draw.size(8, 3000)
    return draw.pick(
        *(Case(linear, dtype, mnk) for dtype in (*NARROW, "float16")),
        Case(halves, draw.pick("bfloat16", "float16"), mnk),
        *(Case(integer_matmul, mnk, plain=draw.flag(), scaled=scaled) for scaled in (False, True)),
    )
