"""Find object hallucinations: ask a model whether each thing that a draft names is pictured.

Any noun of an English sentence may be such a thing.
"""

import asyncio
import re
import threading
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import chain, groupby
from statistics import geometric_mean
from typing import Any, NamedTuple

from pydantic import Field

from guardrail.base.concurrency import in_thread
from guardrail.base.errors import CheckFailed, needs_extra
from guardrail.base.options import Options, Whole
from guardrail.detectors.contract import Declaration, Measurement
from guardrail.detectors.self_report import stated_verdict, weighed_verdict
from guardrail.inquiry import Inquiry
from guardrail.text.language import language, language_of
from guardrail.text.parts import Part
from guardrail.text.question import asks, is_question
from guardrail.text.reading import Reading
from guardrail.text.words import words
from guardrail.values.model import ModelSpec
from guardrail.values.request import Request
from guardrail.values.scores import PartScore, Quote, Stance

_TOKEN = re.compile(r'"[^"]*"|“[^”]*”|n[\'’]t\b|[\'’]s\b|[^\W_]+?(?=n[\'’]t\b)|\w+(?:-\w+)*|\S')
_LOADING = threading.Lock()
_NOUNS = ("NN", "NNS")
_DETERMINERS = ("DT", "PRP$", "POS", "CD")
_ADJECTIVES = ("JJ", "JJR", "JJS", "VBN")
_SINGULAR = ("a", "an", "one", "another", "each", "this")

_ORIGIN = "the picture"
_SECOND_LOOK, _WITNESS = "visual_grounding", "witness"  # the kinds of call, in the audit log
_YES_OR_NO = "Answer yes or no."
_SUREST = 1e-6


class Claim(NamedTuple):
    """Something that a part says of the image."""

    question: str
    thing: str | None = None
    """The object that is said to be there. A sentence that is asked about whole has none."""


class VisualGrounding(Options):
    """Checks that the objects a draft names are in the image, by asking a model about each."""

    witness: ModelSpec | None = None
    """A vision model or an `owlvit` object detector to ask, in place of the model that wrote."""
    second_look: bool = False
    """Beside a witness, ask the model that wrote too, and average their log-odds."""
    questions: Whole = Field(32, ge=1, le=256)
    """The most questions for one draft. A part that needs more is not confirmed."""
    max_tokens: Whole = Field(16, ge=1)
    """The token limit per reply. 1 is enough for a local model; a reasoning one needs far more."""

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            signals=("unseen", "things_named"),
            unit_signals=("unseen",),
            part_signals=("unseen",),
            asks_aside=self.second_look or not self.witness,
            other_models=(self.witness,) if self.witness else (),
        )

    async def prepare(self) -> None:
        if not tagger.cache_info().currsize:
            await in_thread(tagger)

    async def measure(self, inquiry: Inquiry) -> Measurement:
        if not inquiry.request.images:
            raise CheckFailed("the request has no picture for visual_grounding to look at")
        reading = inquiry.reading
        claims = await in_thread(claims_of, reading, len(inquiry.request.images))
        distinct = list(dict.fromkeys(chain(*claims.values())))
        chances = await self._chances(inquiry, distinct[: self.questions])
        parts = tuple(_scored(part, own, chances, reading) for part, own in claims.items())
        if await in_thread(_is_open, inquiry.request):
            parts = tuple(replace(part, kind="side") for part in parts)
        unseen = max((part.score for part in parts), default=0.0)
        return Measurement({"unseen": unseen, "things_named": len(distinct)}, parts=parts)

    async def _chances(self, inquiry: Inquiry, claims: Sequence[Claim]) -> dict[Claim, float]:
        """P(yes) for each claim that got a verdict. Some must, and with a witness all."""
        replies = await asyncio.gather(
            *(self._chance(inquiry, claim) for claim in claims), return_exceptions=True
        )
        failures = [reply for reply in replies if isinstance(reply, BaseException)]
        is_fatal = self.witness or len(failures) == len(replies)
        for failure in failures:
            if is_fatal or not isinstance(failure, CheckFailed):
                raise failure
        pairs = zip(claims, replies, strict=True)
        return {claim: reply for claim, reply in pairs if isinstance(reply, float)}

    async def _chance(self, inquiry: Inquiry, claim: Claim) -> float:
        # An object detector takes the name of a thing, and no question.
        is_detector = self.witness and self.witness.provider == "owlvit"
        prompt = claim.thing if is_detector else claim.question
        asking = [self._ask(inquiry, prompt, self.witness)] if self.witness and prompt else []
        if self.second_look or not self.witness:
            asking.append(self._ask(inquiry, claim.question))
        if not asking:
            raise CheckFailed("owlvit knows only English. For other languages, add second_look")
        return _pooled(await asyncio.gather(*asking))

    async def _ask(self, inquiry: Inquiry, prompt: str, witness: ModelSpec | None = None) -> float:
        """Return one model's P(yes). The draft is not shown, as it would bias the model."""
        messages = inquiry.request.messages
        contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
        images = [part for part in chain(*contents) if part["type"] == "image_url"]
        turn = {"role": "user", "content": [*images, {"type": "text", "text": prompt}]}
        params = {"temperature": 0, "logprobs": True, "top_logprobs": 5}
        request = Request((turn,), params | {"max_tokens": self.max_tokens})
        reply = await inquiry.aside(_WITNESS if witness else _SECOND_LOOK, request, witness)
        for verdict in (weighed_verdict(reply), stated_verdict(reply)):
            if verdict is not None:
                return float(verdict)
        raise CheckFailed("the model said neither yes nor no to what visual_grounding asked")


