# Written by tools/write_type_stub.py.
"""A runtime x86-64 JIT for NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike, NDArray

from jitkern.graph.constant import Constant as Constant
from jitkern.graph.constant import constant as constant
from jitkern.graph.custom import JitCode as JitCode
from jitkern.graph.custom import Kind as Kind
from jitkern.graph.custom import register as register
from jitkern.graph.custom import unregister as unregister
from jitkern.graph.explain import explain as explain
from jitkern.graph.kernel import Kernel as Kernel
from jitkern.graph.kernel import candidates as candidates
from jitkern.graph.kernel import kernel as kernel
from jitkern.graph.settings import cache_clear as cache_clear
from jitkern.graph.settings import cache_info as cache_info
from jitkern.graph.settings import get_num_threads as get_num_threads
from jitkern.graph.settings import isa as isa
from jitkern.graph.settings import set_cache_limit as set_cache_limit
from jitkern.graph.settings import set_num_threads as set_num_threads
from jitkern.primitives.activations import Eltwise as Eltwise
from jitkern.primitives.activations import Prelu as Prelu
from jitkern.primitives.attention import Attention as Attention
from jitkern.primitives.binary import Binary as Binary
from jitkern.primitives.binary import WeightedSum as WeightedSum
from jitkern.primitives.blocked import FromBlocked as FromBlocked
from jitkern.primitives.blocked import ToBlocked as ToBlocked
from jitkern.primitives.concat import Concat as Concat
from jitkern.primitives.conv.forward import Conv as Conv
from jitkern.primitives.conv.transposed import ConvTranspose as ConvTranspose
from jitkern.primitives.crf import CrfDecode as CrfDecode
from jitkern.primitives.embedding import Embedding as Embedding
from jitkern.primitives.embedding import EmbeddingBag as EmbeddingBag
from jitkern.primitives.linear import Linear as Linear
from jitkern.primitives.lrn import Lrn as Lrn
from jitkern.primitives.matmul import MatMul as MatMul
from jitkern.primitives.normalization import BatchNorm as BatchNorm
from jitkern.primitives.normalization import GroupNorm as GroupNorm
from jitkern.primitives.normalization import LayerNorm as LayerNorm
from jitkern.primitives.optimizers import Adam as Adam
from jitkern.primitives.optimizers import Sgd as Sgd
from jitkern.primitives.pad import Pad as Pad
from jitkern.primitives.pooling import Pool as Pool
from jitkern.primitives.reduction import Reduction as Reduction
from jitkern.primitives.reorder import Reorder as Reorder
from jitkern.primitives.resample import Resample as Resample
from jitkern.primitives.rnn import Rnn as Rnn
from jitkern.primitives.seq_pool import SeqPool as SeqPool
from jitkern.primitives.shuffle import ChannelShuffle as ChannelShuffle
from jitkern.primitives.softmax import Softmax as Softmax
from jitkern.trace.grad import SparseRows as SparseRows
from jitkern.trace.grad import grad as grad
from jitkern.trace.grad import value_and_grad as value_and_grad
from jitkern.trace.grad import vjp as vjp
from jitkern.trace.jit import jit as jit

class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _SupportsDLPack
_Array: TypeAlias = NDArray[Any]
__version__: str

def abs(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return |x|."""

def adam(
    param: _Operand,
    grad: _Operand,
    m: _Operand,
    v: _Operand,
    *,
    step: _Operand,
    lr: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-08,
    v_max: _Operand | None = None,
    rows: _Operand | None = None,
) -> None:
    """Take step number `step`, counted from 1, of Adam. `param` and the moments `m` and `v` change in place.

    `v_max` turns on AMSGrad. `rows` is as in `sgd`: other rows, and their moments, stay as they are.
    """

def adamw(
    param: _Operand,
    grad: _Operand,
    m: _Operand,
    v: _Operand,
    *,
    step: _Operand,
    lr: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-08,
    weight_decay: Any = 0.01,
    v_max: _Operand | None = None,
    rows: _Operand | None = None,
) -> None:
    """Multiply `param` by `1 - lr * weight_decay`, and take a step of `adam`."""

