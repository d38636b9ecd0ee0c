import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardrail import Policy
from guardrail.console import charts, formats
from guardrail.console.charts import thresholds
from guardrail.console.session import Recent
from guardrail.testing import confident
from guardrail.values.decision import Cost
from tests import policies
from tests.audit.traffic import commit, record
from tests.console.site import Console, ask, guard, link, words

UNSTABLE = thresholds(Policy.load(policies.policy(rules=policies.on_disagreement("warn"))), None)


@pytest.mark.parametrize("period", ["1h", "24h", "90d"])
def test_figures_and_columns_are_the_logs(audit_url, period):
    console = Console(guard("abstain", review={"spot_check": 1})).signed_in()
    for correct in (True, True, False):
        console.log.label(console.allowed(), correct)
    console.withheld()
    page = console.get("/", period=period)
    for figure in (
        "Requests 4",
        "Served whole 75% 3 answers",
        "Withheld 25% 1 by the rules",
        str(*console.log.bounds()),
        "Served answers labelled wrong: 1 of 3.",
        "Coverage 75%",
        "To review 1",
        "allow 3 75%",
        "Calls per decision 5.0",
        "disagreement median 0.00 · 25% beyond",
        "abstain above 0.5",
    ):
        assert figure in words(page)
    columns = re.findall(r'href="/console(/decisions\?since=[^"]*until=[^"]*)"', page.text)
    lists = [console.get(html.unescape(column)).text for column in columns]
    assert sum(text.count("What is the capital") for text in lists) == 4


def aged(console, **age):
    then = datetime.now(UTC) - timedelta(**age)
    commit(console.log, [record(policy=console.guard.policy.name, created_at=then)])


def listed(console, page, result):
    address = re.search(rf'href="/console([^"]*)"><span class="action {result}"', page.text)[1]
    return console.get(html.unescape(address)).text.count('class="text"')


def test_older_traffic_is_pointed_to(console):
    aged(console, days=3, hours=1)
    assert "The latest was made 3 d ago" in console.get("/").text
    assert "Requests 1" in words(console.get("/", period="7d"))


def test_a_period_is_covered_whole_and_no_further(console):
    aged(console, hours=23, minutes=59)
    aged(console, hours=24, seconds=5)
    page = console.get("/")
    assert "Requests 1" in words(page) and ": 1 allow</title>" in page.text


def test_every_request_counts_once_and_an_outage_is_no_abstention(console):
    gone = {"released": False, "checked": False}
    kinds = [
        {"cost": Cost(draft=0.003, checks=0.001)},
        {"action": "trim"},
        {"action": "abstain", "released": False},
        {"action": "escalate"},  # and a stronger model answered
        {"action": "abstain", "error": "down", **gone},
        {"action": "abstain", "unchecked": "cancelled", **gone},
        {"unchecked": "skipped", "checked": False},
        {"unchecked": "dropped", "checked": False, "mode": "monitor"},
        {"action": "trim", "mode": "monitor"},
        {"action": "abstain", "mode": "monitor"},
    ]
    commit(console.log, [record(policy="test", **kind) for kind in kinds])
    page = console.get("/")
    for figure in (
        "Requests 10",
        "Served whole 55.6% 5 answers Edited 11.1% 0 revised, 1 trimmed",  # as in `audit stats`
        "Withheld 11.1% 1 by the rules Escalated 11.1%",
        "10% of requests failed",
        "Not checked 4 1 error, 1 skipped, 1 dropped, 1 cancelled",
        "Checks cost 0.00100 25% of all spending",
        "Served whole 0% Trimmed 50% Withheld 50%",
        "abstain 2 20% escalate 1 10% error 1 10% skipped 1 10% dropped 1 10% cancelled 1 10%",
        "Coverage 50%",
    ):
        assert figure in words(page)
    counts = {"allow": 1, "trim": 2, "abstain": 2, "error": 1, "dropped": 1, "unfinished": 0}
    assert {result: listed(console, page, result) for result in counts} == counts


def test_revisions_are_named_and_can_be_told_apart(console):
    console.allowed()
    ask(guard("warn"), confident("Paris"))
    page = console.get("/")
    assert "mix 2 revisions" in page.text and "Requests 2" in words(page)
    assert "Requests 1" in words(console.get(link(page, "Show only the latest")))


def test_reloaded_policy_is_shown_at_once(console):
    console.allowed()
    assert "shadow mode" not in console.get("/").text
    console.guards[0] = guard(mode="shadow")
    assert "shadow mode" in console.get("/").text


@given(st.lists(st.floats(-1e12, 1e12, allow_subnormal=False), min_size=1))
def test_histogram_holds_every_value_and_its_threshold(values):
    chart = charts.distributions({"disagreement": values}, UNSTABLE)["disagreement"].chart
    assert sum(sum(column.parts.values()) for column in chart.columns) == len(values)
    assert sum(column.parts["beyond"] for column in chart.columns) == sum(v > 0.5 for v in values)
    assert 0 <= chart.x_lines[0].at <= 1


def test_value_at_a_threshold_is_drawn_on_its_near_side():
    chart = charts.distributions({"disagreement": [0.5]}, UNSTABLE)["disagreement"].chart
    assert chart.columns[9].parts == {"within": 1, "beyond": 0}


def test_rounding_hides_nothing():
    assert [formats.percent(x) for x in (0, 1e-5, 0.99999, 1)] == ["0%", "<0.1%", ">99.9%", "100%"]
    assert [formats.number(x) for x in (0, 3e-4, 0.5, 36)] == ["0.00", "0.0003", "0.50", "36"]
    assert [formats.compact(x) for x in (999, 1500, 999_999)] == ["999", "1.5k", "1M"]


def test_only_large_figures_are_reused_and_not_for_long():
    clock, readings = [0.0], []
    recent = Recent(clock=lambda: clock[0])

    def get(key, seconds):
        def read():
            clock[0] += seconds
            readings.append(key)
            return len(readings)

        return recent.get(key, read, keep=lambda _: key != "small")

    assert [get("small", 2), get("small", 2)] == [1, 2]
    assert [get("large", 2), get("large", 2), get("other", 2)] == [3, 3, 4]
    clock[0] += 60
    assert get("large", 2) == 5
