"""Ask a model for paraphrases, and keep only the lines of its reply that are valid ones."""

import re
from collections.abc import Sequence
from dataclasses import replace

from guardrail.text.declining import is_greeting
from guardrail.text.language import language_of
from guardrail.text.question import (
    LABEL,
    LITERAL,
    asks,
    distinct,
    is_question,
    is_whole_question,
    locate,
)
from guardrail.text.reasoning import without_reasoning
from guardrail.text.terms import Kind, terms
from guardrail.text.words import words
from guardrail.values.answer import Answer
from guardrail.values.request import Request, text_of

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
_IN_CONVERSATION = (
    " What you reword is the user's next message in a conversation, and must mean the same there."
    " A statement stays a statement."
)
_EXAMPLE_TURNS = (f"User: {_EXAMPLE}", "Assistant: About 1,000 km.")
_EXAMPLE_FOLLOW_UP = "and the Seine?"
_EXAMPLE_FOLLOW_UPS = (
    "And how long is the Seine?",
    "What about the length of the Seine?",
    "What length does the Seine have?",
    "And how far does the Seine run?",
    "How about the Seine, how long is that?",
)
_MARKER = re.compile(
    rf"^\s*(?:[-*•–]\s+|\(?\d{{1,3}}(?:[.):]\s+|[、．)])|{LABEL.pattern})+", re.IGNORECASE
)
_COLONS = (":", "：")
_UNFINISHED = re.compile(r"__|(?:\.\.\.|[^.!。！])$")
_MOST_TOKENS = 4000
_TURNS = 4
_TURN_CHARACTERS = 600


def is_worth_asking(question: str) -> bool:
    """Whether to request paraphrases. Small talk and replies like "2" have no safe rewording."""
    is_bare = len(words(question)) < 2 and not is_question(question)
    return not is_bare and bool(words(question)) and not is_greeting(question)


def earlier_turns(asked: Request) -> list[str]:
    """What a follow-up may refer to: the last questions and answers, without their passages."""
    last = max(at for at, message in enumerate(asked.messages) if message["role"] == "user")
    spoken = [m for m in asked.messages[:last] if m["role"] in ("user", "assistant")]
    if all(message["role"] == "user" for message in spoken) or not _may_refer_back(asked.question):
        return []
    turns = []
    for message in [message for message in spoken if text_of(message).strip()][-_TURNS:]:
        text = text_of(message)
        said = text[locate(text)] if message["role"] == "user" else without_reasoning(text)
        turns.append(f"{message['role'].title()}: {' '.join(said[-_TURN_CHARACTERS:].split())}")
    return turns


def _may_refer_back(question: str) -> bool:
    has_pronoun = not language_of(question).pronouns.isdisjoint(words(question))
    return has_pronoun or not is_whole_question(question)


def request(question: str, count: int, turns: Sequence[str] = ()) -> Request:
    """Build the paraphrase request. Its example keeps small models from answering the question."""
    shown = (_EXAMPLE_FOLLOW_UPS if turns else _EXAMPLE_REWORDINGS)[: max(count, 2)]
    example = (_EXAMPLE_FOLLOW_UP, _EXAMPLE_TURNS) if turns else (_EXAMPLE, ())
    messages = (
        {"role": "system", "content": _INSTRUCTIONS + (_IN_CONVERSATION if turns else "")},
        {"role": "user", "content": _task(len(shown), *example)},
        {"role": "assistant", "content": "\n".join(f"{n}. {s}" for n, s in enumerate(shown, 1))},
        {"role": "user", "content": _task(count, question, turns)},
    )
    room = min(count * (16 + len(question.encode()) // 2 + 8 * bool(turns)), _MOST_TOKENS)
    return Request(messages, {"temperature": 0.7, "max_tokens": room}, purpose="aside")


def with_room_to_think(asking: Request) -> Request:
    """Raise the token cap for a retry. It starts low, as a small model may ramble to any cap."""
    return replace(asking, params={**asking.params, "max_tokens": _MOST_TOKENS})


def was_thinking(question: str, reply: Answer) -> bool:
    """Whether the token cap cut off a model that had spent its tokens on thinking.

    Thinking may have no tag, where the chat template opened it. Then it shows by its first line.
    """
    if reply.finish_reason != "length" or reply.refused:
        return False
    first = reply.said.strip().partition("\n")[0].strip()
    is_listing = _MARKER.match(first) or first.endswith(":") or first.startswith(("```", "["))
    return reply.said != reply.content or not (is_listing or _rewords(question, _cleaned(first)))


def read(question: str, reply: Answer) -> list[str]:
    """Drop thinking, numbering, preambles, repeats, answers, and lines that ask another thing."""
    is_untagged_thinking = reply.said == reply.content and was_thinking(question, reply)
    lines = [] if reply.refused or is_untagged_thinking else reply.said.splitlines()
    if reply.finish_reason == "length":
        lines = lines[:-1]
    # A colon ends a preamble, but also the numbered wordings of a sentence to be completed.
    lines = [line for line in lines if _MARKER.match(line) or not _cleaned(line).endswith(_COLONS)]
    return distinct(question, (line for line in map(_cleaned, lines) if _rewords(question, line)))


def _task(count: int, message: str, turns: Sequence[str]) -> str:
    return "\n".join([*turns, f"Reword in {count} different ways: {message}"])


def _cleaned(line: str) -> str:
    line = _MARKER.sub("", line.replace("**", "")).strip()
    quoted = re.fullmatch(r'["“](.*)["”],?', line)
    return quoted[1].replace('\\"', '"') if quoted and not LITERAL.match(quoted[1]) else line


def _rewords(question: str, line: str) -> bool:
    if line.endswith("!") or (line.endswith(_COLONS) and not question.endswith(_COLONS)):
        return False
    if line in (*_EXAMPLE_REWORDINGS, *_EXAMPLE_FOLLOW_UPS) and question != _EXAMPLE:
        return False
    before, after = set(words(question)), set(words(line))
    return (
        bool(before & after)
        and _numbers(before) == _numbers(after)
        and all(literal in line for literal in LITERAL.findall(question))
        and _does_the_same(question, line)
    )


def _does_the_same(question: str, line: str) -> bool:
    """A question stays a question, a statement a statement, and a negation a negation.

    A follow-up or a complaint also keeps its names and its "my", as a model may drift from those.
    A sentence that is left to be completed asks something, and so may become a question.
    """
    language = language_of(question)
    before, after = (terms(text, language) for text in (question, line))
    if len({any(term.kind is Kind.NEGATION for term in each) for each in (before, after)}) > 1:
        return False
    names = (term for term in before[1:] if term.kind is Kind.NAME and not language.script)
    personal = language.personal.intersection(words(question))
    own = {term.stem for term in names} | personal
    if not is_whole_question(question) and not own <= {term.stem for term in after}:
        return False
    if asks(question):
        return asks(line)
    return not is_question(line) or bool(_UNFINISHED.search(question) and not personal)


def _numbers(tokens: set[str]) -> set[str]:
    return {token for token in tokens if token[0].isdigit()}
