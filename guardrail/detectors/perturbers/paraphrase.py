"""Ask a model for paraphrases, and keep only the lines of its reply that are."""

import re

from guardrail.text.question import LITERAL, distinct
from guardrail.text.words import words
from guardrail.values.answer import Answer
from guardrail.values.request import Request

_INSTRUCTIONS = (
    "You reword questions. Keep the meaning and the language, and keep every name, number and "
    "quoted text as it is. Never answer the question. Write one rewording on each line."
)
_EXAMPLE = "How long is the river Loire?"
_EXAMPLE_REWORDINGS = (
    "What is the length of the river Loire?",
    "Over what distance does the river Loire flow?",
    "The river Loire has what total length?",
    "How far does the Loire run from source to mouth?",
    "What length does the Loire river have?",
)
_MARKER = re.compile(
    r"^\s*(?:[-*•–]\s+|\(?\d{1,3}(?:[.):]\s+|[、．)])|(?:rewording|paraphrase|question)\s*\d*:\s*)+",
    re.IGNORECASE,
)
_QUESTION_WORD = re.compile(r"(?:who|what|which|when|where|why|how)\b", re.IGNORECASE)
_REQUEST = re.compile(r"(?:please|name|tell|state|identify|give|list)\b", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:not|never|except)\b|n['’]t\b", re.IGNORECASE)


def request(question: str, count: int) -> Request:
    """The worked example is what makes small models reword a question and not answer it."""
    shown = _EXAMPLE_REWORDINGS[: max(count, 2)]
    example = "\n".join(f"{number}. {line}" for number, line in enumerate(shown, 1))
    messages = (
        {"role": "system", "content": _INSTRUCTIONS},
        {"role": "user", "content": f"Reword in {len(shown)} different ways: {_EXAMPLE}"},
        {"role": "assistant", "content": example},
        {"role": "user", "content": f"Reword in {count} different ways: {question}"},
    )
    room = count * (16 + len(question.encode()) // 2)
    return Request(messages, {"temperature": 0.7, "max_tokens": min(room, 4000)}, purpose="aside")


def read(question: str, reply: Answer) -> list[str]:
    """Drop numbering, preambles, repeats, answers, and lines that changed what is asked."""
    lines = [] if reply.refused else reply.text.splitlines()
    if reply.finish_reason == "length":
        lines = lines[:-1]
    cleaned = (_unwrapped(_MARKER.sub("", line.replace("**", "")).strip()) for line in lines)
    return distinct(question, (line for line in cleaned if _rewords(question, line)))


def _unwrapped(line: str) -> str:
    quoted = re.fullmatch(r'["“](.*)["”],?', line)
    return quoted[1].replace('\\"', '"') if quoted and not LITERAL.match(quoted[1]) else line


def _rewords(question: str, line: str) -> bool:
    asks = question.endswith(("?", "？")) or _QUESTION_WORD.match(question)
    if asks and not (
        line.endswith(("?", "？")) or _QUESTION_WORD.match(line) or _REQUEST.match(line)
    ):
        return False
    if line.endswith((":", "：", "!")) or (line in _EXAMPLE_REWORDINGS and question != _EXAMPLE):
        return False
    before, after = set(words(question)), set(words(line))
    return (
        bool(before & after)
        and _numbers(before) == _numbers(after)
        and bool(_NEGATION.search(question)) == bool(_NEGATION.search(line))
        and all(literal in line for literal in LITERAL.findall(question))
    )


def _numbers(tokens: set[str]) -> set[str]:
    return {token for token in tokens if token[0].isdigit()}
