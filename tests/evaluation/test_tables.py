import numpy as np
import pytest

from guardrail.evaluation import evaluate
from guardrail.evaluation.metrics.collector import Columns
from guardrail.evaluation.metrics.summary import Measurer
from guardrail.evaluation.results import tables
from guardrail.testing import ScriptedModel
from guardrail.values.answer import Answer, Usage
from tests.evaluation.test_evaluate import RECORDED
from tests.policies import policy


@pytest.mark.parametrize("tied", [0, 0.3, 0.9])
def test_each_threshold_gives_what_stands_beside_it(tied):
    random, rows = np.random.default_rng(0), np.arange(200)
    values = np.where(random.random(200) < tied, 0.5, random.random(200) ** 3)
    wrong = random.random(200) < values
    columns = Columns(rows, {"wrong": wrong.astype(float)}, {"doubt": values})
    curve = Measurer(columns).measure(rows)["doubt"].risk_coverage
    assert len({point.threshold for point in curve}) == len(curve) > 2
    for point in curve:
        served = values <= point.threshold
        assert point.coverage == pytest.approx(served.mean())
        assert point.error.value == pytest.approx(wrong[served].mean())
        assert (point.right_lost, point.wrong_served) == (sum(~wrong & ~served), sum(wrong[served]))


def test_the_table_offers_only_what_can_be_reached(tmp_path):
    found = evaluate(RECORDED, policy(), report=tmp_path / "report.html")
    [table] = [each for each in tables(found) if each.title.startswith("Thresholds")]
    assert [[cell.value for cell in row[1:]] for row in table.rows] == [
        ["100.0%", "50.0%", "0", "5"],
        ["50.0%", "20.0%", "1", "1"],
    ]
    assert "Thresholds on answer_length" in (tmp_path / "report.html").read_text()


def test_with_prices_a_table_splits_the_cost():
    model = ScriptedModel(Answer("Lima", usage=Usage(100, 10)))
    priced = policy(prices={model.name: {"input": 1, "output": 10}})
    found = evaluate([{"question": "Where?"}], priced, model=model)
    [table] = [each for each in tables(found) if each.title.startswith("Cost")]
    assert table.rows[0][1].value == "0.000200"
