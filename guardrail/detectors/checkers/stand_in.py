"""Answer a judge's prompt with the verdicts of `words`, so that tests need no model."""

from collections.abc import Mapping
from itertools import accumulate

from guardrail.base.errors import CheckFailed, ModelError
from guardrail.detectors.checkers.index import Index
from guardrail.detectors.checkers.prompts import ANSWER, BY_SOURCES, EARLIER, Prompt, Section
from guardrail.detectors.checkers.protocol import Check, Finding
from guardrail.detectors.checkers.replies import (
    DOUBTED,
    SAME,
    ProbesReply,
    SourcesReply,
    Verdict,
    Verdicts,
)
from guardrail.detectors.checkers.words import Words, compared
from guardrail.detectors.has_context import seems_to_hold_facts
from guardrail.text.declining import declines
from guardrail.text.options import option_lines
from guardrail.text.question import locate
from guardrail.text.reading import Reading, read
from guardrail.values.sources import ASSISTANT, INSTRUCTIONS, USER, Source

_CONTROL = Verdict(part=0, kind="side", grade=99)
_NO_CLAIM = Finding(1, 0, claims=False)


def reply_by_words(prompt: Prompt) -> str | ModelError:
    """The reply; or an error, where `words` cannot read the text."""
    asked = next((each.text for each in reversed(prompt.sources) if each.heading == USER), "")
    question = asked[locate(asked)]
    parts = {
        n: line.replace("```", "")
        for s in prompt.task
        if s.heading in (EARLIER, ANSWER)
        for n, line in s.lines.items()
    }
    draft = read("\n".join(parts.values()), question)
    if prompt.instructions != BY_SOURCES:
        question = "\n".join([question, *option_lines(asked)])
        return _on_probes(prompt, draft, question).model_dump_json()
    try:
        return _on_sources(prompt, draft, parts, question).model_dump_json()
    except CheckFailed as error:
        return ModelError(str(error), status=500)


def _on_sources(
    prompt: Prompt, draft: Reading, parts: Mapping[int, str], question: str
) -> SourcesReply:
    sources = [Source(s.heading, s.text, "") for s in prompt.sources if s.heading != ASSISTANT]
    is_given = any(each.speaker not in (INSTRUCTIONS, USER, "tools") for each in sources)
    has_facts = is_given or seems_to_hold_facts(sources)
    if has_facts:
        check = Words().supported(draft, Index(sources, question))
    else:
        check = Check({part.start: Finding(0, 0) for part in draft.statements})
    numbers = {line: n for each in prompt.sources for n, line in each.lines.items()}

    def verdict(part: int, found: Finding) -> Verdict:
        grade = round(100 * (1 - found.support))
        if grade > DOUBTED:
            reason = "The sources lack its words or figures."
            return Verdict(part=part, kind="main", grade=grade, reason=reason)
        cited = (numbers.get(found.quote, 1),) if found.claims else ()
        return Verdict(part=part, kind="main" if cited else "none", grade=grade, evidence=cited)

    found = _by_line(check, parts)
    return SourcesReply(
        id=prompt.id,
        facts=has_facts,
        declines=declines(draft.text) == 1,
        parts=[*(verdict(part, found[part]) for part in prompt.parts), _CONTROL],
    )


def _on_probes(prompt: Prompt, draft: Reading, question: str) -> ProbesReply:
    checks = [
        compared(draft, read(o.text, question, draft.language), question) for o in prompt.others
    ]

    def verdicts(other: Section, check: Check) -> Verdicts:
        rows = [Verdict(part=0, grade=SAME)]
        for part, found in _by_line(check, prompt.parts).items():
            grade = round(100 * (1 - check.overall * (1 - found.conflict)))
            grade = max(grade, SAME) if found.support < 0.5 else grade
            cited = [n for n, line in other.lines.items() if found.quote and found.quote in line]
            rows.append(Verdict(part=part, grade=grade, evidence=tuple(cited[:1])))
        return Verdicts(declines=declines(other.text) == 1, parts=rows)

    return ProbesReply(
        id=prompt.id,
        declines=declines(draft.text) == 1,
        none=[n for n, found in _by_line(checks[0], prompt.parts).items() if not found.claims],
        others=list(map(verdicts, prompt.others, checks)),
    )


def _by_line(check: Check, parts: Mapping[int, str]) -> dict[int, Finding]:
    """The worst finding in each line of the draft, which was put together from these parts."""
    found = dict.fromkeys(parts, _NO_CLAIM)
    ends = list(zip(accumulate(len(line) + 1 for line in parts.values()), parts, strict=True))
    for start, finding in sorted(check.findings.items(), key=lambda pair: -pair[1].support):
        if finding.claims:
            found[next(part for end, part in ends if start < end)] = finding
    return found
