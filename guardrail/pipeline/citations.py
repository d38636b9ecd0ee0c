"""Turn a checker's evidence into citations: offsets in the served text and in the caller's own."""

from collections.abc import Collection, Iterator, Sequence

from guardrail.inquiry import Inquiry
from guardrail.text.trimming import Span
from guardrail.values.decision import Citation
from guardrail.values.request import Request, own_text
from guardrail.values.scores import Excerpt, PartScore


def citations(
    served: str, inquiry: Inquiry, parts: Sequence[PartScore], removed: Collection[Span] = ()
) -> tuple[Citation, ...]:
    """Cite the support for each part of `inquiry.draft` that has passed, and is in `served`."""
    evidence = {part.start: part.excerpts for part in parts if part.excerpts and part.claims}
    if not evidence:
        return ()
    doubted = {part.start for part in parts if part.is_doubted}
    draft = inquiry.draft.text
    spans = [(p.start, p.end) for p in inquiry.reading.parts if p.end <= len(draft)]
    kept = [span for span in spans if span not in removed]
    found = (
        citation
        for (start, _), span in located(kept, draft, served).items()
        if start not in doubted
        for excerpt in evidence.get(start, ())
        for citation in _cited(span, excerpt, inquiry.request)
    )
    return tuple(dict.fromkeys(found))


def located(spans: Sequence[Span], old: str, new: str) -> dict[Span, Span]:
    """Find where stretches of a text are, in the same order, in an edited copy of it."""
    if new.startswith(old):
        return {span: span for span in spans}
    found, after = {}, 0
    for start, end in spans:
        if (at := new.find(old[start:end], after)) >= 0:
            found[start, end] = at, (after := at + end - start)
    return found


def _cited(span: Span, excerpt: Excerpt, request: Request) -> Iterator[Citation]:
    """Yield the citation, unless the evidence is in no passage or message, as a tool's schema is.

    A source's text is decoded for the checker, and a message's has the named passages put in. So
    the words are looked up in what the caller gave. If they are not there, all of that is cited.
    """
    source, context = request.sources[excerpt.source], request.context or ()
    words = source.text[excerpt.start : excerpt.end].strip()
    places: list[tuple[int | None, int | None, str]]
    if source.passage is not None:
        places = [(source.passage, None, context[source.passage])]
    elif source.message is not None:
        places = [(None, source.message, own_text(request, source.message))]
        places += [(index, None, passage) for index, passage in enumerate(context)]
    else:
        return
    passage, message, text = next((place for place in places if words in place[2]), places[0])
    at = text.find(words, excerpt.start if text == source.text else 0) if words else -1
    start, end = (at, at + len(words)) if at >= 0 else (0, len(text))
    yield Citation(
        start=span[0],
        end=span[1],
        passage=passage,
        message=message,
        source_start=start,
        source_end=end,
    )
