"""Each ordinary way to make a certificate untrue meets a refusal, or a note on the decision."""

import json

import pytest

from guardrail import Guard, InputError, PolicyError
from guardrail.adapters.openai import OpenAIModel
from guardrail.calibration import NotCertified, calibrate
from guardrail.evaluation import evaluate
from guardrail.pipeline.pipeline import load_calibration
from guardrail.testing import ScriptedModel, confident, guessing
from tests.calibration.rows import RISKY, certifying, recorded
from tests.calibration.test_outdated import RELEASED
from tests.policies import policy

QUESTION = "Who wrote Middlemarch?"
QUESTIONS = [{"question": f"Who wrote book {n}?", "answers": ["Eliot"]} for n in range(24)]


def block(max_tokens=500, **keys):
    return {"provider": "openai", "name": "scripted", "params": {"max_tokens": max_tokens}, **keys}


def certify(data, **keys):
    return calibrate(data, certifying(**keys), max_error=0.3, model=confident("Eliot"))


def spot_checked(count=24, ask=None, **keys):
    guard = Guard(policy({"probes": 5}, review={"spot_check": 1}, **keys), model=confident("Eliot"))
    for row in QUESTIONS[:count]:
        guard.audit.label(guard.ask(row["question"], **ask or {}).id, True)
    return guard.audit


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    path = tmp_path_factory.mktemp("capped") / "calibration.json"
    certify(QUESTIONS, model=block()).save(path)
    return certifying(path, model=block())


def test_labels_made_under_other_settings_certify_nothing():
    log = spot_checked(model=block(500))
    with pytest.raises(NotCertified, match=r"other settings .*max_tokens: 5, not 500"):
        certify(log, model=block(5))
    assert certify(log, model=block(500)).valid_for.settings == {"max_tokens": 500}


def test_requests_that_overrode_a_setting_are_left_out():
    spot_checked(model=block())
    log = spot_checked(6, {"params": {"temperature": 1.5}}, model=block())
    assert certify(log, model=block()).remarks[-1].startswith("6 rows were left out")


def test_with_no_model_block_the_certificate_is_for_the_settings_of_the_labels():
    log = spot_checked(ask={"params": {"max_tokens": 80}})
    assert certify(log).valid_for.settings == {"max_tokens": 80}


def test_a_recording_made_under_other_settings_certifies_nothing(tmp_path):
    out = tmp_path / "out.jsonl"
    evaluate(QUESTIONS, policy({"probes": 5}, model=block()), model=confident("Eliot"), out=out)
    with pytest.raises(NotCertified, match="max_tokens: 5, not 500"):
        certify(out, model=block(5))
    assert certify(out, model=block(500)).certificate.wrong == 0


def test_kept_calls_are_not_resumed_under_other_settings(tmp_path):
    def run(max_tokens):
        model = confident("Eliot")
        model.params = {"max_tokens": max_tokens}
        calibrate(QUESTIONS, certifying(), max_error=0.3, model=model, record=tmp_path / "kept")

    run(500)
    with pytest.raises(InputError, match="max_tokens: 500, not 5"):
        run(5)


def test_a_response_of_unknown_origin_is_trusted_unless_it_is_too_long():
    rows = [row | {"response": "It was written by George Eliot"} for row in recorded(1)]
    with pytest.raises(NotCertified, match=r"has 6 words.* max_tokens: 5"):
        certify(rows, model=block(5))
    given = [row | {"response": "Eliot"} for row in QUESTIONS]
    assert "do not say which settings" in certify(given, model=block(5)).remarks[-1]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"max_tokens": 5}, "max_tokens: 500, not 5"),
        ({"max_completion_tokens": 5}, "max_tokens: 500, not 5"),
        ({"temperature": 1.5}, "temperature: unset, not 1.5"),
        ({"stop": "Mrs Smith"}, "another stop"),
        ({"max_completion_tokens": 500, "top_p": 1, "seed": 3, "user": "ann"}, None),
    ],
)
def test_a_caller_who_overrides_a_setting_is_outside(capped, params, cause):
    notes = Guard(capped, model=confident("Eliot")).ask(QUESTION, params=params).notes
    expected = f"this request is outside the certificate, which is for {cause}"
    assert notes == ((expected,) if cause else ())


def test_a_model_with_settings_of_its_own_is_outside(capped, upstream):
    model = OpenAIModel("scripted", base_url=upstream.url, params={"max_tokens": 5})
    assert "max_tokens: 500, not 5" in Guard(capped, model=model).ask(QUESTION).notes[0]


def test_a_released_certificate_notes_a_callers_setting_and_not_the_models_own():
    model = confident("Adler")
    model.params = {"temperature": 0}
    guard = Guard(RELEASED, model=model)
    assert "outside" not in " ".join(guard.ask(QUESTION).notes)
    assert "max_tokens: unset, not 5" in guard.ask(QUESTION, params={"max_tokens": 5}).notes[0]


