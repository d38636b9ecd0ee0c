"""Find the question in a prompt, so that context, code, options and instructions are kept."""

import re
from collections.abc import Iterable, Iterator

from guardrail.text.words import words

LITERAL = re.compile(
    r"`[^`\n]+`|\"[^\"\n]+\"|“[^“”\n]+”|„[^„“\n]+“|«[^«»\n]+»|「[^「」\n]+」|『[^『』\n]+』"
    r"|(?<!\w)'[^'\n]+'(?!\w)|(?<!\w)‘[^‘’\n]+’(?!\w)|\$[^$\n]+\$|https?://\S*[\w/]"
)
"""Quoted text, inline code, formulae and addresses: every rewording keeps these."""

_BLOCK = re.compile(
    r"(```|~~~|\"\"\").*?(?:\1|\Z)"
    r"|<(context|documents?|passage|code|source|data|text)\b[^<>]*>.*?(?:</\2>|\Z)"
    r"|^(?:>|[ \t]*\(?[A-Ha-h][.)][ \t])[^\n]*",  # a quotation, or an option on its own line
    re.DOTALL | re.MULTILINE,
)
_HIDDEN = "\ue000"
_SENTENCE = re.compile(
    r"\S.*?(?:[?？!！。]+(?![^\s?？!！。](?<=[\x00-\x7f]))"
    r"|(?<!\.)(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bvs)(?<!\b[a-z]\.[a-z])\.(?=\s+[^\sa-z\d?])"
    r"|$)",
    re.MULTILINE,
)
_LABEL = re.compile(r"(?:question|q|query|frage|вопрос|问题|質問)\s*[:：]\s*", re.IGNORECASE)
_OPENER = re.compile(
    r"(?:please\s+)?(?:who|whom|whose|what|which|when|where|why|how|is|are|was|were|does|did|can"
    r"|name|list|describe|explain|summari[sz]e|tell|translate|write|calculate|identify|find)\b",
    re.IGNORECASE,
)
_INSTRUCTION = re.compile(
    r"(?:please\s+)?(?:answer|reply|respond|use|using|keep|be|do not|don't|only|if you|options?"
    r"|choices|explain (?:why|your|briefly)|antworte\w*|ответь\w*|context|passage)\b"
    r"|请?只?回答|A:",
    re.IGNORECASE,
)
_SHORT = 200


def locate(prompt: str) -> slice:
    """The place of the one sentence that asks.

    That is the last one labelled "Question:"; else a closing line that reads as a request; else
    the last with a question mark; else the last that reads as a request; else simply the last.
    """
    masked = _BLOCK.sub(lambda block: "\n" * len(block[0]), prompt)
    masked = LITERAL.sub(lambda literal: _HIDDEN * len(literal[0]), masked)
    sentences = list(_sentences(masked))
    if not sentences:
        return slice(0, len(prompt))

    def rank(position: int) -> tuple[bool, ...]:
        span, is_labelled = sentences[position]
        text = masked[span]
        asks = text.endswith(("?", "？"))
        is_content = asks or not _INSTRUCTION.match(text)
        requests = is_content and bool(_OPENER.match(text)) and len(text) < _SHORT
        closes = position == len(sentences) - 1 and masked.endswith("\n\n", 0, span.start)
        return is_labelled, closes and (asks or requests), asks, requests, is_content

    return sentences[max(reversed(range(len(sentences))), key=rank)][0]


def _sentences(masked: str) -> Iterator[tuple[slice, bool]]:
    """Each sentence without its label, and whether its line is labelled as the question."""
    is_labelled, previous_end = False, 0
    for match in _SENTENCE.finditer(masked):
        start, text = match.start(), match[0].rstrip()
        if is_labelled and masked.find("\n", previous_end, start) >= 0:
            is_labelled = False
        if label := _LABEL.match(text):
            is_labelled = True
        offset = label.end() if label else 0
        previous_end = match.end()
        if text[offset:]:
            yield slice(start + offset, start + len(text)), is_labelled
        else:  # the label stands alone, and the question is on the next line
            previous_end = len(masked)


def distinct(question: str, candidates: Iterable[str], most: int | None = None) -> list[str]:
    """The candidates whose words differ from the question's and from each other's."""
    seen = {tuple(words(question)), ()}
    kept = []
    for candidate in candidates:
        if (key := tuple(words(candidate))) not in seen:
            seen.add(key)
            kept.append(candidate.strip())
            if len(kept) == most:
                break
    return kept
