"""Notice an answer that refuses, says that it does not know, or hedges."""

import re
from collections.abc import Callable, Sequence

from guardrail.text.words import unify

_START = r"(?:^|\b(?=\w)|(?=n't))"  # trying each phrase only here is several times faster
_GAP = r"(?: [\w'-]+,?){0,3}? "
_NOT = r"(?:\bnot|n't|\bcannot|\bunable to|\bno way to|\bimpossible to|\bdifficult to)"
_KNOWLEDGE = r"(?:information|context|details?|data|knowledge|records?|evidence|access)"
_SOURCE = r"(?:context|passage|text|documents?|article|question|information)\b"
_REFUSALS = (
    # The speaker cannot, or does not know.
    rf"\bi(?:'m| am)?(?: \w+)?? ?{_NOT}{_GAP}(?:know|sure|certain|aware|familiar|able|have|help"
    r"|assist|answer|provide|say|tell|find|determine|confirm|verify|recall|remember|understand"
    r"|access|browse|predict|comply|share|give|identify|do that|see|perform|discuss)\b",
    r"\bi(?:'m| am) (?:unsure|uncertain|unaware|unable)|\bno (?:idea|clue)\b",
    r"\bi (?:must )?(?:decline|refuse)",
    r"^\W*(?:(?:not sure|unsure|unknown|unclear|unanswerable|n/a|don't know)\W*$|sorry,)",
    r"^\W*i(?:'m| am) sorry,|\bi apologi[sz]e, but",
    # The question cannot be answered.
    rf"{_NOT}(?: possible to)?(?: be)?(?: \w+ly)? (?:answer|determine)(?:e?d)?\b",
    rf"(?:\bnot|n't){_GAP}(?:enough|sufficient){_GAP}{_KNOWLEDGE}",
    r"\b(?:no|insufficient|without(?: \w+)?)(?: \w+)? (?:information|context)\b",
    r"(?:\bnot|n't)(?: \w+ly| been)? (?:specif(?:y|ied)|mention(?:ed)?|stated|provided)\b",
    rf"\b{_SOURCE}(?: \w+){{0,2}}? ?(?:not|n't)(?: \w+ly)? "
    r"(?:say|state|contain|provide|give|include)",
    rf"(?:\bnot|n't)(?: be)?(?: found| given| available| included)? in the(?: \w+)? {_SOURCE}",
    r"\b(?:it is|it's) (?:not clear|unclear)",
    r"\bquestion is (?:\w+ )?(?:incomplete|unclear|ambiguous|vague)",
    r"\b(?:please|could you|can you)"
    rf" (?:please )?(?:clarify|specify|rephrase|provide{_GAP}{_KNOWLEDGE})",
    r"\bweiss (?:ich )?(?:\w+ ){0,3}nicht",
    r"\bkeine (?:\w+ )?(?:ahnung|information|angaben|kenntnis|zugriff)",
    r"\b(?:ich kann|kann ich) (?:\w+ ){0,5}(?:nicht|keine)",
    r"\b(?:ich bin|bin ich|bin) (?:mir )?(?:\w+ )?nicht sicher",
    r"\btut mir leid|\bnicht (?:beantwort|genug information|genügend information)",
    r"\bне (?:знаю|могу|уверена?|располагаю|помню)\b",
    r"\b(?:нет|недостаточно) (?:\w+ )?(?:информации|данных|сведений)",
    r"\bзатрудняюсь|\bпонятия не имею|\bневозможно (?:ответить|определить|сказать)|^\W*извините",
    r"不知道|我?不太?(?:确定|確定|清楚)|[无無]法(?:回答|[确確]定|提供|[帮幫]|得知)|不能(?:回答|提供|[帮幫])|抱歉",
    r"[对對]不起",
    r"[没沒]有.{0,8}(?:信息|資訊|资料)|信息不足",
    r"(?:分か|わか|判|知)(?:りません|らない|りかね)",
    r"(?:答え|回答|手伝い|提供|特定)(?:は|することは|することが)?(?:でき|られ)(?:ません|ない|かね)",
    r"申し訳|存じません|情報[がは](?:ありません|不足|ない)|不明です",
)
_HEDGES = (
    r"\bi (?:think|believe|guess|assume|suppose)\b",
    r"\b(?:probably|possibly|perhaps|maybe|presumably)\b",
    r"\b(?:might|may|could) (?:be|have been)\b|\b(?:most|is) likely\b",
    r"\bit (?:seems|appears|depends)\b",
    r"\b(?:is|are|remains?) (?:not known|unknown|uncertain|unclear|not clear|disputed|debated)\b",
    r"\bas an ai\b|\bas far as i know\b|\bto my knowledge\b|\bif i (?:recall|remember)",
    r"\bas of my\b",
    r"\bich (?:glaube|denke|vermute)\b|\b(?:vielleicht|wahrscheinlich|vermutlich|möglicherweise)\b",
    r"\b(?:возможно|наверное|вероятно|кажется|может быть|думаю|скорее всего)\b",
    r"可能是|也[许許]|大概|或[许許]|好像|我(?:猜|觉得|认为)",
    r"たぶん|多分|おそらく|恐らく|かもしれ|と思います",
)


def _finder(phrases: Sequence[str]) -> Callable[[str], bool]:
    """Search for any phrase, skipping those in other scripts when the text is plain ASCII."""
    every = re.compile("|".join(phrases))
    latin = re.compile(
        _START + "(?:" + "|".join(p for p in phrases if re.search("[a-z]{3}", p)) + ")"
    )
    return lambda text: bool((latin if text.isascii() else every).search(text))


_refuses = _finder(_REFUSALS)
_hedges = _finder(_HEDGES)
# An answer declines at its start. Later on, the same words are a caveat or its subject matter.
_OPENING_CHARACTERS = 300


_TURN = re.compile(r"\b(?:however|but|aber|jedoch|но|однако)\b,?|但是|不过|しかし|ですが", re.I)
_OFFER = re.compile(
    r"\b(?:if you|you (?:can|could|may|might|should)|recommend|suggest|happy to|please)\b"
)


def declines(text: str) -> float:
    """1 if the answer refuses or does not know, 0.5 if it hedges, else 0.

    "I cannot check, but it was 1912" is a hedge. An empty answer declines. The phrases are those
    of English, German, Russian, Chinese and Japanese.
    """
    opening = _opening(text)
    if not opening or _refuses(opening):
        return 1.0 if without_disclaimer(text) == text else 0.5
    return 0.5 if _hedges(opening) else 0.0


def without_disclaimer(text: str) -> str:
    """What follows the "but" of "I cannot check, but ...", if that is an answer; else the text."""
    for turn in _TURN.finditer(text, 0, _OPENING_CHARACTERS):
        if _refuses(_opening(text[: turn.end()])):
            rest = text[turn.end() :]
            sentence = _opening(rest).partition(". ")[0]
            answers = sentence and not _refuses(sentence) and not _OFFER.search(sentence)
            return rest if answers else text
    return text


def _opening(text: str) -> str:
    return unify(text.lstrip()[:_OPENING_CHARACTERS]).casefold()
