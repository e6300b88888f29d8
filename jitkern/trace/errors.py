"""Errors that point at the user's line."""

import sys
from types import FrameType


def user_line() -> str:
    """Return the place of the innermost call that is neither in jitkern nor in NumPy."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("jitkern", "numpy"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


class UnsupportedAttributeError(TypeError, AttributeError):
    """An attribute of NumPy's arrays that traced ones lack. `hasattr` sees it as missing."""


def unsupported(what: str, advice: str = "", kind: type[TypeError] = TypeError) -> TypeError:
    """Return the error for something that cannot be traced."""
    return kind(f"{what} is not supported on traced arrays ({user_line()}){advice and ': '}{advice}")


def unknown_function(name: str) -> TypeError:
    """Return the error for a function that has no traced form."""
    return unsupported(name, "call it outside the compiled function")


def updates_plain_array() -> TypeError:
    """Return the error for traced values that would go into an array of NumPy's own."""
    advice = "write a = a + b, make it with np.zeros_like, or pass it as an argument"
    return unsupported("updating a plain array", advice)


def may_read(name: str) -> TypeError:
    """Return the error for a function that mentions something whose changes would go unseen."""
    remedy = "pass it as an argument, or wrap it in jk.constant"
    if name.startswith("the random generator"):
        remedy = "draw the numbers outside, and pass them as an argument"
    return TypeError(f"the function may read {name}, which would happen only once, as it is traced: {remedy}")


def needs_value(action: str, remedy: str = "") -> TypeError:
    """Return the error for something that needs a value before the function runs."""
    return TypeError(
        f"cannot {action} a traced value, which is only known when the function runs ({user_line()}): "
        f"{remedy or 'name the argument that it comes from in static_argnums'}"
    )
