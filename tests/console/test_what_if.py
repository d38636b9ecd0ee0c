import html
import re

import pytest
from ruamel.yaml import YAML

from guardrail import Guard
from guardrail.calibration import calibrate
from guardrail.console.what_if import rules_with
from guardrail.testing import ScriptedModel, guessing
from tests import policies
from tests.console.site import Console, ask, guard, words
from tests.server import running

THRESHOLD = "unstable.disagreement.above"


@pytest.fixture
def traffic(console):
    """Disagreements of 0, 0.25 and 1."""
    console.allowed()
    model = ScriptedModel("Sydney", ["Sydney", "Sydney", "Sydney", "Canberra"])
    console.log.label(ask(console.guard, model, "What is the capital of Australia?"), False)
    console.withheld()
    return console


@pytest.fixture
def certified(tmp_path):
    def row(number, probe):
        variants = [{"prompt": f"Which city, {n}?", "responses": [probe]} for n in "abcd"]
        draft = {"response": "Paris", "correct": probe == "Paris", "variants": variants}
        return {"question": f"Which city is number {number}?", **draft}

    rules = [{"name": "risky", "when": {"risk": {"above": "certified"}}, "action": "abstain"}]
    keys = {"rules": rules, "calibration": str(tmp_path / "c.json"), "early_stopping": False}
    rows = [row(number, ("Paris", "Rome")[number % 2]) for number in range(80)]
    calibrate(rows, policies.policy(**keys), max_error=0.3).save(keys["calibration"])
    return Console(guard(**keys)).signed_in()


def test_rules_in_force_change_nothing(traffic):
    page = words(traffic.get("/what-if"))
    assert "0 of 3 decisions would change" in page and "To apply it" not in page


def test_lower_threshold_shows_what_it_would_catch(traffic):
    before = traffic.guard.policy.document()
    page = words(traffic.get("/what-if", **{THRESHOLD: "0.1"}))
    assert "1 from allow to escalate labelled: 0 right, 1 wrong What is the capital of Aus" in page
    assert traffic.guard.policy.document() == before


def test_rules_to_paste_are_the_ones_that_were_tried():
    nested = {"any": [{"declined": {"above": 0.5}}, {"disagreement": {"above": 0.2, "below": 1}}]}
    console = Console(guard(rules=[{"when": nested, "action": "warn", "message": "no: <é>"}]))
    console.signed_in().allowed()
    query = {"rule 1.any.1.disagreement.below": "9e-1", "signal": "answer_length", "above": "40"}
    shown = re.search(r"<pre>(.*)</pre>", console.get("/what-if", **query).text, re.DOTALL)[1]
    first, added = console.guard.policy.replace(**YAML(typ="safe").load(html.unescape(shown))).rules
    assert first.when.any[1].bounds["disagreement"].limits == {"above": 0.2, "below": 0.9}
    assert first.message == "no: <é>" and added.when.bounds["answer_length"].above == 40


@pytest.mark.parametrize(
    ("typed", "message"),
    [("80", "Did you mean 0.8?"), ("0,5", "comma"), ("nan", "number"), ("p95", "calibration")],
)
def test_unusable_threshold_gets_the_policys_own_message(traffic, typed, message):
    page = traffic.get("/what-if", **{THRESHOLD: typed})
    assert page.status_code == 400 and f'value="{typed}"' in page.text
    assert message in re.search(r'role="alert">(.*)<', page.text)[1]


def test_certified_policy_can_be_tried_with_other_thresholds(certified):
    certified.allowed()
    certified.withheld()
    page = words(certified.get("/what-if", **{"risky.risk.above": "1"}))
    assert "1 from abstain to allow" in page and "replace the whole rules: block" in page
    assert "guardrail calibrate --from-audit --policy POLICY --max-error 0.3 " in page


def test_a_second_new_rule_gets_a_name_of_its_own():
    rules = [{**policies.on_disagreement("warn")[0], "name": "new rule"}]
    console = Console(guard(rules=rules)).signed_in()
    console.allowed()
    assert "name: new rule 2" in console.get("/what-if", signal="answer_length", above="9").text


def test_an_edit_that_the_gateway_refused_is_shown_until_it_is_mended(tmp_path, upstream):
    good = running.policy(upstream)
    path = running.write(tmp_path / "policy.yaml", good)
    gateway = running.Running(path)

    def page():
        return words(gateway.http.get("/console/what-if"))

    try:
        running.write(path, {**good, "rules": good["rules"] * 2})
        running.eventually(lambda: "The latest edit of the policy bot was refused" in page())
        assert "policy.yaml:" in page()
        running.write(path, good)
        running.eventually(lambda: "was refused" not in page())
    finally:
        gateway.stop()


def test_overview_raises_the_drift_alarm(certified):
    certified.allowed()
    page = words(certified.get("/"))
    assert "Drift No alarm" in page and "Certificate in force With 90% confidence" in page
    for _ in range(12):
        ask(certified.guard, guessing("Some far longer answer than any before"))
    page = words(certified.get("/"))
    assert "Drift Alarm" in page and "answer_length alarm" in page
    assert f"abstain above {certified.guard.calibration.certificate.threshold:.3g}" in page
    policy = certified.guard.policy
    reworded = policy.replace(rules=[{**rules_with(policy, {})[0], "message": "Ask us."}])
    certified.guards[0] = Guard(reworded)
    ask(certified.guards[0], guessing("Paris"))
    assert "Drift Alarm" in words(certified.get("/"))