def _is_open(request: Request) -> bool:
    """Whether it only asks for a description, so that no one sentence is the direct answer.

    "Describe this image." does. A question does not, nor a request about a thing or the user.
    """
    asked = request.prompt.strip()
    if asked != request.question or is_question(asked) or language_of(asked).code != "en":
        return False
    about_the_user = language("en").personal.intersection(words(asked))
    asks_within = any(word.tag.startswith("W") for word in _tagged(asked))  # "Tell what he holds."
    return asks(asked) and not (about_the_user or asks_within or things(asked))


def _pooled(chances: Sequence[float]) -> float:
    """The probability whose odds are the geometric mean of these probabilities' odds."""
    odds = geometric_mean(max(p, _SUREST) / max(1 - p, _SUREST) for p in chances)
    return odds / (1 + odds)


def claims_of(reading: Reading, images: int = 1) -> dict[Part, list[Claim]]:
    """What to ask about each statement. In a language other than English, it is asked whole."""
    where = "the image" if images == 1 else "one of the images"

    def of(part: Part) -> list[Claim]:
        if language_of(part.text, reading.language).code != "en":
            return [Claim(f'{_YES_OR_NO} Is this true of {where}: "{part.text}"?')]
        # The thing comes last, so that a batch shares the prompt's prefix.
        return [Claim(f"{_YES_OR_NO} Does {where} show any {t}?", t) for t in things(part.text)]

    return {part: of(part) for part in reading.statements}


def _scored(
    part: Part, claims: Sequence[Claim], chances: Mapping[Claim, float], reading: Reading
) -> PartScore:
    """Score a part by its least likely object. An object with no verdict counts as absent."""
    unseen = 1 - min((chances.get(claim, 0.0) for claim in claims), default=1.0)
    quotes = tuple(_quote(claim.question, chances.get(claim)) for claim in claims)
    written = part.written_in(reading.text)
    return PartScore(part.label, written, unseen, part.start, part.end, {"unseen": unseen}, quotes)


def _quote(question: str, chance: float | None) -> Quote:
    asked = question.removeprefix(_YES_OR_NO).strip()
    if chance is None:
        return Quote("not mentioned", f"{asked} Not asked, or not answered.", _ORIGIN)
    stance: Stance = "confirmed" if chance >= 0.5 else "contradicted"
    return Quote(stance, f"{asked} Yes: {chance:.1%}.", _ORIGIN)


class _Word(NamedTuple):
    text: str
    tag: str
    """Its part of speech, as in the Penn Treebank."""


def things(sentence: str) -> list[str]:
    """Each noun with the nouns before it, such as "clock tower": in order, once, in lower case.

    What is denied, or quoted as writing, is not among them.
    """
    runs = groupby(_affirmed(_tagged(sentence)), lambda word: word.tag in _NOUNS)
    # A "kitchen scene" shows a kitchen.
    names = ([w.text for w in run if _is_a_thing(w.text)] for is_noun, run in runs if is_noun)
    return list(dict.fromkeys(" ".join(nouns[-3:]) for nouns in names if nouns))