def test_a_released_certificate_loads_with_options_that_it_did_not_keep():
    assert load_calibration(RELEASED.replace(model=block(None, options={"api": "responses"})))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": block(5)}, "model.params.max_tokens: 500, and the policy has 5"),
        ({"model": block(options={"api": "responses"})}, "model.options"),
        ({"model": block(provider="transformers", dtype="bfloat16")}, "model.dtype"),
        ({"measure": "as_needed"}, "measure"),
        ({"budget": {"request": {"calls": 2}}}, "budget.request"),
    ],
)
def test_a_policy_that_drafts_or_measures_otherwise_does_not_load(capped, change, cause):
    with pytest.raises(PolicyError, match=cause):
        Guard(capped | change, model=confident("Eliot"))


def test_a_setting_with_no_bearing_on_the_draft_may_change(capped):
    same = block(params={"max_completion_tokens": 500, "user": "ann"})
    assert Guard(capped | {"model": same}, model=confident("Eliot")).ask(QUESTION).notes == ()


def test_sentences_cannot_be_streamed_under_a_certificate(tmp_path):
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": "trim"}]
    by_words = {"grounding": {"checker": "words"}}
    whole = {"detectors": by_words, "rules": rules, "calibration": str(tmp_path / "c")}
    said = {"context": "Eliot wrote it.", "response": "Eliot wrote it."}
    rows = [row | said for row in QUESTIONS]
    with pytest.raises(InputError, match="about whole answers"):
        calibrate(rows, whole | {"stream": "sentences"}, max_error=0.3)
    calibrate(rows, whole, max_error=0.3).save(tmp_path / "c")
    with pytest.raises(PolicyError, match="about whole answers"):
        Guard(whole | {"stream": "sentences"})
    calibrate(rows, whole | {"stream": "sentences"}).save(tmp_path / "c")
    assert Guard(whole | {"stream": "sentences"}).calibration.certificate is None


def test_a_spent_budget_must_not_release_what_a_certificate_never_saw():
    with pytest.raises(InputError, match="on_error: abstain"):
        certify(QUESTIONS, on_error="allow", budget={"day": {"calls": 10}})
    assert certify(QUESTIONS, budget={"day": {"calls": 10}}).expected.coverage == 1


def test_requests_that_skip_the_check_do_not_dilute_the_error():
    small_talk = {"name": "chat", "when": {"tags": {"topic": "chat"}}, "action": "allow"}
    rows = [row | {"answers": ["Evans"]} for row in QUESTIONS]
    chats = [{"question": f"Hi {n}", "answers": ["Eliot"]} for n in range(200)]
    with pytest.raises(NotCertified, match="200 rows were left out: their tags"):
        certify(rows + [c | {"tags": {"topic": "chat"}} for c in chats], rules=[small_talk, RISKY])


def test_a_rule_on_tags_and_signals_needs_rows_with_tags():
    lax = {"when": {"tags": {"topic": "art"}, "answer_length": {"below": 9}}, "action": "allow"}
    with pytest.raises(NotCertified, match="reads tags, and no row has any"):
        certify(QUESTIONS, rules=[lax, RISKY])
    tagged = [row | {"tags": {"topic": "art"}} for row in recorded(60)]
    with pytest.raises(NotCertified, match="cannot be certified"):
        certify(tagged, rules=[lax, RISKY])


def test_room_in_the_target_does_not_serve_a_draft_that_is_probably_wrong(tmp_path):
    path = tmp_path / "calibration.json"
    for max_risk, action in (({}, "abstain"), ({"max_risk": 1}, "allow")):
        calibrate(recorded(80), certifying(path), max_error=0.6, **max_risk).save(path)
        assert Guard(certifying(path), model=guessing("Eliot")).ask(QUESTION).action == action


def test_passages_in_the_system_message_raise_no_note_and_new_instructions_do(tmp_path):
    def system(number, rules="Answer briefly."):
        return f"{rules}\n\nContext:\nBook {number} is by Eliot."

    path = tmp_path / "calibration.json"
    certify([row | {"system": system(n)} for n, row in enumerate(QUESTIONS)]).save(path)
    guard = Guard(certifying(path), model=ScriptedModel("Eliot"))

    def notes(content):
        asked = [{"role": "system", "content": content}, {"role": "user", "content": QUESTION}]
        return " ".join(guard.ask(asked).notes)

    assert notes(system(99)) == ""
    assert "another system prompt" in notes(system(99, "Answer in verse."))
    assert "briefly" not in json.dumps(guard.calibration.document())


def test_an_answer_far_longer_than_the_rows_says_so(capped):
    guard = Guard(capped, model=confident("Eliot wrote it. " * 4))
    assert "answers of up to 1 word, and" in guard.ask(QUESTION).notes[0]
    assert Guard(capped, model=confident("George Eliot wrote it.")).ask(QUESTION).notes == ()
