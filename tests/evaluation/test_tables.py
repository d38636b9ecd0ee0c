"""The lines with which an evaluation begins, and thresholds that give what the table says."""

import json

import numpy as np
import pytest

from benchmarks.scoring import KeptReplies
from guardrail import Policy
from guardrail.calibration import calibrate
from guardrail.evaluation import SAMPLE, evaluate
from guardrail.evaluation.metrics.summary import measure
from guardrail.evaluation.tables import tables
from guardrail.testing import ScriptedModel, guessing
from guardrail.values.answer import Answer, Usage
from tests.calibration.rows import RISKY, certifying, recorded
from tests.calibration.test_judge import Grader, given
from tests.evaluation.test_evaluate import RECORDED
from tests.policies import policy
from tests.upstream import is_judging

SHARES = ("coverage", "error_allowed", "wrong_caught", "right_altered")


@pytest.mark.parametrize("tied", [0, 0.3, 0.9])
def test_each_point_of_a_signals_curve_gives_what_stands_beside_it(tied):
    random = np.random.default_rng(0)
    values = np.where(random.random(200) < tied, 0.5, random.random(200) ** 3)
    wrong = random.random(200) < values
    curve = measure("doubt", {"doubt": values}, values, wrong * 1.0, np.arange(200)).risk_coverage
    assert len({point.threshold for point in curve}) == len(curve) > 2
    for point in curve:
        served = values <= point.threshold
        assert point.coverage == pytest.approx(served.mean())
        assert point.error.value == pytest.approx(wrong[served].mean())
        assert (point.right_lost, point.wrong_served) == (sum(~wrong & ~served), sum(wrong[served]))


def assert_each_threshold_holds(rows, settings, **options):
    settings = Policy.load(settings)
    [table] = evaluate(rows, settings, **options).thresholds
    assert len({each.coverage for each in table.results}) > 2
    for promised in table.results[1:5:2]:
        rules = settings.document()["rules"]
        [rule] = [each for each in rules if each["name"] == table.rule]
        rule["when"][table.signal]["above"] = promised.threshold
        got = evaluate(rows, settings.replace(rules=rules), **options).overall
        for share in SHARES:
            found = getattr(got, share)
            assert getattr(promised, share) == (found and pytest.approx(found.value))
    return got


def test_a_threshold_of_rag_holds():
    assert_each_threshold_holds(given(20), "rag", model=Grader())


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_threshold_holds_under_early_stopping(is_calibrated, tmp_path):
    rule = {"name": "risky", "when": {"disagreement": {"above": 0.5}}, "action": "abstain"}
    settings = policy({"probes": 5}, rules=[rule], measure="as_needed")
    if is_calibrated:
        settings = certifying(
            tmp_path / "a.json", rules=[RISKY | {"when": {"risk": {"above": 0.4}}}]
        )
        calibrate(recorded(16, seed=2), settings).save(tmp_path / "a.json")
    assert assert_each_threshold_holds(recorded(14), settings).probes.value < 5


def test_a_threshold_that_needs_probes_which_never_went_is_left_out(tmp_path):
    rows, lazy = (
        [{"question": "Who wrote it?", "answers": ["Eliot"]}],
        policy({"probes": 5}, measure="as_needed"),
    )
    model = guessing("Eliot")
    assert "which these rows lack" in " ".join(evaluate(rows, lazy, model=model).notes)
    assert not evaluate(rows, lazy, model=model, report=tmp_path / "report.html").notes


def test_it_begins_with_what_is_caught_altered_and_spent():
    assert evaluate(recorded(40), policy({"probes": 5})).summary[:3] == (
        "Wrong answers stopped or mended: 84%, or 16 of 19 (16 withheld).",
        "Right answers altered: 5%, or 1 of 21 (1 withheld).",
        "1,000 answers and their checks cost 6,000 model calls.",
    )


def test_a_signal_at_chance_is_said_first():
    rows = [row | {"correct": row["id"] % 2 == 0} for row in recorded(40)]
    first = evaluate(rows, policy({"probes": 5})).summary[0]
    assert "no better than chance at finding wrong answers (`disagreement`" in first


def test_a_failed_check_catches_nothing():
    found = evaluate(given(4), "rag", model=ScriptedModel("", judge=["Looks fine."]))
    assert found.summary[0].startswith("4 rows failed")
    assert found.overall.wrong_caught is found.overall.right_altered is None


def test_signals_that_no_rule_reads_are_only_in_the_report():
    shown = {table.title: table for table in tables(evaluate(RECORDED, policy()))}
    assert {row[0].value for row in shown["Signals"].rows} == {
        "disagreement",
        "declined",
        "answer_length",
    }
    assert shown["Signals that no rule reads"].is_detail


def test_with_prices_it_says_what_a_thousand_answers_cost():
    model = ScriptedModel(Answer("Lima", usage=Usage(100, 10)))
    priced = policy(prices={model.name: {"input": 1, "output": 10}})
    assert evaluate([{"question": "Where?"}], priced, model=model).summary[1] == (
        "1,000 answers and their checks cost 5,000 model calls, 550,000 tokens, "
        "1.00 at the policy's prices (0.80 for the checks)."
    )


def test_the_sample_is_the_reserved_rows(request):
    reserved = json.loads((request.config.rootpath / "tests/cases/reserved.json").read_text())
    sources = {json.loads(line)["source"] for line in SAMPLE.read_text("utf-8").splitlines()}
    assert sources == {*reserved["assistants"], *reserved["tool_calls"]}


def test_a_capable_judges_kept_replies_do_well_on_the_sample(request):
    kept = KeptReplies(request.config.rootpath / "tests/cases/judge_replies.jsonl")
    found = evaluate(SAMPLE, "rag", model=kept)
    assert (found.overall.failed, found.overall.rows) == (0, 72)
    assert found.overall.wrong_caught.value > 0.9 > 0.1 > found.overall.right_altered.value


def test_with_no_file_the_users_model_judges_the_sample(guardrail, upstream):
    status, said, error = guardrail("eval", "--model", "mine", "--base-url", upstream.url)
    opening = said.partition("\n\n")[0]
    assert status == 0, error
    assert "Wrong answers stopped or mended" in opening and "A model wrote and labelled" in opening
    assert len(upstream.requests) >= 72 and all(map(is_judging, upstream.requests))
    assert "--model" in guardrail("eval")[2]