@cache
def tagger() -> Any:
    """Load TextBlob's part-of-speech tagger, once. Importing it takes seconds."""
    with _LOADING, needs_extra("local", "visual_grounding"):
        parser = import_module("textblob.en").parser
        parser.find_tags(["word"])  # its lexicon loads lazily, and a second thread would see half
    return parser


def _tagged(sentence: str) -> list[_Word]:
    tokens = [token.lower().replace("’", "'") for token in _TOKEN.findall(sentence)]
    tagged = [
        _Word(text, tag if text[0].isalpha() or text == "'s" or tag == "CD" else text[0])
        for text, tag in tagger().find_tags(tokens)
    ]
    for at, word in enumerate(tagged):
        after = tagged[at + 1] if at + 1 < len(tagged) else _Word("", "")
        tagged[at] = word._replace(tag=_in_place(tagged[max(at - 6, 0) : at], word, after))
    return tagged


def _in_place(before: Sequence[_Word], word: _Word, after: _Word) -> str:
    """Correct a word's tag from its context: "sink" in "a sink" is a noun, not a verb."""
    last = before[-1].tag if before else "."
    opener = next((w for w in reversed(before) if w.tag not in (*_ADJECTIVES, "NN")), None)
    is_opened = opener is not None and opener.tag in _DETERMINERS
    is_opened = is_opened and before[-1].text not in (
        "that",
        "this",
        "these",
        "both",
        "some",
        "all",
    )
    is_listed = last in (".", ",", "CC", "IN") and after.tag in ("", ".", ",", ":", "CC")
    if word.text in language("en").grammar:
        return "DT" if word.tag in _NOUNS else word.tag
    if word.tag in ("NNP", "FW") and (is_opened or last == "JJ"):  # the lexicon's "van" is Dutch
        return "NN"
    if (
        word.tag in ("VB", "VBP")
        and after.text != "out"
        and (is_opened or is_listed or last in ("NN", "JJ"))
    ):
        return "NN"
    if word.tag == "VBZ" and (is_listed or (is_opened and last != "NN")):
        return "NNS"
    if word.text in _lists()["naming_adjectives"] and (is_opened or after.tag in _NOUNS):
        return "NN"
    if word.tag == "JJ" and before and before[-1].text in ("a", "an") and after.tag in (".", "IN"):
        return "NN"
    is_one = opener is not None and opener.text in _SINGULAR
    if word.tag == "NNS" and last == "NN" and (is_one or after.tag in (*_DETERMINERS, "JJ")):
        return "VBZ"
    return word.tag


def _affirmed(words: Sequence[_Word]) -> Iterator[_Word]:
    """Yield the words, clearing the tags from a "no" or "without" to the end of its clause."""
    english, is_denied = language("en"), False
    for at, word in enumerate(words):
        if word.text in english.negations or word.text in ("n't", "without"):
            is_denied = [each.text for each in words[at + 1 : at + 2]] != ["only"]
        elif word.text in english.conjunctions or _ends_a_denial(words[at : at + 8]):
            is_denied = False
        yield word._replace(tag="") if is_denied else word


def _ends_a_denial(words: Sequence[_Word]) -> bool:
    """Whether the first word ends a negation. The commas of "no cars, vans or buses" do not."""
    if words[0].text == ",":
        return not any(word.text in ("or", "nor") for word in words)
    return words[0].text in (";", ":", "and", "just", "only")


def _is_a_thing(noun: str) -> bool:
    lists = _lists()
    forms = {noun, noun.removesuffix("s"), noun.removesuffix("es"), re.sub("ies$", "y", noun)}
    if len(noun) < 2 or not forms.isdisjoint(lists["no_things"]):
        return False
    is_abstract = any(form.endswith(tuple(lists["abstract_endings"])) for form in forms)
    return not is_abstract or not forms.isdisjoint(lists["things_all_the_same"])


@cache
def _lists() -> dict[str, frozenset[str]]:
    source = files("guardrail.detectors") / "things.toml"
    lists = tomllib.loads(source.read_text(encoding="utf-8"))
    return {name: frozenset(words.split()) for name, words in lists.items()}
