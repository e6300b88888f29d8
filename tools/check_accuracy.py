"""Print the worst error of element-wise functions, in units in the last place (ULP).

Run `python tools/check_accuracy.py exp tanh`; set JITKERN_MAX_ISA for AVX2. Every float32 bit pattern is
compared with the float64 function, which is itself sampled against NumPy in long double.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

import jitkern as jk
from jitkern.reference import eltwise as reference

CHUNK = 1 << 16
SAMPLES = 50_000
# Below this magnitude, the bound on gelu and mish is absolute.
SMALLEST_COUNTED = {"gelu": 0.125, "gelu_tanh": 0.125, "mish": 0.125}


def error_in_ulps(got: Any, exact: Any, dtype: str, smallest: float) -> Any:
    """Return each element's error. An infinity counts as the largest number, and a wrong NaN as infinite."""
    info = np.finfo(dtype)
    got, exact = (np.clip(each, -float(info.max), float(info.max)) for each in (got, exact))
    binade = np.exp2(np.floor(np.log2(np.maximum(abs(exact), smallest or float(info.tiny)))))
    error = abs(got - exact) / binade / float(info.eps)
    return np.where(np.isnan(error), np.where(np.isnan(got) & np.isnan(exact), 0.0, np.inf), error)


def worst_float32(function: Callable[..., Any], smallest: float, stride: int) -> tuple[float, float]:
    """Return the worst error among every `stride`th bit pattern, and where it is."""
    errors = jk.jit(
        lambda x: error_in_ulps(
            function(x).astype("float64"), function(x.astype("float64")), "float32", smallest
        )
    )
    patterns = np.arange(CHUNK, dtype=np.uint32) * np.uint32(stride)
    worst = (0.0, 0.0)
    for start in range(0, 2**32, CHUNK * stride):
        x = (patterns + np.uint32(start)).view(np.float32)
        found = errors(x)
        place = found.argmax()
        worst = max(worst, (float(found[place]), float(x[place])))
    return worst


def worst_float64(function: Callable[..., Any], name: str, smallest: float) -> tuple[float, float]:
    """Return the worst error among random bit patterns and values of every moderate size, and where it is."""
    rng = np.random.default_rng(0)
    ranges = [rng.uniform(-width, width, SAMPLES) for width in (0.3, 1, 3, 20, 760)]
    x = np.concatenate([np.frombuffer(rng.bytes(8 * SAMPLES)), *ranges])
    oracle = getattr(reference, name, None) or getattr(np, name)
    with np.errstate(all="ignore"):
        got, exact = function(x).astype(np.longdouble), oracle(x.astype(np.longdouble))
        found = error_in_ulps(got, exact, "float64", smallest)
    return float(found.max()), float(x[found.argmax()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="functions of one operand, or gelu_tanh")
    parser.add_argument("--stride", type=int, default=1, help="check only every so many float32 patterns")
    options = parser.parse_args()
    for name in options.names:
        function = (lambda x: jk.gelu(x, "tanh")) if name == "gelu_tanh" else getattr(jk, name)
        smallest = SMALLEST_COUNTED.get(name, 0.0)
        single = "{:.2f} at {:<15.9g}".format(*worst_float32(function, smallest, options.stride))
        double = "{:.2f} at {!r}".format(*worst_float64(function, name, smallest))
        print(f"{name:12} float32 {single} float64 {double}", flush=True)


if __name__ == "__main__":
    main()
