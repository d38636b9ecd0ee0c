"""Compare two pieces of code, whatever their names, comments and layout."""

from collections import Counter
from itertools import pairwise

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, String
from pygments.util import ClassNotFound

from guardrail.base.memory import remembered

_NAME = "name "


@remembered(32)
def skeleton(code: str, language: str) -> tuple[str, ...]:
    """Its tokens, with each name that the author chose replaced by the order it first came in."""
    try:
        lexer = get_lexer_by_name(language.partition(" ")[0] or "python")
    except ClassNotFound:
        return tuple(code.split())
    chosen: dict[str, str] = {}
    found: list[str] = []
    tokens = [(kind, text) for kind, text in lexer.get_tokens(code) if text.strip()]
    for at, (kind, text) in enumerate(tokens):
        if kind in String.Doc or (kind in Comment and kind not in Comment.Preproc):
            continue
        before = found[-1] if found else ""
        after = tokens[at + 1][1] if at + 1 < len(tokens) else ""
        # What is called or looked up, and was not defined here, is someone else's name.
        is_own = kind in Name.Function or text in chosen or not after.startswith(("(", "."))
        if kind in (Name, Name.Other, Name.Function, Name.Variable) and before != "." and is_own:
            found.append(chosen.setdefault(text, f"{_NAME}{len(chosen)}"))
        else:
            found += (text.lower() if kind in Keyword else text).replace("'", '"').split()
    return tuple(found)


def overlap(a: tuple[str, ...], b: tuple[str, ...]) -> float:
    """The Dice coefficient of their pairs of tokens, in which all chosen names count as one."""
    if a == b:
        return 1
    first, second = (Counter(pairwise(("", *map(_unnumbered, each), ""))) for each in (a, b))
    return 2 * (first & second).total() / (first.total() + second.total())


def differs_in_a_detail(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    """Whether they are one program but for a constant, an operator or a flag or two."""
    return len(a) == len(b) and 0 < sum(x != y for x, y in zip(a, b, strict=True)) <= 2


def _unnumbered(token: str) -> str:
    return _NAME if token.startswith(_NAME) else token
