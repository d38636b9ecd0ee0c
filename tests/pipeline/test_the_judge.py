"""Who judges an answer, when that is needed, and what it costs."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from guardrail import Answer, Guard, ModelError, Policy, PolicyError
from guardrail.checkers.prompts import BY_PROBES, BY_SOURCES
from guardrail.values.answer import Trace, Usage
from tests.pipeline.judges import Judged, verdicts
from tests.pipeline.streaming import CONTEXT, INVENTED, PRICE, QUESTION, forever, grounded
from tests.policies import policy
from tests.upstream import is_judging

ASKED, SAID = "Who wrote Middlemarch?", "The novel was written by George Eliot in Coventry."
RETOLD = [f"George Eliot wrote that novel, as {who} will tell you." for who in "ABCDE"]
BOTH_WAYS = pytest.mark.parametrize("measure", ["as_needed", "all"])


def probing(**keys):
    return policy({"checker": "model", "probes": 5}, **keys)


def rule_on(signal):
    return [{"when": {signal: {"above": 0.99}}, "action": "warn"}]


@BOTH_WAYS
@pytest.mark.parametrize(
    "signal, is_judged", [("inv_entropy", False), ("instability", False), ("disagreement", True)]
)
def test_probes_are_judged_only_for_a_signal_that_needs_it(measure, signal, is_judged):
    model = Judged(SAID, RETOLD)
    decision = Guard(probing(rules=rule_on(signal), measure=measure), model=model).ask(ASKED)
    assert decision.checked and signal in decision.signals
    assert bool(model.prompts) == is_judged


class Traced(Judged):
    async def read(self, request, text):
        raise NotImplementedError

    async def generate(self, request):
        answer = await super().generate(request)
        shapes = {"features": (1, 4), "frame_weight": (1, 2, 4), "frame_bias": (1, 2)}
        shapes |= {"entropy": 1, "probability": 1, "released_weights": (1, 2)}
        arrays = {name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}
        trace = Trace((answer.text,), input_features=np.zeros((0, 0), np.float32), **arrays)
        return replace(answer, trace=trace) if request.purpose == "draft" else answer


@BOTH_WAYS
@pytest.mark.parametrize("beside", [{}, {"inv_entropy": {"perturber": "reframe"}}])
def test_a_rule_on_euq_alone_makes_no_judging_call(measure, beside):
    model = Traced(SAID, RETOLD)
    settings = {"detectors": {"euq": {}, **beside}, "rules": rule_on("conflict")}
    decision = Guard(settings | {"measure": measure}, model=model).ask(ASKED)
    assert decision.checked and "conflict" in decision.signals
    assert model.prompts == []


@pytest.mark.parametrize(
    "reply, calls",
    [(ModelError("down", status=500), 1), ("I would rather not.", 2)],
    ids=["an error", "an unusable reply, which is asked for once more"],
)
def test_a_failed_judge_is_not_tried_again_in_each_round_of_probes(reply, calls):
    model = Judged(SAID, RETOLD, judge=lambda prompt: reply)
    decision = Guard(probing(measure="as_needed"), model=model).ask(ASKED)
    assert (decision.action, decision.checked, decision.probes_used) == ("abstain", False, 2)
    assert "judge" in decision.error and len(model.prompts) == calls


def test_a_probe_that_hangs_leaves_the_judge_time_for_the_others():
    async def unhurried(prompt):
        await asyncio.sleep(0.01)
        return verdicts(prompt)

    class Hanging(Judged):
        hangs = True

        async def generate(self, request):
            if request.purpose == "probe" and self.hangs:
                self.hangs = False
                await forever()
            return await super().generate(request)

    model = Hanging(SAID, RETOLD, judge=unhurried)
    guard = Guard(probing(deadline_seconds=4), model=model)
    decision = guard.ask(ASKED)
    assert (decision.action, decision.error, decision.probes_used) == ("allow", None, 4)
    assert guard.audit.get(decision.id).probes[0].error == "no answer by the deadline"


@BOTH_WAYS
@pytest.mark.parametrize("by_probes, rule", [(0, None), (90, "unstable")])
def test_a_persona_in_which_the_judge_finds_no_facts_is_probed(measure, by_probes, rule):
    def judge(prompt):
        grade = 90 if prompt.instructions == BY_SOURCES else by_probes
        return verdicts(prompt, grade, facts=False)

    persona = "You are Ada, a cheerful librarian since 1999. Answer in at most 2 short sentences."
    messages = [{"role": "system", "content": persona}, {"role": "user", "content": ASKED}]
    model = Judged(SAID, RETOLD, judge=judge)
    decision = Guard(Policy.load("rag").replace(measure=measure), model=model).ask(messages)
    assert (decision.rule, decision.checked, decision.signals["has_context"]) == (rule, True, 0)
    assert [prompt.instructions for prompt in model.prompts] == [BY_SOURCES, BY_PROBES]


@pytest.fixture
def with_key(upstream, monkeypatch):
    """The provider that a preset names can be reached, and would answer."""
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    return upstream


def judges_of(upstream):
    assert all(map(is_judging, upstream.requests))
    return [body["model"] for body in upstream.requests]


@pytest.mark.parametrize(
    "settings",
    ["rag", Policy.load("rag").replace(measure="all"), grounded()],
    ids=["rag", "measure all", "no model"],
)
def test_check_sends_nothing_to_a_model_that_nobody_chose(with_key, settings):
    with pytest.raises(PolicyError, match=r"Give a model .* or choose a local checker"):
        Guard(settings).check(QUESTION, PRICE, context=CONTEXT)
    assert with_key.requests == []


def test_a_presets_model_judges_what_it_wrote(with_key):
    with_key.reply = lambda body: INVENTED
    assert Guard("rag").ask(QUESTION, context=CONTEXT).rule == "unsupported"
    assert list(map(is_judging, with_key.requests)) == [False, True]


def test_a_model_that_is_passed_judges_in_place_of_the_presets(with_key):
    model = Judged()
    assert Guard("rag", model=model).check(QUESTION, PRICE, context=CONTEXT).action == "allow"
    assert (len(model.prompts), with_key.requests) == (1, [])


@pytest.mark.parametrize("drafting", [None, Judged()], ids=["no model", "another model"])
def test_a_checkers_own_model_judges(with_key, drafting):
    own = {"grounding": {"checker": {"name": "model", "model": with_key.model}}}
    rag = Policy.load("rag")
    guard = Guard(rag.replace(detectors=rag.detectors | own), model=drafting)
    assert guard.check(QUESTION, INVENTED, context=CONTEXT).rule == "unsupported"
    assert judges_of(with_key) == ["mock"]
    assert drafting is None or drafting.requests == []


@pytest.fixture
def judge_answer(guardrail, tmp_path):
    (tmp_path / "desk.txt").write_text(CONTEXT[0])
    given = "--context", "desk.txt", "--answer", INVENTED, "--json"
    return lambda *args: guardrail("ask", QUESTION, *given, *args)


def test_the_command_sends_no_given_answer_to_a_presets_model(judge_answer, with_key):
    status, out, err = judge_answer("--policy", "rag")
    assert (status, out, with_key.requests) == (2, "", [])
    assert "--model" in err and "checker: entailment" in err


@pytest.mark.parametrize(
    "args, judge",
    [(["--policy", "rag", "--model", "mine"], "mine"), (["-p", "policy.yaml"], "gpt-4o-mini")],
)
def test_the_command_has_a_chosen_model_judge(guardrail, judge_answer, with_key, args, judge):
    guardrail("init", "--preset", "rag")
    status, out, _ = judge_answer(*args)
    assert (status, json.loads(out)["rule"], judges_of(with_key)) == (0, "unsupported", [judge])


def test_a_judge_that_cannot_be_prepared_is_an_error_with_a_row():
    class Broken(Judged):
        async def prepare(self):
            raise RuntimeError("no weights")

    guard = Guard(grounded(), model=Broken())
    with pytest.raises(ModelError, match=r"prepare\(\) raised RuntimeError") as raised:
        guard.check(QUESTION, PRICE, context=CONTEXT)
    assert not guard.audit.get(raised.value.decision_id).decision.released


@pytest.mark.parametrize("second, is_released", [(PRICE, True), (INVENTED, False)])
def test_an_escalated_answer_is_judged_by_the_stronger_model(second, is_released):
    settings = grounded("escalate")
    settings["rules"][0]["to"] = {"provider": "openai", "name": "big"}
    first, stronger = Judged(INVENTED), Judged(second, name="big")
    decision = Guard(settings, model=first, escalate_to=stronger).ask(QUESTION, context=CONTEXT)
    assert (decision.released, decision.calls) == (is_released, 4)
    assert [prompt.parts for prompt in first.prompts] == [{1: INVENTED}]
    assert [prompt.parts for prompt in stronger.prompts] == [{1: second}]


@pytest.mark.parametrize("mode, calls_before", [("monitor", 1), ("shadow", 2)])
@pytest.mark.parametrize("streams", [False, True])
def test_a_guard_that_watches_serves_the_draft_and_records_the_verdict(mode, calls_before, streams):
    draft = f"{PRICE} {INVENTED}"
    guard = Guard(grounded(mode=mode), model=Judged(draft))
    if streams:
        stream = guard.stream(QUESTION, context=CONTEXT)
        assert "".join(stream) == draft
    served = stream.decision if streams else guard.ask(QUESTION, context=CONTEXT)
    assert (served.text, served.calls) == (draft, calls_before)
    assert guard.flush(10)
    entry = guard.audit.get(served.id)
    assert (entry.decision.action, entry.decision.calls, len(entry.probes)) == ("trim", 2, 1)


def test_the_judge_is_charged_as_a_check_and_at_its_own_price(upstream):
    draft = Answer(PRICE, usage=Usage(1000, 0))
    prices = {"scripted": {"input": 1, "output": 0}, "mock": {"input": 50, "output": 0}}
    own = {"grounding": {"checker": {"name": "model", "model": upstream.model}}}
    for keys, checks in [({}, 100), ({"detectors": own}, 10 * 50)]:
        guard = Guard(grounded(prices=prices, **keys), model=Judged(draft))
        cost = guard.ask(QUESTION, context=CONTEXT).cost
        assert (cost.draft * 1e6, cost.checks * 1e6) == pytest.approx((1000, checks))


@pytest.mark.parametrize("cap", [{"calls": 0}, {"tokens": 100}])
def test_a_budget_can_refuse_the_judges_call(cap):
    model = Judged(PRICE)
    decision = Guard(grounded(budget={"request": cap}), model=model).ask(QUESTION, context=CONTEXT)
    assert (decision.action, decision.calls, model.prompts) == ("abstain", 1, [])
    assert "per request is spent" in decision.error


@pytest.mark.parametrize("calls, is_checked", [(5, False), (6, True)])
def test_a_budget_counts_the_judge_beside_the_probes(calls, is_checked):
    guard = Guard(probing(budget={"request": {"calls": calls}}), model=Judged(SAID, RETOLD))
    decision = guard.ask(ASKED)
    assert (decision.checked, decision.calls) == (is_checked, 1 + calls)
