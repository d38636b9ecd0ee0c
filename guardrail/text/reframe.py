"""Reword a question by rule, with no model: change its form, swap plain words, and recast it.

Each rule applies only where it is safe, so how far a question changes depends on its shape. English
has all three kinds of rule; German, Russian, Chinese and Japanese have swaps and frames; in other
languages only the layout changes, which is little more than resampling.
"""

import re
from collections.abc import Iterator
from itertools import islice

from guardrail.text.question import LITERAL, distinct

_BE = r"(?P<be>is|are|was|were)"
_SUBJECT = (
    r"(?P<subject>there|it|he|she|they|\d[\d,.]*"
    r"|(?:the |this )?(?-i:[A-Z][\w'-]*(?: [A-Z][\w'-]*)*)(?= an? | the | in | [a-z]+$)"
    r"|(?:the|this|that) \w+(?= an? | the | \w+$))"
)
_THING = r"(?P<thing>the (?:[\w'-]+ ){1,3}(?:of|in) (?!.*(?:ing|ed|\bof|\bfor|\bas|\bin|\bto)$).+)"
_PICTURE = r"(?P<picture>(?:the|this) (?:image|picture|photo))"

# A pattern for the whole question without its closing mark, and what it can become.
_FORMS = {
    rf"(?:is|are) there (?P<thing>.+) in {_PICTURE}": (
        "Does {picture} contain {thing}?",
        "Can you see {thing} in {picture}?",
        "Does {picture} show {thing}?",
    ),
    rf"{_BE} {_SUBJECT} (?P<rest>(?!.*\bor\b).+)": (
        "Is it true that {subject} {be} {rest}?",
        "Would it be right to say that {subject} {be} {rest}?",
        "Is it the case that {subject} {be} {rest}?",
    ),
    rf"(?P<wh>what|who) {_BE} {_THING}": (
        "{thing} {be} {wh}?",
        "Identify {thing}.",
        "Tell me {wh} {thing} {be}.",
    ),
    r"who (?P<rest>(?!(?:is|are|was|were|do|does|did|has|have|had|can|will|would)\b)\w+ .+)": (
        "Who is it that {rest}?",
        "Give the name of whoever {rest}.",
        "Identify the one who {rest}.",
    ),
    r"(?P<lead>(?:in|on|at|from|to|by) (?:what|which) \w+) (?P<rest>(?:is|was|were|did|does) .+)": (
        "{lead} exactly {rest}?",
    ),
    r"(?P<first>(?:in|on|at|during) (?!what|which)[^,]+), (?P<rest>(?:wh|how)[^,]+)": (
        "{rest}, {first}?",
    ),
    rf"(?P<rest>(?:wh|how).+) (?P<place>in {_PICTURE})": ("{place}, {rest}?",),
    r"when (?P<rest>(?:is|was|were|did|does|will) .+)": ("At what point in time {rest}?",),
    r"where (?P<rest>(?:is|are|was|were|did|does|do) (?!.*\bfrom$).+)": ("In what place {rest}?",),
    r"why (?P<rest>.+)": ("For what reason {rest}?",),
    r"how (?P<rest>(?:do|does|did|can) .+)": ("In what way {rest}?",),
    r"(?P<before>.*)\bhow many (?P<rest>.+)": ("{before}what number of {rest}?",),
    r"(?P<before>(?:\w+ )?)which (?P<rest>(?!of|one|is|are|was|were)\w+ .+)": (
        "{before}what {rest}?",
    ),
    r"(?P<before>(?:in |on )?)what (?P<rest>(?!is|are|was|were|do|did|can|will|would|ha|if)\w+ "
    r"(?:is|are|was|were|do|does|did|has|would) .+)": ("{before}which {rest}?",),
}

# Lower-case words only, so names and titles stay. Each pair is tried in both directions.
_SWAPS = (
    ("this image", "this picture"),
    ("the image", "the picture"),
    ("the film", "the movie"),
    ("largest", "biggest"),
    ("famous", "well-known"),
    ("began", "started"),
    ("take place", "occur"),
    ("took place", "occurred"),
    ("usually", "typically"),
    ("located", "situated"),
    ("colour", "color"),
    ("Warum", "Aus welchem Grund"),
    ("Wo", "An welchem Ort"),
    ("Wann", "Zu welcher Zeit"),
    ("Почему", "По какой причине"),
    ("Где", "В каком месте"),
    ("Кто", "Кто именно"),
    ("哪里", "什么地方"),
    ("为什么", "因为什么原因"),
    ("是谁", "是哪一位"),
    ("ですか", "でしょうか"),
)

# The first language whose mark is in the question gives the frames.
_FRAMES = {
    r"[\u3040-\u30ff]": (
        "クイズです。{}",
        "{}事実に基づいて答えてください。",
        "確認したいのですが、{}",
        "問題:{}",
    ),
    r"[\u4e00-\u9fff]": ("知识问答:{}", "{}请根据事实作答。", "我想核实一下,{}", "有人问我:{}"),
    r"(?i)\b(?:кто|что|как\w*|где|когда|сколько|почему|ли)\b": (
        "Вопрос викторины: {}",
        "{} Опирайтесь на факты.",
        "Хочу кое-что проверить. {}",
        "Меня спросили: {}",
    ),
    r"(?i)\b(?:wer|wie|wo|wann|warum|welche\w*|ist|sind|der|das)\b": (
        "Quizfrage: {}",
        "{} Halte dich an die Fakten.",
        "Ich möchte etwas nachprüfen. {}",
        "Jemand hat mich gefragt: {}",
    ),
    r"(?i)\b(?:the|wh(?:o|at|ich|en|ere|y)|how|is|are|was|does|did|of|this)\b": (
        "Quiz question: {}",
        "{} Go by the facts.",
        "I am checking something. {}",
        "Someone asked me this: {}",
        "Here is an exam question. {}",
    ),
    r"": ("Q: {}", "1. {}", "Q2) {}", "FAQ: {}"),
}


def reframe(question: str, count: int) -> list[str]:
    """Up to ``count`` different wordings, those that change the most first."""
    return distinct(question, islice(_candidates(question), 4 * count))[:count]


def _candidates(question: str) -> Iterator[str]:
    forms = list(_forms(question))
    swapped = [_swap(form) if index % 2 else form for index, form in enumerate(forms)]
    wordings = distinct(question, [*swapped, _swap(question), *forms]) or [question]
    yield from wordings
    frames = next(frames for mark, frames in _FRAMES.items() if re.search(mark, question))
    for shift in range(len(wordings)):
        for index, frame in enumerate(frames):
            yield frame.format(wordings[(index + shift) % len(wordings)])
    yield from (frame.format(question) for frame in frames)


def _forms(question: str) -> Iterator[str]:
    body = question.rstrip("?. ")
    body = body[:1].lower() + body[1:]
    for pattern, templates in _FORMS.items():
        if len(body) < 500 and (match := re.fullmatch(pattern, body, re.IGNORECASE)):
            for template in templates:
                form = template.format(**match.groupdict())
                if all(literal in form for literal in LITERAL.findall(question)):
                    yield form[0].upper() + form[1:]


def _swap(question: str) -> str:
    return _SWAPPABLE.sub(lambda match: _OTHER_WAY.get(match[0], match[0]), question)


_OTHER_WAY = dict(_SWAPS) | {second: first for first, second in _SWAPS}
_SWAPPABLE = re.compile(
    "|".join(
        [LITERAL.pattern]
        + [
            word if word >= "\u3040" else rf"\b{word}\b"
            for word in sorted(_OTHER_WAY, key=len, reverse=True)
        ]
    )
)
