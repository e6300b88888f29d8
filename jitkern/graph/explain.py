"""Says what a call would run."""

from collections.abc import Callable
from typing import Any

from jitkern.graph.function import Function
from jitkern.graph.lower import Lowered
from jitkern.graph.simplify import Task
from jitkern.runtime.plan import Launch, leaf_steps


def lowered_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Lowered:
    """Return the plan of a call, without running it."""
    if not isinstance(function, Function):
        raise TypeError(f"expected a jitkern function, a kernel or the result of jk.jit, not {function!r}")
    return function.compile(function.read(args, kwargs)).lowered


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describe the kernels that `function(*args, **kwargs)` runs, and why others declined."""
    lowered = lowered_call(function, *args, **kwargs)
    lines = []
    for task in lowered.compositions:
        lines.append(f"{_title(task)}, composed of the steps below")
        lines += [f"     {name} declined: {reason}" for name, reason in task.declined]
    for position, (task, steps) in enumerate(lowered.tasks, 1):
        lines.append(f"{position:3}. {_title(task)}  {task.reads} -> {list(task.outputs)}")
        for step in leaf_steps(steps):
            if isinstance(step, Launch):
                size = len(step.code.bytes)
                lines.append(f"     {step.code.key.name}: {size} bytes, on {step.threads} thread(s)")
        lines += [f"     {name} declined: {reason}" for name, reason in task.declined]
    return "\n".join(lines)


def _title(task: Task) -> str:
    propagation = "" if task.attrs.propagation == "forward" else f" ({task.attrs.propagation})"
    return f"{task.attrs}{propagation}: {task.name}"
