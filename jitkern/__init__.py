"""A runtime x86-64 JIT for NumPy arrays."""

from typing import Any

from jitkern import lazy

__version__ = "0.1.0"

# Modules load when one of their names is first used, which keeps start-up short.
_EXPORTS = {
    "graph.explain": "explain",
    "graph.kernel": "Kernel candidates kernel",
    "graph.custom": "JitCode Kind register unregister",
    "graph.settings": "cache_clear cache_info get_num_threads isa set_cache_limit set_num_threads",
    # Weights
    "graph.constant": "Constant constant",
    # Element-wise
    "primitives.eltwise": "abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh erf exp "
    "exp2 expm1 floor log log10 log1p log2 negative reciprocal rint round rsqrt sign sin sinh sqrt square "
    "tan tanh trunc",
    "primitives.activations": "Eltwise Prelu elu gelu hardsigmoid hardswish log_sigmoid mish prelu relu "
    "sigmoid silu softplus",
    "primitives.binary": "Binary WeightedSum add arctan2 clip copysign divide floor_divide fmax fmin hypot "
    "logaddexp maximum minimum multiply power remainder subtract weighted_sum where",
    "primitives.logic": "bitwise_and bitwise_or bitwise_xor equal greater greater_equal invert isfinite "
    "isinf isnan left_shift less less_equal logical_and logical_not logical_or logical_xor not_equal "
    "right_shift signbit",
    "primitives.optimizers": "Adam Sgd adam adamw sgd",
    "primitives.crf": "CrfDecode crf_decode",
    # Reductions
    "primitives.reduction": "Reduction argmax argmin logsumexp max mean min norm prod std sum var",
    "primitives.softmax": "Softmax log_softmax softmax",
    "primitives.normalization": "BatchNorm GroupNorm LayerNorm batch_norm group_norm layer_norm rms_norm",
    # Products
    "primitives.matmul": "MatMul gemm matmul quantized_matmul",
    "primitives.linear": "Linear linear",
    # Convolutions
    "primitives.conv.forward": "Conv conv",
    "primitives.conv.quantized": "quantized_conv",
    "primitives.conv.transposed": "ConvTranspose conv_transpose",
    # Sequences
    "primitives.attention": "Attention attention",
    "primitives.rnn": "Rnn gru lstm rnn",
    "primitives.rnn_cell": "gru_cell lstm_cell",
    # Pooling
    "primitives.seq_pool": "SeqPool seq_pool",
    "primitives.embedding": "Embedding EmbeddingBag embedding embedding_bag",
    "primitives.pooling": "Pool avg_pool max_pool",
    "primitives.resample": "Resample resample",
    "primitives.lrn": "Lrn lrn",
    # Data movement
    "primitives.reorder": "Reorder broadcast_to copy reorder",
    "primitives.concat": "Concat concat",
    "primitives.shuffle": "ChannelShuffle channel_shuffle",
    "primitives.pad": "Pad pad",
    "primitives.blocked": "FromBlocked ToBlocked from_blocked to_blocked",
    # Whole functions
    "trace.jit": "jit",
    "trace.grad": "SparseRows grad stop_gradient value_and_grad vjp",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jitkern' has no attribute {name!r}")
    value = globals()[name] = getattr(lazy.load(f"jitkern.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
