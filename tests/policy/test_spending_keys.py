"""The keys for tags, prices and budgets, and values that come from the environment."""

import json

import pytest

from guardrail import Policy, PolicyError

FILE = """\
model:
  provider: openai
  name: ${LLM_MODEL}
  base_url: http://${LLM_HOST}/v1
detectors: {inv_entropy: {}}
measure: as_needed
rules:
  - {when: {tags: {topic: [Chat, 7]}}, action: allow}
  - {when: {disagreement: {above: 0.5}}, action: abstain, message: "It costs ${PRICE}."}
prices:
  ${LLM_MODEL}: {input: 0.15, output: 0.6}
budget:
  request: {calls: 6}
  day: {tokens: 2000000}
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_MODEL", "small")
    monkeypatch.setenv("LLM_HOST", "127.0.0.1:9")

    def saved(old="", new=""):
        assert old in FILE
        (tmp_path / "policy.yaml").write_text(FILE.replace(old, new, 1))
        return tmp_path / "policy.yaml"

    return saved


def test_names_and_addresses_come_from_the_environment_and_messages_stay(saved):
    policy = Policy.load(saved())
    assert (policy.model.name, policy.model.base_url) == ("small", "http://127.0.0.1:9/v1")
    assert list(policy.prices) == ["small"]
    assert policy.rules[1].message == "It costs ${PRICE}."
    assert Policy.load(policy.document()).document() == policy.document()


@pytest.mark.parametrize(
    "old, new, line, cause",
    [
        ("${LLM_MODEL}", "${ABSENT}", 3, "the environment variable ABSENT is not set"),
        ("${LLM_MODEL}", "$LLM_MODEL", 3, "as ${NAME}"),
        ("${LLM_MODEL}", "${LLM_MODEL:-small}", 3, "as ${NAME}"),
        ("${LLM_MODEL}: ", "${ABSENT}: ", 11, "the environment variable ABSENT is not set"),
        ("{inv_entropy: {}}", "{x: {name: ${LLM_MODEL}}}", 5, "in quotes"),
        ("as_needed", "as_neded", 6, 'Did you mean "as_needed"?'),
        ("[Chat, 7]", "[]", 8, "the tag's value or a list"),
        ("[Chat, 7]", "1.10", 8, "in quotes"),
        ("{topic: [Chat, 7]}", "chat", 8, "a map"),
        ("{tags:", "{tag:", 8, "{tags: {topic: chat}}"),
        ("{tags: {topic: [Chat, 7]}}", "{topic: chat}", 8, "{tags: {topic: chat}}"),
        (", output: 0.6", "", 11, '"output" is missing'),
        ("0.15", "-1", 11, "greater than or equal to 0"),
        ("0.15", "$0.15", 11, "expected a number"),
        ("{calls: 6}", "{}", 13, "give calls, tokens or both"),
        ("{calls: 6}", "6", 13, "a map"),
        ("day", "days", 14, 'Did you mean "day"?'),
        ("2000000", "2,000,000", 14, "has a comma"),
        ("measure", "sample: 0.5\nmeasure", 6, "`mode: monitor`"),
    ],
)
def test_a_fault_is_named_with_its_line(saved, old, new, line, cause):
    with pytest.raises(PolicyError) as raised:
        Policy.load(saved(old, new))
    assert f"policy.yaml:{line}: " in str(raised.value) and cause in str(raised.value)


@pytest.mark.parametrize(
    "old, new, note",
    [
        ("", "", None),
        ("{inv_entropy: {}}", "{inv_entropy: {}, grounding: {}}", "grounding, so with"),
        ("${LLM_MODEL}: ", "smal: ", "prices has no entry for small"),
        ("calls: 6", "calls: 2", "inv_entropy needs at least 4 calls"),
    ],
)
def test_check_remarks_on_what_is_valid_but_of_no_use(saved, guardrail, old, new, note):
    status, out, _ = guardrail("policy", "check", saved(old, new), "--json")
    assert status == 0
    assert [note in each for each in json.loads(out)["notes"]] == [True] * bool(note)


def test_check_shows_the_budget(saved, guardrail):
    assert "2,000,000 tokens per day" in guardrail("policy", "check", saved())[1]
