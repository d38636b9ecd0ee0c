"""What the log keeps of a judge's prompts, replies and reasons, and how its verdicts replay."""

import base64
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from guardrail import Answer, Guard, Policy
from guardrail.audit import AuditLog
from guardrail.checkers.prompts import BY_SOURCES, Prompt
from guardrail.testing import confident
from guardrail.values.scores import PartScore
from tests.audit.traffic import commit, everything_stored, judged, record
from tests.pipeline.streaming import CONTEXT, INVENTED, PRICE, QUESTION, grounded
from tests.policies import policy

RELEASED = Path(__file__).parents[1] / "released"
REASON = "No passage offers Madagascar anything."
SECRET = "quokka"
NOTE = f"The vault opens at nine on weekdays.\nPassword:\n{SECRET}\nIt closes at five."
ENCODED = base64.b64encode(NOTE.encode()).decode()
FILTERS = [{"store": "digests"}, {"redactor": f"{__name__}:redact"}]


def redact(text):
    """It knows a secret only by the word before it."""
    return re.sub(r"(?<=Password:)(\s|\\n)+[a-z]+", " [hidden]", text)


class Telling:
    """As a judge it doubts the last part, for this reason, and cites the line with the secret."""

    name = "telling"

    def __init__(self, draft, reason, probe=None):
        self.draft, self.reason, self.probe = draft, reason, probe
        self.shown = ""

    async def generate(self, request):
        prompt = Prompt.read(request.messages)
        if prompt is None:
            return Answer(self.probe if request.purpose == "probe" else self.draft)
        self.shown += json.dumps(request.messages)
        if prompt.instructions != BY_SOURCES:
            rows = [[part, 90, max(prompt.others[0].lines)] for part in (*prompt.parts, 0)]
            return Answer(json.dumps({"id": prompt.id, "others": [{"parts": rows}]}))
        cited = [n for each in prompt.sources for n, line in each.lines.items() if SECRET in line]
        *passed, last = prompt.parts
        rows = [[part, "main", 0, 1] for part in passed]
        rows += [[last, "side", 90, *cited, self.reason, self.reason], [0, "side", 99]]
        return Answer(json.dumps({"id": prompt.id, "parts": rows}))


def doubted(**keys):
    guard = Guard(grounded(), model=Telling(f"{PRICE} {INVENTED}", REASON))
    return guard.ask(QUESTION, context=CONTEXT, **keys)


def test_a_reason_is_stored_shown_and_exported(log, guardrail):
    decision = doubted()
    assert "Madagascar" not in decision.model_dump_json()
    assert [(p.reason, p.claims) for p in log.get(decision.id).parts] == [
        ("", True),
        (REASON, True),
    ]
    shown = " ".join(guardrail("audit", "show", decision.id)[1].split())
    assert f"reason: {REASON}" in shown
    exported = json.loads(guardrail("audit", "export")[1])
    assert [part["reason"] for part in exported["parts"]] == ["", REASON]
    (call,) = exported["probes"]
    assert INVENTED in call["prompt"] and REASON in call["answer"]


def test_erasure_removes_the_prompt_the_reply_and_the_reason(log):
    decision = doubted(user="u17")
    assert b"Madagascar" in everything_stored()
    log.erase(user="u17")
    stored, entry = everything_stored(), log.get(decision.id)
    assert not any(word in stored for word in (b"Madagascar", b"Zanzibar", b"Vornholt"))
    assert (entry.parts, entry.probes, log.verify().ok) == ((), (), True)


def attached(block):
    content = [{"type": "text", "text": "When does the vault open?"}, block]
    return [{"role": "user", "content": content}]


ASKING = {"role": "user", "content": "When does the vault open?"}
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "file", "arguments": json.dumps([NOTE])},
}
CONVERSATIONS = {
    "instructions": [{"role": "system", "content": NOTE}, ASKING],
    "openai file": attached(
        {"type": "file", "file": {"file_data": f"data:text/plain;base64,{ENCODED}"}}
    ),
    "anthropic file": attached(
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "text/plain", "data": ENCODED},
        }
    ),
    "langchain file": attached({"type": "file", "mime_type": "text/plain", "base64": ENCODED}),
    "tool call": [
        ASKING,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Filed."},
    ],
}


