"""Reword a question by rule, with no model: change its form, swap plain words, and recast it.

Each rule fits a narrow pattern, so how far a question changes depends on its shape. English
has all three kinds of rule; German, Russian, Chinese and Japanese have swaps and frames; in other
languages only the layout changes, which is little more than resampling.
"""

import re
from collections.abc import Iterator

from guardrail.text.question import LITERAL, distinct

_BE = r"(?P<be>is|are|was|were)"
_INVERTS = r"(?:do|does|did|can|could|will|would|should|may|might|must)\b"
_VERB = (
    r"(?:(?:is|are|was|were) (?=the (?:\w+ ){1,2}(?:of|in) |(?!the )\w+ed\b|known|made)"
    r"|(?:has|have|had) (?=an? |the \w+st |been |won |\w+ed )"
    r"|\w+ed |wrote |won |sang |made |makes |became )"
)
"""The start of what is said about a subject, in cases where it cannot be an inverted question."""
_WHOLE = r"(?!.*\b(?:\w+ing|\w+ed|of|for|as|in|to|from|by|with|on|about|like)$)"
"""Rules out a question that ends in a word which belongs to its start: "What is it made of?"."""
_SUBJECT = (
    r"(?P<subject>there|it|he|she|they|\d[\d,.]*"
    r"|(?:the |this )?(?-i:[A-Z][\w'-]*(?: [A-Z][\w'-]*)*)(?= an? | the | in | [a-z]+$)"
    r"|(?:the|this|that) \w+(?= an? | the | \w+$))"
)
_NOUN = rf"(?P<noun>(?!{_INVERTS}|(?:is|are|was|were|has|have|had|if|of|one|two|three)\b)[\w-]+"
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
    rf"(?P<wh>what|who) {_BE} {_WHOLE}(?P<thing>the (?:[\w'-]+ ){{1,4}}(?:of|in|for|to) .+)": (
        "{thing} {be} {wh}?",
        "Identify {thing}.",
        "Tell me {wh} {thing} {be}.",
    ),
    r"what (?:(?:is|are) (?=.* called$)|do (?:you|we) call )(?P<thing>.+?)(?: called)?": (
        "What is the name for {thing}?",
        "Give the term for {thing}.",
    ),
    rf"who (?P<rest>(?:{_VERB}|(?!{_INVERTS}|(?:is|are|was|were|has|have)\b)\w+ ).+)": (
        "Who is it that {rest}?",
        "Give the name of whoever {rest}.",
        "Identify the one who {rest}.",
    ),
    rf"(?:which|what) {_NOUN}(?: [\w-]+){{0,2}}?) (?P<rest>{_VERB}{_WHOLE}.+)": (
        "Name the {noun} that {rest}.",
        "I am looking for the {noun} that {rest}. Which is it?",
    ),
    rf"what (?P<rest>(?!is|are|was|were){_VERB}.+)": ("What is it that {rest}?",),
    r"which of (?P<set>the following|these)\b(?P<rest>.+)": ("Among {set}, which{rest}?",),
    rf"(?P<before>(?!wh|how)(?:\S+ ){{2,}}?)(?<!, )(?:which|what) {_NOUN}(?: \w+)??)(?<!s)"
    rf"(?P<after>(?: (?:of|in) (?!.*\b(?:is|are|was|were|wh\w+|{_INVERTS})\b).+)?)": (
        "{before}a certain {noun}{after}. Which {noun}?",
    ),
    r"(?P<before>(?!wh|how).+ (?:called|as|of|by|about)) (?P<wh>what|who|whom)": (
        "Fill in the blank: {before} ___.",
    ),
    r"(?P<lead>(?:in|on|at|from|to|by) (?:what|which) \w+) (?P<rest>(?:is|was|were|did) .+)": (
        "{lead} exactly {rest}?",
    ),
    r"(?P<first>(?:in|on|at|during|\w+ed) (?!what|which)[^,]+), (?P<rest>(?:wh|how)[^,]+)": (
        "{rest}, {first}?",
    ),
    rf"(?P<rest>(?:wh|how).+) (?P<place>in {_PICTURE})": ("{place}, {rest}?",),
    r"when (?P<rest>(?:is|was|were|did|does|will) .+)": ("At what point in time {rest}?",),
    r"where (?P<rest>(?:is|are|was|were|did|does|do) (?!.*\bfrom\b).+)": ("In what place {rest}?",),
    r"why (?P<rest>.+)": ("For what reason {rest}?",),
    r"how (?P<rest>(?:do|does|did|can) .+)": ("In what way {rest}?",),
    r"(?P<before>.*)\bhow many (?P<rest>.+)": ("{before}what number of {rest}?",),
    rf"(?P<before>(?:\w+ )?)which {_NOUN}) (?P<rest>(?!.*\bor\b).+)": (
        "{before}what {noun} {rest}?",
    ),
    rf"(?P<before>(?:\w+ )?)what {_NOUN}) (?P<rest>(?:is|are|was|were|has|of|{_INVERTS}) .+)": (
        "{before}which {noun} {rest}?",
    ),
    r"(?P<wh>what|who) (?P<rest>(?:is|are|was|were|do|does|did) .+)": ("{wh} exactly {rest}?",),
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
    return distinct(question, _candidates(question), count)


def _candidates(question: str) -> Iterator[str]:
    forms = list(_forms(question))
    swapped = [_swap(form) if index % 2 else form for index, form in enumerate(forms)]
    wordings = distinct(question, [*swapped, _swap(question), *forms])
    yield from wordings
    wordings.append(question if question.endswith(tuple(".?!:。？")) else f"{question}.")
    frames = next(frames for mark, frames in _FRAMES.items() if re.search(mark, question))
    for shift in range(len(wordings)):
        for index, frame in enumerate(frames):
            yield frame.format(wordings[(index + shift) % len(wordings)])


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
