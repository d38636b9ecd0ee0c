"""What is trimmed, withheld or only thought is in no reply, whichever way it is asked for."""

import json

import pytest

from tests.server.running import SECRET, UNSURE, guard, unstable
from tests.upstream import completion, is_probe

KEPT = "The Eiffel Tower stands in Paris. It is made of wrought iron."
DOUBTFUL = f"It was designed by {SECRET} in 1889."
REFUSAL = "I'm sorry, but I can't help with that. Please contact our support team."


@pytest.fixture(
    params=["chat", "chat stream", "respond", "respond stream", "message", "message stream"]
)
def send(request):
    route, _, stream = request.param.partition(" ")
    return lambda gateway, **fields: getattr(gateway, route)(stream=bool(stream), **fields)


def with_copies(text):
    """A completion that repeats its text wherever a provider can."""
    cited = {"type": "url_citation", "url_citation": {"title": text, "url": "u", "end_index": 9}}
    reply = completion(text, annotations=[cited], audio={"transcript": text}, reasoning=text)
    reply.body["choices"][0]["logprobs"] = {"content": [{"token": text, "logprob": -1}]}
    reply.body |= {"citations": [text], "search_results": [{"snippet": text}]}
    return reply


def one_doubtful_part():
    draft = with_copies(f"{KEPT} {DOUBTFUL}")
    return lambda body: f"{KEPT} It was designed by Ada in 1889." if is_probe(body) else draft


def trimming(upstream, **keys):
    """Its checker is the judge, whose prompt holds the draft."""
    detectors = {"inv_entropy": {"perturber": "reframe", "probes": 2}}
    return guard(upstream, action="trim", detectors=detectors, **keys)


def test_trimmed_text_is_nowhere_and_is_counted(serve, upstream, send):
    upstream.reply = one_doubtful_part()
    bot = trimming(upstream)
    gateway = serve(bot)
    response = send(gateway, top_logprobs=1)
    id = response.headers["x-guardrail-decision"]
    ((start, end),) = bot.audit.get(id).decision.removed
    assert bot.audit.get(id).draft[start:end].strip() == DOUBTFUL
    assert json.dumps(bot.audit.get(id).decision.text) in response.text and KEPT in response.text
    assert f'"removed":[[{start},{end}]]' in response.text
    assert response.headers["x-guardrail-action"] == "trim"
    assert response.headers["x-guardrail-removed"] == str(end - start)
    outcome = gateway.http.get(f"/v1/decisions/{id}").text
    assert KEPT in outcome and SECRET not in response.text + outcome
    assert gateway.metric('guardrail_decisions_total{action="trim"') == 1
    assert gateway.metric("guardrail_removed_characters_total") == end - start


def test_check_trims_too(serve, upstream):
    upstream.reply = one_doubtful_part()
    body = {"question": "What is the Eiffel Tower?", "answer": f"{KEPT} {DOUBTFUL}"}
    response = serve(trimming(upstream)).http.post("/v1/check", json=body)
    assert response.json()["text"].startswith(KEPT) and SECRET not in response.text


def test_shadow_mode_only_says_what_it_would_cut(serve, upstream, send):
    upstream.reply = one_doubtful_part()
    response = send(serve(trimming(upstream, mode="shadow")))
    assert f"{KEPT} {DOUBTFUL}" in response.text and "x-guardrail-removed" in response.headers


def test_thinking_in_the_text_is_nowhere(serve, upstream, send):
    upstream.reply = lambda body: with_copies(f"<think>Is it {SECRET}?</think>Paris")
    response = send(serve(guard(upstream)))
    assert '"Paris"' in response.text and SECRET not in response.text


def test_withheld_answer_is_nowhere(serve, upstream, send):
    upstream.reply = unstable(with_copies(SECRET))
    response = send(serve(guard(upstream)))
    assert UNSURE in response.text and SECRET not in response.text


def test_drafts_own_refusal_is_passed_on_as_an_abstention(serve, upstream, send):
    upstream.reply = lambda body: with_copies(f"<think>{SECRET}</think>{REFUSAL}")
    rule = {"when": {"refusal": {"above": 0.5}}, "action": "abstain", "pass_on": True}
    gateway = serve(guard(upstream, rules=[rule]))
    response = send(gateway)
    assert REFUSAL in response.text and SECRET not in response.text
    assert '"released":false' in response.text
    assert gateway.metric('guardrail_decisions_total{action="abstain"') == 1


@pytest.mark.parametrize("stream", [False, True])
def test_spoken_reply_is_judged_by_its_transcript(serve, upstream, stream):
    spoken = completion(None, audio={"id": "a1", "data": "UklGRg", "transcript": SECRET})
    gateway = serve(guard(upstream))
    upstream.reply = lambda body: spoken
    assert "UklGRg" in gateway.chat(stream=stream).text
    upstream.reply = unstable(spoken)
    withheld = gateway.chat(stream=stream).text
    assert UNSURE in withheld and SECRET not in withheld and "UklGRg" not in withheld
