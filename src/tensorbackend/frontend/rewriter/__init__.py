"""Rewrites the syntax that no shadow can intercept: control flow, what makes a string, and `is`.

| Module | Job |
|---|---|
| `sources`, `pickles` | Find the syntax tree of a function, also in another process |
| `text` | Strings |
| `simplify`, `scopes`, `liveness` | Fewer kinds of statement, and what each reads and assigns |
| `expressions`, `comprehensions`, `statements` | Control flow becomes calls of a `Flow`, in the order of `passes` |
| `assembly` | Compiles the result |
| `outlines` | A function of one loop, for Python to run |

Without a source, code is left as it is.
"""

from __future__ import annotations

from functools import lru_cache
from types import CodeType

from tensorbackend.frontend.bytecode import has_control_flow, is_block
from tensorbackend.frontend.rewriter import assembly, passes, sources, text
from tensorbackend.frontend.rewriter.assembly import original
from tensorbackend.frontend.rewriter.flow import BREAK, CONTINUE, DONE, FLOW, RETURN, Flow, Jump, Site
from tensorbackend.frontend.rewriter.outlines import outlined
from tensorbackend.frontend.rewriter.pickles import sources_for
from tensorbackend.frontend.rewriter.scopes import Scope
from tensorbackend.frontend.rewriter.sources import register, source_of
from tensorbackend.frontend.rewriter.text import TEXT, TEXT_METHOD, TEXT_VALUE

__all__ = [
    "BREAK",
    "CONTINUE",
    "DONE",
    "FLOW",
    "RETURN",
    "TEXT",
    "TEXT_METHOD",
    "TEXT_VALUE",
    "Flow",
    "Jump",
    "Site",
    "has_source",
    "is_block",
    "original",
    "outlined",
    "register",
    "rewritten",
    "source_of",
    "sources_for",
]


def rewritten(code: CodeType, *, with_text: bool = False) -> CodeType:
    """Code that does the same over the same closure, given a `Flow` and, `with_text`, the hooks for text."""
    with_text = with_text and text.is_needed(code)
    if not with_text and not has_control_flow(code):
        return code
    return _rewritten(code, code.co_filename, code.co_qualname, sources.candidates(code), with_text) or code


def has_source(code: CodeType) -> bool:
    """Whether the control flow of `code`, if it has any, is rewritten. It may be rewritten code itself, or a block."""
    if is_block(code) or not has_control_flow(code := original(code)):
        return True
    return rewritten(code) is not code and not _reads_frame(code, code.co_filename, sources.candidates(code))


@lru_cache(maxsize=1024)
def _reads_frame(code: CodeType, filename: str, texts: tuple[str, ...]) -> bool:
    definition = sources.definition_of(code, texts)
    return definition is None or Scope(assembly.bare(definition.node, code), definition.owner).reads_frame


@lru_cache(maxsize=1024)
def _rewritten(code: CodeType, filename: str, name: str, texts: tuple[str, ...], with_text: bool) -> CodeType | None:
    """Code is equal to other code whatever its file and its qualified name, so those are part of the key."""
    try:
        if (definition := sources.definition_of(code, texts)) is None:
            return None
        function = assembly.bare(definition.node, code)
        if with_text:
            text.rewrite(function)
        passes.rewrite(function, Scope(function, definition.owner))
        return assembly.assembled(function, definition.owner, code)
    except RecursionError:
        return None  # Hundreds of `elif`s, or of terms in one sum, are as many levels of the tree.
