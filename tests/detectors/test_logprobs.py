import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Answer, Guard, ToolCall
from guardrail.adapters.openai.replies import read_logprobs, read_tokens
from guardrail.detectors.logprobs import Logprobs
from guardrail.evaluation import evaluate
from guardrail.testing import ScriptedModel
from guardrail.text.reading import read
from tests.upstream import completion, failure

TRIM = [{"name": "torn", "when": {"surprise": {"above": 0.5}}, "action": "trim"}]
POLICY = {"name": "bot", "detectors": {"logprobs": {}}, "rules": TRIM}
SURE = [("Lima", 0.99), (" is", 0.9), (" in", 0.9), (" Peru", 0.98), (".", 0.9)]
GUESS = [(" Its", 0.9), (" mayor", 0.95), (" is", 0.9), (" Zebedee", 0.1), (".", 0.9)]


def entry(token, probability):
    """As OpenAI writes it, with one rival that has the rest of the probability."""
    raw = token if isinstance(token, bytes) else token.encode()
    chosen = {"token": raw.decode(errors="backslashreplace"), "logprob": math.log(probability)}
    rival = {"token": "rival", "logprob": math.log(1 - probability)}
    return chosen | {"bytes": list(raw), "top_logprobs": [chosen, rival]}


def written(tokens, text=None):
    reply = completion(text or "".join(token for token, _ in tokens))
    reply.body["choices"][0]["logprobs"] = {"content": [entry(*token) for token in tokens]}
    return reply


def scored(tokens, text=None, **options):
    choice = written(tokens, text).body["choices"][0]
    draft = Answer(
        choice["message"]["content"],
        top_logprobs=read_logprobs(choice["logprobs"]),
        token_logprobs=read_tokens(choice["logprobs"]),
    )
    return Logprobs(**options).score(draft, read(draft.text))


def test_a_guessed_sentence_is_cut_at_no_extra_call(upstream):
    upstream.reply = lambda body: written(SURE + GUESS)
    guard = Guard(POLICY | {"model": upstream.model})
    decision = guard.ask("Tell me about Lima.")
    assert (decision.action, decision.calls) == ("trim", 1)
    assert decision.text.startswith("Lima is in Peru.") and "Zebedee" not in decision.text
    assert upstream.requests[0]["top_logprobs"] == 5
    tokens = guard.audit.get(decision.id).tokens
    assert [token.text for token in tokens] == [text for text, _ in SURE + GUESS]
    assert tokens[8].scores["surprise"] == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize(
    ("pooling", "surprise"), [("doubt", (0.05**2 + 0.9**2) / 0.95), ("mean", 0.25), ("max", 0.9)]
)
def test_the_answer_is_as_doubtful_as_its_worst_part(pooling, surprise):
    measured = scored(SURE + GUESS + [(f" {t.strip()}", p) for t, p in SURE[:4]], pooling=pooling)
    assert measured.signals["surprise"] == measured.parts[1].score == pytest.approx(surprise)


def test_hesitation_is_the_entropy_over_its_most():
    assert scored([("Lima", 0.5)], top_logprobs=1).signals["hesitation"] == pytest.approx(1)
    assert scored([("Lima", 0.5)], top_logprobs=3).signals["hesitation"] == pytest.approx(0.5)


@given(st.lists(st.booleans(), min_size=60, max_size=60), st.sampled_from([0, 1]))
def test_parts_get_their_own_tokens_wherever_characters_are_split(cuts, doubted):
    sentences = ["Zürich 東京 🦀 wächst.", " Ærø 大阪 𝄞 grüßt."]
    tokens = []
    for number, sentence in enumerate(sentences):
        raw = sentence.encode()
        edges = [0, *(at for at in range(1, len(raw)) if cuts[at + 25 * number]), len(raw)]
        probability = 0.2 if number == doubted else 0.99
        tokens += [(raw[a:b], probability) for a, b in pairwise(edges)]
    measured = scored(tokens, "".join(sentences), pooling="mean")
    assert "".join(token.text for token in measured.tokens) == "".join(sentences)
    assert measured.parts[doubted].score == pytest.approx(0.8)
    assert measured.parts[1 - doubted].score == pytest.approx(0.01)


@pytest.mark.parametrize("text", [None, "Lima is in Peru."], ids=["in the text", "parsed out"])
def test_thinking_and_an_end_marker_do_not_count(text):
    thinking = [("<think>", 0.9), ("Cusco", 0.1), ("</think>", 0.9), ("\n", 0.9)]
    measured = scored(thinking + SURE + [("<|im_end|>", 0.1)] * bool(text), text, pooling="max")
    assert measured.signals["surprise"] == pytest.approx(0.1)


def test_a_draft_that_states_nothing_still_has_signals():
    assert scored([("Hello", 0.6), ("!", 0.9)]).signals["surprise"] == pytest.approx(0.4)


@pytest.mark.parametrize("refuses", [False, True])
def test_a_server_that_gives_none_fails_the_check_and_is_named(upstream, refuses):
    refusal = failure(400, "Unsupported parameter: 'logprobs'", param="logprobs")
    upstream.reply = lambda body: refusal if refuses and "logprobs" in body else "Lima"
    decision = Guard(POLICY | {"model": upstream.model}).ask("The capital of Peru?")
    assert (decision.action, decision.checked) == ("abstain", False)
    assert "server does not give `top_logprobs`" in decision.error


def test_a_tool_call_is_named_as_the_cause():
    model = ScriptedModel(Answer("", tool_calls=(ToolCall("refund", '{"order": 7}'),)))
    decision = Guard(POLICY | {"on_tool_call": "check"}, model=model).ask("Refund order 7.")
    assert "for a tool call" in decision.error


def test_a_recording_gives_the_same_decisions(upstream, tmp_path):
    upstream.reply = lambda body: written(SURE + GUESS)
    policy, out = POLICY | {"model": upstream.model}, tmp_path / "out.jsonl"
    live = evaluate([{"question": "Where is Lima?", "answers": ["Peru"]}], policy, out=out)
    assert evaluate(out, policy).overall.actions == live.overall.actions
    assert (live.overall.actions["trim"], len(upstream.requests)) == (1, 1)


@pytest.mark.parametrize("params", [{"logprobs": False}, {"logprobs": True, "top_logprobs": 0}])
def test_a_caller_cannot_switch_it_off(upstream, params):
    upstream.reply = lambda body: written(SURE)
    Guard(POLICY | {"model": upstream.model}).ask("Where is Lima?", params=params)
    assert (upstream.requests[0]["logprobs"], upstream.requests[0]["top_logprobs"]) == (True, 5)
