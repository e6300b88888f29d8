"""Random NumPy programs with views and updates in place, under `jit` and as they are."""

import random
import re

import numpy as np

import jitkern as jk
from support import guarded

# Each keeps small whole numbers whole, so results are exact. A line that NumPy refuses is left out.
EXPRESSIONS = re.split(
    "; ",
    "a + b; a - b; a * 2 - b; np.maximum(a, b); np.where(a > b, a, -b); abs(a) % 5; a.copy(); a + s; a * s; "
    "a.T; a.T + b; a[::-1]; a[1:]; a[:-1]; a[..., ::2]; a[..., 1:]; a[..., :-1]; a[0]; a[..., -1]; a[None]; "
    "a[..., None]; a.reshape(-1); a.copy().reshape(-1, 2); a.swapaxes(0, -1); np.roll(a, 1, -1); "
    "np.broadcast_to(a, b.shape) + 0; a.sum(0); a.sum(-1, keepdims=True); a.max(-1); "
    "a.min(0, keepdims=True); a - a.max(); a - a.sum(-1, keepdims=True); a - b.max(0); (a % 3) @ (b % 3).T; "
    "(a % 3).T @ (b % 3); np.maximum((a % 3) @ w, 0); w.T * 2; w + a; w[::-1]; np.concatenate([a, b]); "
    "np.concatenate([a, b, a], -1); np.stack([a, b]); np.pad(a, 1); a.astype('float64'); np.zeros_like(a); "
    "np.take(a, [1, 0, 1], 0); a.argmax(-1).astype('float32'); a.diagonal(); np.rot90(a); np.squeeze(a); "
    "np.moveaxis(a, 0, -1); np.pad(a, 2, 'wrap'); a[:, [1, -1]]; np.maximum.accumulate(a); "
    "(a % 2).cumsum(-1); a[[0, 1], ..., [1, 0]]; a[:n]; a[n:]; a[n - 2 : 2 * n]; a[-n::-2]; a[-1]; a[::-3]; "
    "a[..., n // 2 :]; a[a.shape[0] // 2 :]; a[a.shape[0] - 2]; a[: b.shape[0]]; a + b.shape[0]; "
    "w[: a.shape[0]]; a.reshape(a.shape[0], -1); a.reshape(b.size); a if a.shape[0] % 2 else -a; "
    "np.zeros_like(a, shape=(b.shape[0] + 1, 3)); np.arange(a.shape[-1]) % 3 + a; "
    "(a > b).any(-1) + a.max(-1); (a > 0).argmax(-1) + s; "
    "(a % 3)[:n].T @ (b % 3)[:n]; (a % 2).cumsum(0); np.stack([a, b, a], -1); np.roll(a, (1, 2), (0, -1)); "
    "np.pad(a, (1, 0), 'edge'); np.take_along_axis(a, (b > 0) - 1, 0); a[(b > 0) - 1]; a[..., (z > 0) - 1]",
)
UPDATES = re.split(
    "; ",
    "a += b; a -= 1; a *= -1; a[...] = b; a[1:] = a[:-1]; a[::-1] += a; a[0] = b[-1]; a[a > 1] = 3; "
    "a += a.T; np.add(a, b, out=c); np.negative(a[::-1], out=a); a[..., :1] = b.sum(-1, keepdims=True); "
    "a -= a.max(0); b[...] = (a % 3) @ w; a[...] = s; a[[1, 0, 1]] = b[0]; a[:, [0, -1]] += 1; "
    "np.add.at(a, [0, 0, 1], b[-1]); a[[0, 1]] = a[1:3]; a[a.argmax(0).max() % 2] = 1; a[-1] = b[0]; "
    "a[:n] += 1; a[n : n + 2] = b[:2]; a[n:] = a[:-n]",
)


def arguments(rng, rows, columns, dtype, layout):
    x, y = (guarded(rng.integers(-4, 5, (rows, columns)).astype(dtype, order)) for order in ("C", layout))
    n = int(rng.integers(-1, rows + 2))
    return x, y, guarded(rng.integers(-4, 5, columns).astype(dtype)), float(rng.integers(-3, 4)), n


def source(choose, names):
    """Return a function's text, having run each line on the arrays that `names` holds."""
    lines, arrays = [], ["x", "y", "z"]
    for number in range(choose.randint(4, 30)):
        is_update = choose.random() < 0.3
        text = choose.choice(UPDATES if is_update else EXPRESSIONS)
        for letter in "abc":
            text = re.sub(rf"\b{letter}\b", choose.choice(arrays[-choose.choice([2, 4, 99]) :]), text)
        # Whether a reshape copies depends on a memory order, which NumPy does not promise.
        text = text if is_update else f"v{number} = {text}{'.copy()' * ('reshape' in text)}"
        try:
            exec(text, names)
        except (ValueError, IndexError, TypeError, MemoryError):
            continue
        if is_update or (isinstance(names[f"v{number}"], np.ndarray) and names[f"v{number}"].size < 10**6):
            lines.append(text)
            arrays += [] if is_update or text.split()[2].startswith(("w[", "w.")) else [f"v{number}"]
    returned = [arrays[-1], *choose.sample(arrays, choose.randint(0, 3))]
    return "\n    ".join(["def program(x, y, z, s, n):", *lines, f"return [{', '.join(returned)}]"])


def program_trial(seed):
    """Run one program on a stream of lengths. Results and arguments must end as NumPy leaves them."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    columns = choose.choice([2, 3, 8, 17, 40, 64, 130])
    rows = choose.choice([columns, columns, 4, 20, 100, 700])
    form = choose.choice(["float32", "float64"]), choose.choice("CCF")
    w = rng.integers(-1, 2, (columns, columns)).astype(form[0])
    w.flags.writeable = False
    text = source(choose, dict(zip("xyzsn", arguments(rng, rows, columns, *form), strict=True), np=np, w=w))
    plain, traced = {"np": np, "w": w}, {"np": np, "w": jk.constant(w)}
    exec(text, plain), exec(text, traced)
    compiled = jk.jit(traced["program"])
    for call, length in enumerate([rows, rows, *rng.integers(rows // 2 + 1, rows * 2, 9), rows]):
        theirs, mine = (arguments(np.random.default_rng(call), length, columns, *form) for _ in range(2))
        try:
            expected = plain["program"](*theirs)
        except (ValueError, IndexError, TypeError):
            continue
        if all(np.abs(x).max(initial=0) < 2**18 for x in (*expected, *theirs)):
            for actual, right in zip((*compiled(*mine), *mine), (*expected, *theirs), strict=True):
                np.testing.assert_array_equal(actual, right, f"call {call} of\n{text}", strict=True)
