"""Labels and figures, as a person meets them in headless Chromium."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from guardrail import Guard, ModelError
from guardrail.calibration import calibrate
from guardrail.testing import ScriptedModel, confident
from guardrail.values.decision import Cost
from tests import policies
from tests.audit.traffic import commit, judged, record
from tests.calibration.test_grounded import CONTEXT, RIGHT, TRIMMING, row
from tests.console.browsing import expect, press, sign_in
from tests.console.site import ANSWER, MADE_UP, MENDED, ask, desk, guard, kettle

EVERY = {"spot_check": 1}


def test_spot_checks_take_one_key_each_and_give_a_bound(visit):
    ask(guard(review=EVERY, on_error="refuse"), confident("Under other rules"))
    served = guard(review=EVERY)
    ids = [ask(served, confident(city)) for city in ("Paris", "Rome", "Oslo", "Bern")]
    page = visit(served)
    page.goto(".")
    page.goto(page.get_by_role("link", name="Label spot checks").get_attribute("href"))
    expect(page.locator(".draft")).to_have_text("Paris")
    expect(page.get_by_role("group", name="Is the answer right?")).to_be_visible()
    for key in "ynjy":
        press(page, key)

    assert [served.audit.get(id).answer_correct for id in ids] == [True, False, None, True]
    page.goto(".")
    expect(page.locator("#error")).to_contain_text(str(*served.audit.bounds()))
    expect(page.locator("#error")).to_contain_text("1 of 3. Skipped, and counted as wrong")


@pytest.mark.parametrize(("key", "word"), [("y", "right"), ("n", "wrong")])
def test_the_answer_to_the_question_counts_whatever_cut_part_is_ticked(visit, key, word):
    served = desk("revise", review=EVERY, mode="shadow")
    kettle(served)
    page = visit(served)
    page.goto("review")
    expect(page.locator("#answer")).to_contain_text(MENDED)
    expect(page.locator(".draft del")).to_have_text(MADE_UP)
    page.keyboard.type("px")
    press(page, key)

    expect(page.get_by_role("status")).to_contain_text(f"Labelled {word}")
    page.goto("decisions")
    expect(page.locator("tbody .flag").last).to_have_text(word)
    page.goto(".")
    expect(page.locator("#error")).to_contain_text(f"labelled wrong: {int(key == 'n')} of 1.")


def test_marks_come_back_ticked_and_outlast_a_note(visit):
    served = desk("warn")
    id, price = kettle(served), (ANSWER.index("12"), ANSWER.index("12") + 2)
    served.audit.label(id, False, spans=[price])
    page = visit(served)
    page.goto(f"decisions/{id}")
    expect(page.get_by_role("checkbox", name="Part 4 is wrong")).to_be_checked()
    page.keyboard.type("wIt is 4.")
    press(page, "Enter")

    entry = served.audit.get(id)
    assert (entry.correct, entry.spans, entry.label.note) == (False, (price,), "It is 4.")
    press(page, "y")
    expect(page.get_by_role("alert")).to_contain_text("is still in the answer")


def test_failures_are_red_with_their_causes_and_stand_apart(visit):
    served = guard("abstain", mode="shadow")
    ask(served, confident("Paris"))
    with pytest.raises(ModelError) as raised:
        ask(served, ScriptedModel(ModelError("the quota is spent")))
    page = visit(served)

    page.goto(".")
    expect(page.locator("#failures.bad")).to_contain_text("50% of requests failed")
    expect(page.locator("#failures li")).to_have_text("1 × the quota is spent")
    expect(page.locator("#forecast dl")).to_have_text("Served whole50% Withheld0% No draft50%")
    page.goto("what-if")
    expect(page.get_by_role("row", name="As recorded 1", exact=True)).to_be_visible()
    expect(page.locator("#replay .notice")).to_contain_text("No draft: 1.")
    page.goto(f"decisions/{raised.value.decision_id}")
    expect(page.locator("#outcome")).to_contain_text("an error, as the model gave no draft")
    expect(page.locator("#served")).to_have_text("No text.")


def test_the_forecast_scales_a_sample_up_and_names_the_stronger_models_cost(visit):
    rules = policies.on_disagreement("escalate", to={"provider": "openai", "name": "dear"})
    served = guard(rules=rules, escalate_to=confident("Paris"), mode="monitor", sample=0.2)

    def two_checks_in_ten():
        like, paid = judged(served.policy), Cost(draft=0.001, checks=0.004)
        unsampled = {"unchecked": "not_sampled", "checked": False, "cost": Cost(draft=0.001)}
        checked = [record(like, cost=paid, action=action) for action in ("allow", "escalate")]
        commit(served.audit, [*checked, *(record(like, **unsampled) for _ in range(8))])

    with ThreadPoolExecutor() as pool:  # the browser's driver has this thread's event loop
        pool.submit(two_checks_in_ten).result()
    page = visit(served)

    page.goto(".")

    figures = "Served whole50% Withheld0% Escalated50% Cost per 1,0005.00 checks 4.00"
    expect(page.locator("#forecast dl")).to_have_text(figures)
    expect(page.locator("#forecast .notice")).to_contain_text("stronger model, for 5 requests")


def test_the_certificates_card_counts_sources_apart_from_answers(visit, tmp_path):
    rows = [row(number, number % 3 == 0, source=number // 3) for number in range(90)]
    policy = TRIMMING | {"calibration": str(tmp_path / "c.json")}
    calibrate(rows, policy, max_error=0.3).save(tmp_path / "c.json")
    served = Guard(policy)
    served.check("What about my stay?", RIGHT, context=CONTEXT)
    page = visit(served)

    page.goto(".")

    evidence = "It was tested on 20 sources. The policy released 60 of their answers"
    expect(page.locator("#certificate")).to_contain_text(evidence)


def test_a_link_to_what_if_outlasts_signing_in_and_its_yaml_keeps_variables(visit, monkeypatch):
    monkeypatch.setenv("STRONGER", "only-here")
    rules = policies.on_disagreement("escalate", to={"provider": "openai", "name": "${STRONGER}"})
    served = guard(rules=rules, escalate_to=confident("Paris"))
    ask(served, confident("Paris"))
    page = visit(served)
    page.context.clear_cookies()

    page.goto("what-if?unstable.disagreement.above=0.7")
    sign_in(page, "Ada")

    expect(page.locator("#replay pre")).to_contain_text("${STRONGER}")
    expect(page.locator("#replay pre")).to_contain_text("above: 0.7")
