import asyncio

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from guardrail import Guard, Policy, PolicyError, Request
from guardrail.pipeline import telemetry
from guardrail.policy.calibration import Calibration
from guardrail.policy.trimming import decide_by_part
from guardrail.testing import ScriptedModel, confident
from guardrail.text.reading import read
from guardrail.values.answer import Answer, ToolCall
from guardrail.values.scores import PartScore
from tests import policies
from tests.scoring import DRAFT, NOTE, guard, policy, rule

HEDGED = f"{DRAFT} Perhaps hens fly."
STRONGER = {"provider": "openai", "name": "stronger"}


def test_the_part_that_probes_contradict_is_cut():
    draft = "Eliot wrote Middlemarch. The novel appeared in 1874. Dorothea is the heroine."
    model = ScriptedModel(draft, [draft.replace("1874", "1902")])
    rules = policies.on_disagreement("trim", message="Some is missing.")
    decision = Guard(policies.policy(rules=rules), model=model).ask("Tell me of Middlemarch.")
    assert decision.text == "Eliot wrote Middlemarch. Dorothea is the heroine.\n\nSome is missing."
    assert (decision.action, decision.released, decision.removed) == ("trim", True, ((25, 52),))


def test_the_answer_for_an_integration_can_spell_out_nothing_more():
    draft = Answer(DRAFT, native=object(), top_logprobs=({"Zanzibar": 0.0},))
    answer = asyncio.run(guard(draft=draft).run(Request.of("Pets?"))).answer
    assert (answer.text, answer.native, answer.top_logprobs) == ("Cats purr. Dogs bark.", None, ())


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(max_size=20), st.text(max_size=20), st.sampled_from([" ", "\n", "\n\n- "]))
def test_removed_text_reaches_no_caller(before, after, glue):
    guarded = guard(draft=f"Cats purr{before}.{glue}Zanzibar {after}.{glue}Dogs bark.")
    result = asyncio.run(guarded.run(Request.of("Pets?")))
    decision = result.decision
    seen = result, telemetry.event(decision), telemetry.attributes(decision)
    assert "Zanzibar" not in repr((seen, guarded.audit.outcome(decision.id)))
    draft = guarded.audit.get(decision.id).draft
    assert not decision.released or any("Zanzibar" in draft[a:b] for a, b in decision.removed)


@pytest.mark.parametrize(
    "draft, params, why",
    [
        ("Cows come from Zanzibar.", {}, "nothing of substance"),
        (DRAFT, {"response_format": {"type": "json_object"}}, "JSON"),
        (Answer("", tool_calls=(ToolCall("milk", '{"in": "Zanzibar"}'),)), {}, "tool call"),
    ],
)
def test_what_cannot_be_trimmed_is_withheld_without_the_note(draft, params, why):
    guarded = guard(rule(message="Some is missing."), draft=draft, on_tool_call="check")
    decision = guarded.ask("Pets?", params=params)
    assert (decision.action, decision.rule, decision.removed) == ("abstain", "rule 1", ())
    assert decision.text == "I am not sure enough to answer that." and why in decision.reason


@pytest.mark.parametrize(
    "later, keys, action, text",
    [
        (rule("refuse", signal="mood"), {}, "refuse", "I cannot answer that."),
        (rule("abstain", 0.3, message="No."), {}, "abstain", "No."),
        (rule("allow", 0.95), {"default": "refuse"}, "refuse", "I cannot answer that."),
        (rule("trim", 0.3), {}, "trim", f"Cats purr. Dogs bark.\n\n{NOTE}"),
        (rule("abstain", 0.6), {}, "trim", f"Cats purr. Dogs bark. Perhaps hens fly.\n\n{NOTE}"),
        (rule("warn", 0.3, message="Check."), {}, "trim", f"hens fly.\n\n{NOTE} Check."),
        (rule("refuse", signal="absent"), {}, "abstain", "enough to answer that."),
        (rule("refuse", signal="absent"), {"on_error": "allow"}, "trim", f"fly.\n\n{NOTE}"),
    ],
)
def test_what_is_left_is_judged_by_the_other_rules(later, keys, action, text):
    decision = guard(rule(), later, draft=HEDGED, **keys).ask("Pets?")
    assert decision.action == action and decision.text.endswith(text)
    assert "Zanzibar" not in decision.text


def test_shadow_mode_records_the_cut_and_serves_the_draft():
    decision = guard(mode="shadow").ask("Pets?")
    assert (decision.action, decision.text, decision.removed) == ("trim", DRAFT, ((11, 35),))


def test_a_stronger_models_answer_is_trimmed_too():
    rules = rule("escalate", 0.95, to=STRONGER), rule(), rule("escalate", 0.3, to=STRONGER)
    guarded = Guard(policy(*rules), model=confident("Perhaps."), escalate_to=confident(DRAFT))
    result = asyncio.run(guarded.run(Request.of("Pets?")))
    assert (result.decision.removed, result.answer.text) == (((11, 35),), "Cats purr. Dogs bark.")
    assert "Zanzibar" not in repr(result)
    assert guarded.audit.get(result.decision.id).decision == result.decision


@pytest.mark.parametrize("scores, left", [((0, 3, 2), "Cats purr."), ((0, 0.9, 0.5), "Dogs bark.")])
def test_a_part_is_cut_by_its_own_risk_or_else_the_worst_is(scores, left):
    calibration = Calibration(
        version=1,
        valid_for={"signal_version": 2, "detectors": {}},
        risk_model={"intercept": -1, "weights": {"doubt": 1}},
    )
    on_risk, reading = Policy.load(policy(rule(signal="risk"), calibration="c.json")), read(DRAFT)
    parts = [
        PartScore(part.label, "", 0, part.start, part.end, {"doubt": score})
        for part, score in zip(reading.parts, scores, strict=True)
    ]
    signals = calibration.with_risk({"doubt": 3})
    trimmed = decide_by_part(on_risk, signals, parts, reading, calibration).trimmed
    assert trimmed.text.startswith("Cats purr.") and trimmed.text.endswith(left)
    assert "Zanzibar" not in trimmed.text


@pytest.mark.parametrize(
    "settings, cause",
    [
        (policy(rule(signal="mood")), "rules.0.action: .* one of: doubt"),
        (policy(rule(when={"doubt": {"below": 0.5}})), "`above`"),
        (policy(rule(when={"any": [rule()["when"], rule(signal="mood")["when"]]})), "can match"),
        (policy(rule(signal="answer_length"), detectors={"token_entropy": {}}), "add grounding"),
        (policy(default="trim"), "policy.default: trim needs a rule"),
        (policy(on_error="trim"), "policy.on_error: trim needs a rule"),
        (policy(rule("warn", pass_on=True)), "pass_on goes with the action abstain"),
    ],
)
def test_a_use_that_cannot_work_does_not_load(settings, cause):
    with pytest.raises(PolicyError, match=cause):
        Policy.load(settings)