def add(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x + y."""

def arccos(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the inverse cosine."""

def arccosh(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the inverse of cosh."""

def arcsin(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the inverse sine."""

def arcsinh(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the inverse of sinh."""

def arctan(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the inverse tangent."""

def arctan2(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the angle whose tangent is x / y."""

def arctanh(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the inverse of tanh."""

def argmax(
    x: _Operand,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the position of the first maximum, or NaN, along one axis; by default in the flattened array."""

def argmin(
    x: _Operand,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the position of the first minimum, or NaN, along one axis; by default in the flattened array."""

def attention(
    q: _Operand,
    k: _Operand,
    v: _Operand,
    mask: _Operand | None = None,
    *,
    causal: bool | str = False,
    scale: _Operand | None = None,
    out: _Operand | None = None,
) -> _Array:
    """Return softmax(scale * q @ k.T + mask) @ v for arrays of shape (..., heads, tokens, d).

    Leading axes broadcast, and each key head may serve several adjacent query heads. `mask` broadcasts to
    (..., heads, queries, keys); it is added, or, if it is bool, True attends. With `causal`, query i sees the
    keys up to i; with "bottom_right", the last query sees them all. A query that sees no key gives zeros,
    and a hidden key has no effect, even if it is not finite. `scale` is 1 / sqrt(d) by default.
    The result has the memory order of `q`.
    """

def avg_pool(
    x: _Operand,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: _Operand | None = None,
) -> _Array:
    """Return the mean of each window of an (N, C, *spatial) image. The arguments are those of `max_pool`.

    Padding counts as zeros if `count_include_pad`. What overhangs the padding under `ceil_mode` never counts.
    """

def batch_norm(
    x: _Operand,
    mean: _Operand | None = None,
    var: _Operand | None = None,
    weight: _Operand | None = None,
    bias: _Operand | None = None,
    eps: Any = 1e-05,
    return_stats: bool = False,
    *,
    out: _Operand | None = None,
) -> Any:
    """Normalize each channel by `mean` and `var`, or without them by the batch's own; then scale and shift.

    `return_stats` adds the means and the (biased) variances that were used.
    """

def bitwise_and(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x & y, for bools and integers."""

def bitwise_or(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x | y, for bools and integers."""

def bitwise_xor(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x ^ y, for bools and integers."""

def broadcast_to(x: _Operand, shape: int | Sequence[int], *, out: _Operand | None = None) -> _Array:
    """Return `x` repeated to fill `shape`, as a dense and writable array in C order."""

def cbrt(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the cube root."""

def ceil(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Round up."""

def channel_shuffle(x: _Operand, groups: int, *, out: _Operand | None = None) -> _Array:
    """Split the channels of (N, C, *spatial) into `groups`, and take one from each group in turn."""

def clip(
    x: _Operand,
    low: _Operand | None = None,
    high: _Operand | None = None,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return `x` held between `low` and `high`. None is no bound, and `high` wins if they cross."""

def concat(arrays: Sequence[_Operand], axis: int | None = 0, *, out: _Operand | None = None) -> _Array:
    """Join arrays along `axis`, or flattened if it is None. The result has their memory order."""

def conv(
    x: _Operand,
    weight: _Operand,
    bias: _Operand | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: _Operand | None = None,
    post: Callable[[Any], Any] | None = None,
    out: _Operand | None = None,
) -> _Array:
    """Return `post(convolution + bias + residual)`, for x of (N, C, *spatial) with 1 to 3 spatial axes.

    The weight is (out, C / groups, *window); wrap it in `jk.constant` to have it packed once. `padding` is an
    integer, "same", "valid", or an integer or a (before, after) pair for each axis. `post` is any
    element-wise function of one value. The result has the memory order of `x`.
    """

def conv_transpose(
    x: _Operand,
    weight: _Operand,
    bias: _Operand | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: _Operand | None = None,
    post: Callable[[Any], Any] | None = None,
    out: _Operand | None = None,
) -> _Array:
    """Return `post(transposed convolution + bias + residual)`, for a weight of (C, out / groups, *window).

    `padding` is cut from the ends of the result, and `output_padding` is added to its far end. With "same",
    each length is multiplied by the stride. Otherwise as `conv`.
    """

def copy(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return a dense copy of `x`, in its own memory order."""

def copysign(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the magnitude of x with the sign of y."""

def cos(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the cosine."""

def cosh(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the hyperbolic cosine."""

def crf_decode(
    emissions: _Operand,
    transitions: _Operand,
    start: _Operand | None = None,
    end: _Operand | None = None,
    offsets: _Operand | None = None,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the highest-scoring tag of each row of `emissions`, as int64. The first maximum wins.

    `emissions` is `(rows, tags)`: one sequence, or several that `offsets` delimits. It may also be
    `(sequences, steps, tags)`. `transitions[i, j]` scores tag `i` followed by tag `j`, and `start` and `end`
    score the first and the last tag of a sequence.
    """

def divide(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x / y."""

def elu(x: _Operand, alpha: Any = 1.0, *, out: _Operand | None = None) -> _Array:
    """Return `x` where it is positive, and `alpha * (e^x - 1)` elsewhere."""

def embedding(table: _Operand, indices: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return `table[indices]` for a (rows, width) table. A negative index is an IndexError."""

def embedding_bag(
    table: _Operand,
    indices: _Operand,
    offsets: _Operand | None = None,
    mode: str = 'sum',
    weights: _Operand | None = None,
    padding_idx: int | None = None,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Pool rows of a (rows, width) table over bags of indices: `seq_pool(table[indices], offsets, mode)`.

    Each row of 2-D `indices` is a bag. 1-D ones are cut by `offsets`, or are one bag with a (width,) result.
    `weights` scale the rows, one for each index. Entries equal to `padding_idx` are not pooled or counted.
    """

def equal(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x == y."""

def erf(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the error function."""

def exp(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return e^x."""

def exp2(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return 2^x."""

def expm1(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return e^x - 1."""

def floor(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Round down."""

def floor_divide(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x // y."""

def fmax(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the larger, ignoring NaN."""

def fmin(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the smaller, ignoring NaN."""

def from_blocked(x: _Operand, channels: int, *, out: _Operand | None = None) -> _Array:
    """Return (N, blocks, *spatial, block) as (N, channels, *spatial), in C order."""

def gelu(x: _Operand, approximate: str = 'none', *, out: _Operand | None = None) -> _Array:
    """Return `x` times the normal distribution function, or its approximation by "tanh"."""

def gemm(
    a: _Operand,
    b: _Operand,
    c: _Operand | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return `alpha * a @ b + beta * c`. As in BLAS, a `beta` of 0 ignores what `c` holds, even NaN."""

def greater(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x > y."""

def greater_equal(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x >= y."""

def group_norm(
    x: _Operand,
    groups: int,
    weight: _Operand | None = None,
    bias: _Operand | None = None,
    eps: Any = 1e-05,
    return_stats: bool = False,
    *,
    out: _Operand | None = None,
) -> Any:
    """Normalize each image's `groups` of channels, then scale and shift each channel.

    `return_stats` adds the means and variances, of shape (batch, groups).
    """

def gru(
    x: _Operand,
    w_ih: _Operand,
    w_hh: _Operand,
    b_ih: _Operand | None = None,
    b_hh: _Operand | None = None,
    h0: _Operand | None = None,
    *,
    lengths: _Operand | None = None,
    reverse: bool = False,
    activations: Sequence[str] = ('sigmoid', 'tanh'),
    gate_order: str = 'ruc',
    linear_before_reset: bool = True,
    update_selects: str = 'state',
    attention: _Operand | None = None,
) -> tuple[_Array, ...]:
    """Run a GRU over `x` (steps, batch, inputs), and return every step's output and the last state: y, h.

    The weights stack the reset, update and candidate gates in `gate_order`. Unless `linear_before_reset`, the
    reset gate scales h before the candidate's product. The update gate u is the share of the old "state", or
    of the "candidate", as `update_selects` says. `attention` (steps, batch) turns u into (1 - attention) * u.
    `activations` are for the gates and the candidate. The rest is as for `lstm`.
    """

def gru_cell(
    gates: _Operand,
    h: _Operand | None = None,
    recurrent: _Operand | None = None,
    *,
    attention: _Operand | None = None,
    activations: Sequence[str] = ('sigmoid', 'tanh'),
    gate_order: str = 'ruc',
    update_selects: str = 'state',
    reset_only: bool = False,
    out: _Operand | None = None,
) -> _Array:
    """Return the new `h` of a GRU, from its `gates` (..., 3 * hidden) before their activations.

    `h` is the previous state, if there is one. `recurrent` is `h @ w_hh.T + b_hh`, which is added to `gates`,
    the candidate's part times the reset gate. A GRU that resets before its product leaves `recurrent` out,
    and takes two calls: `reset_only` returns the reset gate times `h`, whose product completes the gates.
    `attention` has one score for each row. The other options are those of `gru`.
    """

def hardsigmoid(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return (x + 3) / 6, held between 0 and 1."""

def hardswish(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x * hardsigmoid(x)."""

def hypot(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return sqrt(x^2 + y^2)."""

def invert(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return ~x, for bools and integers."""

def isfinite(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if x is finite."""

def isinf(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if x is infinite."""

def isnan(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if x is NaN."""

def layer_norm(
    x: _Operand,
    weight: _Operand | None = None,
    bias: _Operand | None = None,
    eps: Any = 1e-05,
    return_stats: bool = False,
    *,
    out: _Operand | None = None,
) -> Any:
    """Return `x` at mean 0 and variance 1 along its last axis, times `weight`, plus `bias`.

    `return_stats` adds each row's mean and variance.
    """

def left_shift(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x << y, for integers."""

def less(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x < y."""

def less_equal(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x <= y."""

def linear(
    x: _Operand,
    weight: _Operand,
    bias: _Operand | None = None,
    *,
    residual: _Operand | None = None,
    post: Callable[[Any], Any] | None = None,
    out: _Operand | None = None,
) -> _Array:
    """Return `post(x @ weight.T + bias + residual)`, for x of (..., in) and a weight of (out, in).

    `post` is any element-wise function of one value. Wrap the weight in `jk.constant` to have it packed once.
    """

def log(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the natural logarithm."""

def log10(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return log base 10."""

def log1p(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return log(1 + x)."""

def log2(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the binary logarithm."""

def log_sigmoid(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return log(sigmoid(x))."""

def log_softmax(x: _Operand, axis: int = -1, *, out: _Operand | None = None) -> _Array:
    """Return the logarithm of `softmax`, which stays finite where that underflows."""

def logaddexp(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return log(e^x + e^y)."""

def logical_and(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if both are true."""

def logical_not(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if x is false."""

def logical_or(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if either is true."""

def logical_xor(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if just one is true."""

def logsumexp(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return log(sum(exp(x))) over some axes, without overflow."""

def lrn(
    x: _Operand,
    size: int,
    alpha: Any = 0.0001,
    beta: Any = 0.75,
    k: Any = 1.0,
    within_channel: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return `x / (k + alpha * mean(x ** 2)) ** beta` for an (N, C, *spatial) image.

    The mean is over `size` neighbouring channels, or with `within_channel` over `size` pixels along each
    spatial axis. Those past the edge count as zeros, and an even window has one more before its centre.
    """

def lstm(
    x: _Operand,
    w_ih: _Operand,
    w_hh: _Operand,
    bias: _Operand | None = None,
    h0: _Operand | None = None,
    c0: _Operand | None = None,
    *,
    lengths: _Operand | None = None,
    reverse: bool = False,
    activations: Sequence[str] = ('sigmoid', 'tanh', 'tanh'),
    gate_order: str = 'ifco',
    peephole: _Operand | None = None,
    projection: _Operand | None = None,
) -> tuple[_Array, ...]:
    """Run an LSTM over `x` (steps, batch, inputs). Return y, every step's output, and the last h and c.

    `w_ih` is (4 * hidden, inputs) and `w_hh` (4 * hidden, hidden), with the input, forget, candidate and
    output gates in `gate_order`. `bias` is the sum of PyTorch's two. States are (batch, hidden), and zero by
    default. A sequence stops after its entry of `lengths`: its state stays, and y is zero there. `reverse`
    starts each at its own end. `activations` are for the gates, the candidate and the cell state. `peephole`
    (3, hidden) is for the input, forget and output gates. `projection` (size, hidden) makes h `size` wide.
    """

def lstm_cell(
    gates: _Operand,
    c: _Operand | None = None,
    *,
    peephole: _Operand | None = None,
    activations: Sequence[str] = ('sigmoid', 'tanh', 'tanh'),
    gate_order: str = 'ifco',
) -> tuple[_Array, _Array]:
    """Return the new `(h, c)` of an LSTM, from its `gates` (..., 4 * hidden) before their activations.

    `c` is the previous cell state, if there is one. The options are those of `lstm`.
    """

def matmul(a: _Operand, b: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the matrix product, as NumPy does: leading axes broadcast, and either may be a vector."""

def max(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the largest element over some axes, or NaN if there is one."""

def max_pool(
    x: _Operand,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    out: _Operand | None = None,
) -> _Array:
    """Return the maximum of each window of an (N, C, *spatial) image, or NaN if the window holds one.

    `size`, `stride` (by default `size`) and `dilation` are an integer or one for each axis. `padding` is as
    for `conv`, up to half a window. With `ceil_mode`, a last window that overhangs the image counts too.
    """

def maximum(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the larger, or NaN if either is."""

def mean(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the mean over some axes."""

def min(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the smallest element over some axes, or NaN if there is one."""

def minimum(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the smaller, or NaN if either is."""

def mish(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x * tanh(softplus(x))."""

def multiply(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x * y."""

def negative(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return -x."""

def norm(
    x: _Operand,
    p: Any = 2,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the vector `p`-norm over some axes. `p` may be any number, 0 and the infinities included."""

def not_equal(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x != y."""

def pad(x: _Operand, widths: Any, value: _Operand = 0, *, out: _Operand | None = None) -> _Array:
    """Surround `x` with `value`. `widths` is an integer, a (before, after) pair, or a pair per axis."""

def power(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x^y. A number among 2, 3, 4, 0.5, -0.5, -1 and -2 as `y` takes a shorter way."""

def prelu(x: _Operand, weight: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return `relu` with one slope, or with one for each channel, which is axis 1."""

def prod(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the product over some axes."""

def quantized_conv(
    x: _Operand,
    weight: _Operand,
    x_scale: Any = 1.0,
    weight_scale: Any = 1.0,
    x_zero_point: _Operand | None = None,
    weight_zero_point: _Operand | None = None,
    bias: _Operand | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: _Operand | None = None,
    post: Callable[[Any], Any] | None = None,
    out: _Operand | None = None,
) -> _Array:
    """Return the float32 `conv` of an image and a weight that each stand for `scale * (bytes - zero_point)`.

    `x` is uint8 or int8, and `weight` int8. Scales and zero points are numbers; the weight's may also be
    one for each output channel. The integer part is exact.
    """

def quantized_matmul(
    a: _Operand,
    b: _Operand,
    a_scale: Any = 1.0,
    b_scale: Any = 1.0,
    a_zero_point: _Operand | None = None,
    b_zero_point: _Operand | None = None,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return `(a_scale * (a - a_zero_point)) @ (b_scale * (b - b_zero_point))` as float32.

    `a` is uint8 or int8, and `b` int8. Scales and zero points are numbers, or one for each row of `a`, with
    shape (m, 1), or for each column of `b`, with shape (n,). The integer part is exact.
    """

def reciprocal(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return 1 / x."""

def relu(x: _Operand, slope: Any = 0.0, *, out: _Operand | None = None) -> _Array:
    """Return `x` where it is positive, and `slope * x` elsewhere. NaN stays NaN."""

def remainder(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x % y, with the sign of y."""

def reorder(
    x: _Operand,
    *,
    dtype: Any = None,
    order: str = 'C',
    scale: _Operand | None = None,
    zero_point: _Operand | None = None,
    out: _Operand | None = None,
) -> _Array:
    """Return a dense copy of `x` as `dtype`, in `order`: "C", "F" or "channels_last".

    Conversion rounds to nearest even. Integers saturate, and NaN becomes 0 in them. With `scale` or
    `zero_point`, which broadcast to `x`, floats are quantized as `round(x / scale) + zero_point`, and
    integers are dequantized (to float32 by default) as `(x - zero_point) * scale`.
    """

def resample(
    x: _Operand,
    size: Any,
    mode: str = 'nearest',
    align_corners: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Resize an (N, C, *spatial) image to `size`, an integer or one for each spatial axis.

    `mode` is "nearest" or "linear". Pixel centres lie at half-integers, as for PyTorch's "nearest-exact";
    with `align_corners`, those of the first and last pixels coincide instead. There is no antialiasing.
    """

def right_shift(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x >> y, for integers."""

def rint(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Round to a whole number, ties to even, as a float."""

def rms_norm(
    x: _Operand,
    weight: _Operand | None = None,
    eps: Any = 1e-06,
    return_stats: bool = False,
    *,
    out: _Operand | None = None,
) -> Any:
    """Return `x` divided by its root mean square along the last axis, times `weight`.

    `return_stats` adds, for each row, the mean that was assumed, 0, and the mean square.
    """

def rnn(
    x: _Operand,
    w_ih: _Operand,
    w_hh: _Operand,
    bias: _Operand | None = None,
    h0: _Operand | None = None,
    *,
    lengths: _Operand | None = None,
    reverse: bool = False,
    activations: str | Sequence[str] = 'tanh',
) -> tuple[_Array, ...]:
    """Run h = activation(x @ w_ih.T + bias + h @ w_hh.T) over `x` (steps, batch, inputs), and return y, h.

    The options are as for `lstm`.
    """

def round(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Round to a whole number, ties to even."""

def rsqrt(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return 1 / sqrt(x)."""

def seq_pool(
    x: _Operand,
    offsets: _Operand | None = None,
    mode: str = 'sum',
    *,
    out: _Operand | None = None,
) -> _Array:
    """Pool the rows of `x`, which is (rows, width), over each sequence.

    Sequence i is `x[offsets[i]:offsets[i + 1]]`, and an empty one gives zeros. Without `offsets`, all rows
    are one sequence and the result is (width,). `mode` is "sum", "mean", "sqrt" (sum / sqrt(count)) or "max".
    """

def sgd(param: _Operand, grad: _Operand, lr: _Operand, rows: _Operand | None = None) -> None:
    """Subtract `lr * grad` from `param`, in place.

    With `rows`, `grad[i]` belongs to `param[rows[i]]`, and the gradients of a repeated row are summed first.
    """

def sigmoid(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return 1 / (1 + e^-x)."""

def sign(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return -1, 0, 1 or NaN."""

def signbit(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Tell if the sign bit is set, as it is in -0."""

def silu(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x * sigmoid(x)."""

def sin(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the sine."""

def sinh(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the hyperbolic sine."""

def softmax(x: _Operand, axis: int = -1, *, out: _Operand | None = None) -> _Array:
    """Return exp(x), scaled to add up to 1 along an axis."""

def softplus(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return log(1 + e^x)."""

def sqrt(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the square root."""

def square(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x^2."""

def std(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    ddof: Any = 0,
    out: _Operand | None = None,
) -> _Array:
    """Return the standard deviation over some axes: the square root of `var`."""

def stop_gradient(x: _Operand) -> _Array:
    """Return the elements of `x`, as a value that no gradient passes through."""

def subtract(x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return x - y."""

def sum(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return the sum over some axes; all of them by default."""

def tan(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the tangent."""

def tanh(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return the hyperbolic tangent."""

def to_blocked(x: _Operand, block: int, *, out: _Operand | None = None) -> _Array:
    """Return (N, C, *spatial) as (N, ceil(C / block), *spatial, block), with zeros past the last channel."""

def trunc(x: _Operand, *, out: _Operand | None = None) -> _Array:
    """Round towards zero."""

def var(
    x: _Operand,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    *,
    ddof: Any = 0,
    out: _Operand | None = None,
) -> _Array:
    """Return the variance over some axes: the squared deviations, divided by their count less `ddof`."""

def weighted_sum(
    arrays: Sequence[_Operand] | _Operand,
    scales: Sequence[_Operand] | _Operand,
    *,
    out: _Operand | None = None,
) -> _Array:
    """Return scales[0] * arrays[0] + scales[1] * arrays[1] + ... in one pass.

    Float arrays keep their dtype.
    """

def where(condition: _Operand, x: _Operand, y: _Operand, *, out: _Operand | None = None) -> _Array:
    """Return `x` where the condition is true, and `y` elsewhere."""
