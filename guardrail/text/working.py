"""Find the result of a worked answer. Two right ones often differ in their steps."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from guardrail.text.language import Language
from guardrail.text.parts import Part, Role
from guardrail.text.terms import Kind
from guardrail.text.words import normalise

_BOXED = re.compile(r"\\boxed\s*\{(.*)\}", re.DOTALL)
_CALCULATION = re.compile(
    r"[\w)}%] ?(?:[+×*/÷^·]|[-−x] |\\times|\\cdot) ?[$€£(\\]*\d[^=\n]{0,60}="
    r"|^= ?[-$€£(]*\d"  # one that goes on from the line above
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{([^{}]*)\}|(\w))\s*(?:\{([^{}]*)\}|(\w))")
_LATEX = (
    (r"\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1"),
    (r"\\sqrt\s*(?:\{([^{}]*)\}|(\w))|√\(?(\w+)\)?", r"sqrt(\1\2\3)"),
    (r"\^\s*\{?\\circ\}?|\\(?:left|right)\b|\\[,!;()\[\]]|\$(?!\d[^$]*$)", ""),
    (r"\{,\}", ","),
    (r"\\(?:cdot|times)", "*"),
    ("π", "pi"),
)
_LAST = 3  # a result is among the last statements, before any closing remark


def final_result(parts: Sequence[Part], language: Language) -> list[Part]:
    """The parts that give the result of a worked answer, reduced to it. Any other has none."""
    stated = [part for part in parts if part.role is Role.STATEMENT]
    return _keyed(stated, language) or announced(parts, language) or _concluded(stated)


def _keyed(stated: Sequence[Part], language: Language) -> list[Part]:
    """In JSON with a key for the steps and one for the answer, all the fields but the steps."""
    keyed = [(normalise(str(part.field.path[0]) or " "), part) for part in stated if part.field]
    keys = {key for key, _ in keyed}
    if keys.isdisjoint(language.answer_keys) or keys.isdisjoint(language.working_keys):
        return []
    return [
        _as_result(part, part.text) if key in language.answer_keys else part
        for key, part in keyed
        if key not in language.working_keys
    ]


def announced(parts: Sequence[Part], language: Language) -> list[Part]:
    """The result, where the answer says that it is one: in a box, or after "Final answer"."""
    has_calculation = any(map(_calculates, parts))
    announcing = _announcement(language, has_calculation)
    last = parts[-_LAST:]
    for part in reversed(last):
        if boxed := _BOXED.search(part.text):
            return [_as_result(part, boxed[1])]
    for at, part in reversed(list(enumerate(last))):
        if part.field or part.is_code or part.role is Role.NO_CLAIM:
            continue
        if part.block and part.block.kind == "heading" and has_calculation and _is_a_value(part):
            return [_as_result(part, part.text)]  # "#### 72"
        if found := announcing.search(part.text):
            if rest := part.text[found.end() :].strip():
                return [_as_result(part, rest)]
            return [each for each in last[at + 1 :] if each.role is Role.STATEMENT]
    return []


def _concluded(stated: Sequence[Part]) -> list[Part]:
    """Find an unannounced result: after calculations, the last statement that has a number."""
    if not any(map(_calculates, stated)):
        return []
    numbered = [p for p in stated if any(term.kind is Kind.NUMBER for term in p.terms)]
    steps = sum("=" in part.text and not part.is_code for part in stated)
    if not numbered or 3 * steps < len(stated) or numbered[-1].field or numbered[-1].is_code:
        return []
    last = numbered[-1]
    if not _calculates(last):
        return [last]
    results = [at for at, term in enumerate(last.terms) if term.kind is Kind.NUMBER]
    return [replace(last, first_term=results[-1])]


def _calculates(part: Part) -> bool:
    return "=" in part.text and not part.is_code and bool(_CALCULATION.search(part.text))


def _is_a_value(part: Part) -> bool:
    return len(part.terms) == 2 and part.terms[0].kind is Kind.NUMBER


@lru_cache
def _announcement(language: Language, after_calculation: bool) -> re.Pattern[str]:
    phrases = (*language.final_answers, *(language.answers if after_calculation else ()))
    copulas = "|".join(language.copulas)
    either = "|".join(map(re.escape, phrases))
    return re.compile(rf"\b(?:{either})(?: (?:{copulas})\b)?\s*:?", re.IGNORECASE)


def _as_result(part: Part, written: str) -> Part:
    said = _expression(written) or written
    return replace(part, text=said, role=Role.STATEMENT)


def _expression(latex: str) -> str:
    r"""One plain spelling for a formula: `$\dfrac{\sqrt 3}{2}$` is `sqrt(3)/2`."""
    text = boxed[1] if (boxed := _BOXED.search(latex)) else latex
    for pattern, plain in _LATEX:
        text = re.sub(pattern, plain, text)
    text = _FRACTION.sub(lambda m: f"{m[1] or m[2]}/{m[3] or m[4]}", text)
    return re.sub(r"[\\{}]", "", text).strip(" .")
