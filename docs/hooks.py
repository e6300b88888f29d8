"""Fills the API page from the docstrings while MkDocs builds the site."""

import inspect
from collections.abc import Iterator
from typing import Any

import jitkern as jk

# The sections, in the order of the page. Each starts at the module that exports this name.
SECTIONS = {
    "jit": "Whole functions",
    "constant": "Weights",
    "exp": "Element-wise functions",
    "sum": "Reductions, softmax and normalization",
    "matmul": "Matrix products",
    "conv": "Convolution",
    "attention": "Attention and recurrent layers",
    "seq_pool": "Sequence pooling and embeddings",
    "max_pool": "Pooling, resampling and LRN",
    "reorder": "Data movement",
    "adam": "Optimizers",
    "crf_decode": "CRF decoding",
    "explain": "Kernels, the cache and settings",
}
WITH_MEMBERS = ("Kernel", "JitCode", "Kind", "Constant")  # made by a function, or subclassed
INTERNAL_MEMBERS = ("tensor", "reference_step")


def parameters(function: Any) -> str:
    """Return a signature without its annotations, which describe tensors, and without `self`."""
    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in given if x.name != "self"]))


def members(owner: type) -> Iterator[str]:
    """Yield a list item for each documented method and property of a class."""
    for name, member in vars(owner).items():
        is_method = inspect.isfunction(member)
        is_public = not name.startswith("_") and name not in INTERNAL_MEMBERS
        if is_public and (is_method or hasattr(member, "__get__")) and member.__doc__:
            yield f"- `{name}{parameters(member) if is_method else ''}`: {member.__doc__.splitlines()[0]}"


def sections() -> dict[str, list[str]]:
    """Return the public names under each heading."""
    found: dict[str, list[str]] = {heading: [] for heading in SECTIONS.values()}
    heading = ""
    for names in map(str.split, jk._EXPORTS.values()):
        heading = next((SECTIONS[name] for name in names if name in SECTIONS), heading)
        found[heading] += names
    return found


def entries() -> Iterator[str]:
    """Yield the headings, and under them each public name's signature and docstring."""
    for heading, names in sections().items():
        yield f"## {heading}"
        for name in sorted(names, key=str.swapcase):  # functions before classes
            value = getattr(jk, name)
            call = "" if name in WITH_MEMBERS else f"`{parameters(value)}`"
            yield f"**`jk.{name}`**{call}\n:   " + inspect.getdoc(value).replace("\n", "\n    ")
            if name in WITH_MEMBERS:
                yield "\n".join(f"    {item}" for item in members(value))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Append the entries to the API page."""
    return "\n\n".join([markdown, *entries()]) if page.file.src_uri == "api.md" else markdown
