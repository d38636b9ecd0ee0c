"""Which recorded calls to a judge may answer a prompt, and what a recording notes to tell that."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from guardrail.detectors.checkers.prompts import (
    ANSWER,
    EARLIER,
    Prompt,
    Section,
    by_sources,
    sections,
)
from guardrail.detectors.inquiry import JUDGING, JUDGING_PROBES, JUDGING_SOURCES
from guardrail.evaluation.rows import Variant
from guardrail.policy.validity import digest
from guardrail.text.reading import read
from guardrail.values.request import Request

_DETECTORS = {JUDGING_SOURCES: "grounding", JUDGING_PROBES: "inv_entropy"}


def sources_digest(prompt: Prompt) -> str:
    return digest("\n".join(map(str, prompt.sources)))


def marked(
    variants: Iterable[Variant], policy: Mapping[str, Any], request: Request | None = None
) -> Iterator[Variant]:
    """The variants, with the judge that a policy's document names and the request's sources."""
    sources = None
    for variant in variants:
        if variant.kind not in JUDGING:
            yield variant
            continue
        if request and not sources:
            sources = sources_digest(by_sources(request.sources, read("", "")))
        checker = policy["detectors"].get(_DETECTORS[variant.kind], {}).get("checker")
        named = checker.get("model") if isinstance(checker, Mapping) else None
        judge = named.get("name") if isinstance(named, Mapping) else None
        yield variant.model_copy(update={"judge": judge, "sources": sources})


def serving(variants: Iterable[Variant], prompt: Prompt, judge: str | None) -> list[Variant]:
    """The calls that went to this judge, about these sources and this draft or a start of it.

    A part is graded beside the others, so its verdict does not outlast an edit to any of them.
    """
    sources, parts = sources_digest(prompt), _parts(prompt.task)
    return [
        each
        for each in variants
        if each.judge == judge
        and each.sources in (None, sources)
        and _parts(sections(each.prompt)) <= parts
    ]


def _parts(task: Sequence[Section]) -> set[tuple[int, str]]:
    of_the_draft = (each for each in task if each.heading in (EARLIER, ANSWER))
    return {line for each in of_the_draft for line in each.lines.items()}
