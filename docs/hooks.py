"""Fills the API page from the docstrings while MkDocs builds the site."""

import inspect
from collections.abc import Iterator
from typing import Any

import jitkern as jk


def entries() -> Iterator[str]:
    """Yield a heading for each module, and under it each public name's signature and docstring."""
    for module, names in jk._EXPORTS.items():
        yield f"## {module.rpartition('.')[2].replace('_', ' ').capitalize()}"
        for name in names.split():
            value = getattr(jk, name)
            parameters = inspect.signature(value).parameters.values()
            signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
            yield f"### `{name}`\n\n```py\njk.{name}{signature}\n```\n\n{inspect.getdoc(value)}"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Append the entries to the API page."""
    return "\n\n".join([markdown, *entries()]) if page.file.src_uri == "api.md" else markdown
