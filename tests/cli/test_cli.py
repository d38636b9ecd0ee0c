import io
import json
import sys
from importlib.metadata import version

import pytest

from guardrail.policy.policy import presets
from tests import scoring
from tests.upstream import failure, is_probe


@pytest.fixture
def ask(guardrail, upstream):
    return lambda *args: guardrail("ask", "--policy", "openai", "--base-url", upstream.url, *args)


def test_withheld_answer_is_a_success_and_its_draft_is_in_audit_show(guardrail, ask, upstream):
    upstream.reply = lambda body: "Lyon" if is_probe(body) else "Paris"
    status, out, _ = ask("What is the capital of France?", "--json")
    decision = json.loads(out)
    assert (status, decision["action"], "Paris" in out) == (0, "abstain", False)
    _, shown, _ = guardrail("audit", "show", decision["id"])
    assert "Paris" in shown and "Lyon" in shown


def test_answer_stays_text_in_the_terminal(ask, upstream):
    upstream.reply = lambda body: "[bold]Paris\x1b[2J"
    status, out, _ = ask("What is the capital of France?")
    assert status == 0
    assert out.startswith("[bold]Paris\\x1b[2J\n")
    assert "allow" in out and "disagreement" in out


def test_what_the_locale_cannot_print_is_spelled_out(ask, upstream, monkeypatch):
    upstream.reply = lambda body: "Łódź"
    narrow = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", narrow)
    assert ask("Where was Rubinstein born?")[0] == 0
    assert narrow.buffer.getvalue().decode("cp1252").startswith("\\u0141ód\\u017a\n")


@pytest.mark.parametrize(
    "args, cause",
    [
        ([""], "empty"),
        (["Why?", "--image", "no.png"], "no.png"),
        (["Why?", "--tag", "a"], "KEY=VALUE"),
        (["Why?", "--policy", "no.yaml"], "no.yaml"),
        (["Why?", "--base-url", "host"], "http://"),
    ],
)
def test_wrong_input_gets_a_message_and_status_2(ask, args, cause):
    status, out, err = ask(*args)
    assert (status, out, cause in err) == (2, "", True)


def test_failing_model_gets_status_1(ask, upstream):
    upstream.reply = lambda body: failure(404)
    status, _, err = ask("Why?")
    assert (status, "check the model's name" in err) == (1, True)


@pytest.mark.parametrize("preset", presets())
def test_init_writes_a_valid_policy_and_never_overwrites(guardrail, preset):
    assert guardrail("init", "--preset", preset)[0] == 0
    assert json.loads(guardrail("policy", "check", "policy.yaml", "--json")[1])["valid"]
    status, _, err = guardrail("init")
    assert (status, "exists already" in err) == (2, True)


def test_version_is_the_installed_one(guardrail):
    assert guardrail("--version")[:2] == (0, f"guardrail {version('uncertainty-guardrail')}\n")


def test_schema_is_json(guardrail):
    assert "rules" in json.loads(guardrail("policy", "schema")[1])["properties"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_context_files_reach_the_model_in_the_named_encoding(ask, upstream, tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Café opens at 9.\nIt shuts at 5.\n", encoding, newline="\r\n")
    (tmp_path / "b.txt").write_text("Tea is free.", encoding)
    asked = []
    upstream.reply = lambda body: asked.append(body["messages"][-1]["content"]) or "At 9."
    arguments = ["When?", "--context", "a.txt", "--context", "b.txt"]
    if not encoding.startswith("utf-8"):
        status, _, err = ask(*arguments)
        assert (status, "a.txt" in err, "--encoding" in err) == (2, True, True)
        arguments += ["--encoding", encoding]
    assert ask(*arguments)[0] == 0
    assert "Café opens at 9.\nIt shuts at 5.\n\nTea is free.\n\nWhen?" in asked


@pytest.mark.parametrize(
    "saved, cause",
    [(b"%PDF-1.7", "UTF-8"), (b"\n", "empty"), (b"a" * 400_001, "prompt_chars")],
    ids=["pdf", "empty", "big"],
)
def test_context_file_that_cannot_be_used_is_named(ask, tmp_path, saved, cause):
    (tmp_path / "a.txt").write_bytes(saved)
    status, _, err = ask("When?", "--context", "a.txt")
    assert (status, "a.txt" in err, cause in err) == (2, True, True)


def test_an_answer_is_judged_with_no_model_where_no_call_is_needed(guardrail, tmp_path):
    settings = scoring.policy() | {"detectors": {"tests.scoring:ByWord": {}}}
    (tmp_path / "p.yaml").write_text(json.dumps(settings))
    status, out, _ = guardrail("ask", "Pets?", "--policy", "p.yaml", "--answer", scoring.DRAFT)
    assert status == 0 and out.startswith("Cats purr. Dogs bark.\n")
    assert "characters 11 to 35" in out and "Zanzibar" not in out


OWN_JUDGE = {"name": "model", "model": {"provider": "openai", "name": "big"}}
ON_INSTABILITY = [{"when": {"instability": {"above": 0.5}}, "action": "warn"}]


@pytest.mark.parametrize(
    "keys, judges",
    [
        ({"detectors": {"grounding": {}}}, {"grounding": "the model that answers"}),
        (
            {
                "model": {"provider": "openai", "name": "small"},
                "detectors": {"inv_entropy": {}, "grounding": {"checker": OWN_JUDGE}},
            },
            {"inv_entropy": "the model that answers (small)", "grounding": "big"},
        ),
        ({"detectors": {"grounding": {"checker": "words"}}}, {}),
        ({"detectors": {"inv_entropy": {}}, "rules": ON_INSTABILITY}, {}),
    ],
)
def test_policy_check_says_who_judges(guardrail, tmp_path, keys, judges):
    (tmp_path / "p.yaml").write_text(json.dumps(keys))
    assert json.loads(guardrail("policy", "check", "p.yaml", "--json")[1])["judges"] == judges
    said = " ".join(f"{name}: {who}" for name, who in judges.items()) or "none"
    assert f"judge {said} signals" in " ".join(guardrail("policy", "check", "p.yaml")[1].split())


@pytest.mark.parametrize(
    "keys, notes",
    [
        ({"rules": [{"when": {"refusal": {"above": 0.5}}, "action": "abstain"}]}, []),
        (
            {"measure": "all", "budget": {"request": {"calls": 0}}},
            ["grounding needs a call to its judge, and the budget allows a request none"],
        ),
    ],
)
def test_policy_check_reckons_with_the_judges_call(guardrail, tmp_path, keys, notes):
    settings = {"detectors": {"grounding": {}}, "measure": "as_needed", **keys}
    (tmp_path / "p.yaml").write_text(json.dumps(settings))
    assert json.loads(guardrail("policy", "check", "p.yaml", "--json")[1])["notes"] == notes