@pytest.mark.parametrize("audit", FILTERS, ids=["digests", "redactor"])
@pytest.mark.parametrize("place", ["context", *CONVERSATIONS])
def test_a_judge_does_not_bring_back_a_secret_of_the_sources(place, audit):
    model = Telling("It opens at nine. It has no lock.", f"It is locked with {SECRET}.")
    guard = Guard(grounded(audit=audit), model=model)
    context = [NOTE] if place == "context" else None
    decision = guard.ask(CONVERSATIONS.get(place, [ASKING]), context=context)
    assert (decision.action, SECRET in model.shown) == ("trim", True)
    exported = json.dumps(guard.audit.get(decision.id).document()).encode()
    for kept in (everything_stored(), exported):
        assert SECRET.encode() not in kept and ENCODED.encode() not in kept
    if place.endswith("file") and "redactor" in audit:
        assert base64.b64encode(redact(NOTE).encode()) in exported


@pytest.mark.parametrize("audit", FILTERS, ids=["digests", "redactor"])
@pytest.mark.parametrize(
    "params", [{"instructions": NOTE}, {"documents": [NOTE]}, {"documents": [{"text": NOTE}]}]
)
def test_a_judge_does_not_bring_back_a_secret_of_the_params(params, audit):
    model = Telling("It opens at nine. It has no lock.", f"It is locked with {SECRET}.")
    decision = Guard(grounded(audit=audit), model=model).ask([ASKING], params=params)
    assert (decision.action, SECRET in model.shown) == ("trim", True)
    assert SECRET.encode() not in everything_stored()


@pytest.mark.parametrize("audit", FILTERS, ids=["digests", "redactor"])
@pytest.mark.parametrize("draft, probe", [(NOTE, "It never opens."), ("It never opens.", NOTE)])
def test_a_secret_that_the_prompt_splits_over_lines_stays_hidden(draft, probe, audit):
    model = Telling(draft.replace(f"\n{SECRET}", f"\n\n{SECRET}"), "", probe)
    decision = Guard(policy({"checker": "model"}, audit=audit), model=model).ask(QUESTION)
    assert decision.checked and re.search(rf"Password:\\n\d+ {SECRET}", model.shown)
    assert SECRET.encode() not in everything_stored()


def test_a_redactor_that_finds_nothing_leaves_the_reason():
    guard = Guard(grounded(audit=FILTERS[1]), model=Telling(f"{PRICE} {INVENTED}", REASON))
    assert guard.audit.get(guard.ask(QUESTION, context=CONTEXT).id).parts[1].reason == REASON


@pytest.mark.parametrize("claims", [None, True])
def test_a_reason_with_no_quote_is_filtered_too(claims, log):
    part = PartScore("sentence 1", "Eliot", 0.9, reason=REASON, claims=claims)
    (id,) = commit(log, [record(replace(judged(policy(audit=FILTERS[0])), parts=(part,)))])
    entry = log.get(id)
    assert entry.parts[0].reason == entry.digest(REASON)


def test_a_judges_verdicts_replay_under_other_rules(log):
    doubted()
    same = log.replay(Policy.load(grounded()))
    assert (same.unchanged, same.notes) == (1, ())
    lax = grounded(rules=[{"when": {"unsupported": {"above": 0.95}}, "action": "trim"}])
    assert log.replay(Policy.load(lax)).after == {"allow": 1}


def test_one_checkers_signals_do_not_stand_in_for_anothers(log):
    by_words = {"grounding": {"checker": "words"}}
    Guard(grounded(detectors=by_words), model=confident(PRICE)).ask(QUESTION, context=CONTEXT)
    (unknown,) = log.replay(Policy.load(grounded())).unknown
    assert "grounding had other options (checker)" in unknown.reason
    only_refusal = grounded(rules=grounded()["rules"][1:])
    (unknown,) = log.replay(Policy.load(only_refusal)).unknown
    assert unknown.reason == "the rules need refusal, and another checker measured it"


def test_rows_of_signal_versions_2_and_3_replay_together(tmp_path):
    folder = shutil.copytree(RELEASED / "48bfb51", tmp_path / "stored")
    url, released = f"sqlite:///{folder / 'audit.db'}", Policy.load(folder / "policy.yaml")
    log = AuditLog(url)
    old = log.replay(released)
    assert old.before["trim"] and old.changes == ()
    row = json.loads((folder / "recording.jsonl").read_text().splitlines()[0])
    Guard(released, audit=url).check(row["question"], row["response"], context=row["context"])
    assert {entry.revision.signal_version for entry in log.entries()} == {2, 3}
    both = log.replay(released)
    assert (both.unchanged, both.notes) == (old.unchanged + 1, old.notes)
    # Of the five older ones that can be told, one skipped the check, and one is a trim.
    assert (both.unchanged, both.after["trim"]) == (6, 2)
    assert "4 of the decisions were measured by an older signal version" in " ".join(both.notes)
    log.close()
