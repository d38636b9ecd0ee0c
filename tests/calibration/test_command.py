import json
from pathlib import Path

import pytest

from tests.calibration.rows import certifying, recorded


@pytest.fixture
def calibrate(guardrail):
    Path("policy.yaml").write_text(json.dumps(certifying("own.json")))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, recorded(45))))
    return lambda *args: guardrail("calibrate", "--policy", "policy.yaml", *args)


def test_it_writes_the_file_that_the_policy_names_and_says_what_to_expect(calibrate, guardrail):
    assert guardrail("policy", "check", "policy.yaml")[0] == 2
    status, out, _ = calibrate("rows.jsonl", "--max-error", "0.4")
    assert status == 0
    assert "at most 40%" in out and "of drafts released" in out and "calls an answer" in out
    assert guardrail("policy", "check", "policy.yaml")[0] == 0


def test_failure_leaves_the_old_file_and_offers_another_target(calibrate):
    _, out, _ = calibrate("rows.jsonl", "--max-error", "0.4", "--json")
    assert json.loads(out)["certificate"]["rows"] == 33
    before = Path("own.json").read_bytes()
    status, out, err = calibrate("rows.jsonl", "--max-error", "0.01", "--json")
    assert (status, Path("own.json").read_bytes()) == (1, before)
    assert f"--max-error {json.loads(out)['certifiable']['max_error']}" in err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["rows.jsonl", "--out", "rows.jsonl"], "would be lost"),
        (["rows.jsonl", "--out", "policy.yaml"], "would be lost"),
        (["rows.jsonl", "--out", "."], "would be lost"),
        (["rows.jsonl", "--policy", "openai"], "--out FILE"),
        (["missing.jsonl"], "missing.jsonl"),
        (["rows.jsonl", "--from-audit"], "either"),
        ([], "either"),
    ],
)
def test_wrong_input_exits_with_2(calibrate, args, message):
    status, _, err = calibrate("--max-error", "0.4", *args)
    assert (status, message in err) == (2, True)
