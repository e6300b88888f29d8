"""Write jitkern/__init__.pyi, from which editors and type checkers learn the public names.

The names load lazily, and the functions are written on traced tensors, so the source does not say what users
pass. Run `python tools/write_type_stub.py` after changing a public signature or docstring.
"""

import inspect
import re
import textwrap
from pathlib import Path

import jitkern as jk
from jitkern.graph.function import PublicFunction

PATH = Path(__file__).parents[1] / "jitkern" / "__init__.pyi"
LINE_LENGTH = 110

HEAD = '''\
# Written by tools/write_type_stub.py.
"""{summary}"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike, NDArray

{imports}

class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _SupportsDLPack
_Array: TypeAlias = NDArray[Any]
__version__: str
'''


def spelled(annotation: object, tensor: str) -> str:
    """Return an annotation in the stub's own names, with `tensor` in place of a traced tensor."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"(\w+\.)+(?=\w)", "", text)  # drop the modules
    return text.replace("Tensor", tensor).replace(" | Size", "").replace("Dim", "int")


def definition(name: str, function: PublicFunction) -> str:
    """Return a function's signature as users call it, and its docstring."""
    written = inspect.signature(function.body)
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        kind = "Tensor | None" if parameter.name == "out" else written.parameters[parameter.name].annotation
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parameters.append(f"{parameter.name}: {spelled(kind, '_Operand')}{default}")
    result = spelled(written.return_annotation, "_Array")
    if "|" in result:  # an argument decides, and a union would make every caller check
        result = "Any"
    head = f"def {name}({', '.join(parameters)}) -> {result}:"
    if len(head) > LINE_LENGTH:
        head = "".join([f"def {name}(\n", *(f"    {text},\n" for text in parameters), f") -> {result}:"])
    doc = inspect.getdoc(function) or ""
    closing = '\n"""' if "\n" in doc else '"""'
    return head + "\n" + textwrap.indent(f'"""{doc}{closing}', "    ") + "\n"


def stub() -> str:
    """Return the whole file."""
    imports, definitions = [], []
    for name in dir(jk):
        value = getattr(jk, name)
        if isinstance(value, PublicFunction):
            definitions.append(definition(name, value))
        else:
            imports.append(f"from {value.__module__} import {name} as {name}")
    return "\n".join([HEAD.format(summary=jk.__doc__, imports="\n".join(sorted(imports))), *definitions])


if __name__ == "__main__":
    PATH.write_text(stub())
