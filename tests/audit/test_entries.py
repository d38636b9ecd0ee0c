import base64
import csv
import io
import json
import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from PIL import Image

from guardrail import Answer, Guard, InputError, ModelError, Request, ToolCall, Usage
from guardrail.audit import AuditLog, Filter, UnknownDecision
from guardrail.audit.storage import decode, query
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.values.scores import TokenScore
from tests.audit.traffic import QUESTION, commit, guard, record, sql
from tests.policies import on_disagreement, policy

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def picture():
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), "u1")).save(
        buffer, "PNG"
    )
    return buffer.getvalue()


def test_entry_holds_the_decision_and_all_its_evidence(log):
    asking = guard(guessing("Jane Austen"))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    decision = asking.ask(messages, user="u17", tags={"app": "desk"}, params={"max_tokens": 9})

    entry = log.get(decision.id)

    assert entry.decision == decision
    assert (entry.draft, entry.question, entry.stored) == ("Jane Austen", QUESTION, "text")
    assert list(entry.messages) == messages
    assert (entry.user, entry.tags, entry.params) == ("u17", {"app": "desk"}, {"max_tokens": 9})
    assert {probe.answer for probe in entry.probes} == {"Quartz", "Marigold", "Lantern", "Walnut"}
    assert all("Middlemarch" in probe.prompt for probe in entry.probes)
    assert entry.revision.policy == asking.policy.document()
    assert entry.revision.id == decision.revision


def test_escalation_to_a_model_is_nested_in_one_row(log):
    rules = on_disagreement("escalate", to={"provider": "openai", "name": "strong"})
    asking = Guard(policy(rules=rules), model=guessing("Austen"), escalate_to=confident("Eliot"))
    decision = asking.ask(QUESTION)

    (entry,) = log.entries()

    assert entry.decision == decision
    assert (entry.draft, entry.final.draft) == ("Austen", "Eliot")
    assert entry.document()["escalation"]["action"] == "allow"
    assert log.verify().ok


def test_failed_draft_is_recorded_with_its_detail(log):
    with pytest.raises(ModelError) as raised:
        guard(ScriptedModel(ModelError("the upstream said 400", detail="bad word"))).ask(QUESTION)

    entry = log.get(raised.value.decision_id)

    assert (entry.draft, entry.failure) == (None, "bad word")
    assert "400" in entry.decision.error
    assert "400" in entry.decision.reason


def test_tool_calls_and_token_scores_come_back(log):
    answer = Answer("", "tool_calls", tool_calls=(ToolCall("find", '{"q": 1}', "c1"),))
    decision = guard(ScriptedModel(answer)).ask(QUESTION)
    tokens = (TokenScore("George", {"conflict": np.float32(0.5), "ignorance": math.nan}),)
    (scored,) = commit(log, [replace(record(), tokens=tokens)])

    assert log.get(decision.id).answer == answer
    assert log.get(scored).tokens == (TokenScore("George", {"conflict": 0.5}),)


def test_awkward_values_are_stored_and_still_verify(log):
    odd = "a\0b \ud800 '); DROP TABLE x; -- 100% \u2028"
    kept = odd.replace("\ud800", "\ufffd")
    model = ScriptedModel(Answer(odd, usage=Usage(10**30, -1)), name=odd + "m" * 5000)
    params = {"top_p": math.nan, "logit": np.float32(0.5), "response_format": Usage}
    tags = {odd: odd * 500}

    decision = guard(model, name="p\0").ask(f"What is {odd}?", user=odd, tags=tags, params=params)

    entry = log.get(decision.id)
    assert (entry.draft, entry.user, entry.tags) == (kept, kept, {kept: kept * 500})
    assert entry.params == {"top_p": None, "logit": 0.5, "response_format": "<Usage>"}
    where = Filter(user=odd, tags=tags, model=model.name, policy="p\0", search="a\0b")
    assert [summary.id for summary in log.list(where)] == [decision.id]
    assert log.stats(by=f"tag:{kept}")[0].group == kept * 500
    assert log.verify().ok


def test_a_prompt_without_a_users_turn_is_stored():
    log, request = AuditLog(), Request(({"role": "system", "content": "Name the author."},))

    (stored,) = commit(log, [replace(record(), request=request)])

    assert log.get(stored).question == "Name the author."


def test_images_and_long_texts_are_stored_once(log, monkeypatch):
    monkeypatch.setattr(decode, "_PAGE_BYTES", 5000)  # so that a page is cut short
    monkeypatch.setattr(query, "_PAGE", 3)
    context, image = "A long context. " * 100, picture()
    messages = [{"role": "system", "content": context}, {"role": "user", "content": QUESTION}]
    ids = [guard().ask(messages, images=[image]).id for _ in range(5)]

    assert {bytes(data) for (data,) in sql("SELECT data FROM guardrail_blobs")} == {
        image,
        context.encode(),
    }
    entries = list(log.entries())
    assert [entry.decision.id for entry in entries] == ids
    for entry in entries:
        assert entry.request.system_prompt == context
        assert base64.b64decode(entry.images[0].partition(",")[2]) == image


def test_each_filter_chooses_its_decisions(log):
    plain, other = commit(
        log,
        [
            record(created_at=NOON, user="ann", tags={"app": "a", "tier": "free"}),
            record(
                created_at=NOON + timedelta(hours=1),
                **{"action": "abstain", "rule": "r", "policy": "q", "revision": "v", "model": "m"},
                error="late",
                tags={"app": "a"},
            ),
        ],
    )
    searched = guard().ask("Wer schrieb ÜBER 50%_mehr?").id
    in_berlin = datetime(2026, 3, 1, 13, 30, tzinfo=timezone(timedelta(hours=1)))

    def ids(**where):
        return [summary.id for summary in log.list(Filter(**where))]

    for where in ({"action": "Abstain"}, {"rule": "r"}, {"policy": "q"}, {"revision": "v"}):
        assert ids(**where) == [other]
    assert ids(model="m") == ids(failed=True) == ids(search=other[:8]) == [other]
    assert ids(user="ann") == ids(tags={"app": "a", "tier": "free"}) == [plain]
    assert (
        ids(tags={"app": "a"}) == ids(search="george ELIOT", until="2026-03-02") == [other, plain]
    )
    assert ids(until=in_berlin) == ids(until="2026-03-01T13:00") == [plain]
    assert ids(since=in_berlin, tags={"app": "a"}) == [other]
    assert ids(search="über 50%_") == ids(search="%") == ids(since="1h") == [searched]
    assert ids(user="bob") == ids(sampled=True) == []


@pytest.mark.parametrize("where", [None, Filter(tags={"app": "a"})])
def test_pages_neither_skip_nor_repeat_decisions_of_the_same_instant(log, where):
    ids = commit(log, [record(created_at=NOON, tags={"app": "a"}) for _ in range(230)])
    listed = []
    while page := log.list(where, 100, before=listed[-1] if listed else None):
        listed += [summary.id for summary in page]

    assert listed == ids[::-1]
    assert [entry.decision.id for entry in log.entries(where)] == ids


def test_only_a_whole_id_finds_a_decision(log):
    commit(log, [record(id="abcd" + digit * 28) for digit in "12"])

    assert log.complete_id("ABCD1") == "abcd" + "1" * 28
    with pytest.raises(InputError, match="several"):
        log.complete_id("abcd")
    for wrong in ("abcd1", "", "\0"):
        with pytest.raises(UnknownDecision):
            log.get(wrong)


@pytest.mark.parametrize("time", ["90", "01/02/2026", "3M", "1,5d", "9" * 20 + "d", ""])
def test_a_time_that_could_be_misread_is_refused(time):
    with pytest.raises(InputError, match="such as 30m"):
        Filter(since=time)


def test_json_lines_have_the_decisions_fields_at_the_top(log):
    decision = guard().ask(QUESTION)
    out = io.StringIO()

    assert log.export(out) == 1

    line = json.loads(out.getvalue())
    assert line.items() >= decision.model_dump(mode="json").items()
    assert line["draft"] == "George Eliot"
    assert line["policy_revision"]["policy"]["name"] == "test"


@pytest.mark.parametrize("text", ["=SUM(A1)", "+1", "-2", "@x", " =1", "\t=1", "\r=1", "＝1"])
def test_csv_cells_are_never_formulas(text):
    guard(confident(text)).ask(text + ' what "a";b\x1b[2J\n?', user=text)
    commit(AuditLog(), [record(signals={"odd": -0.5})])
    out = io.StringIO(newline="")

    AuditLog().export(out, format="csv")

    first, second = csv.DictReader(io.StringIO(out.getvalue(), newline=""))
    assert first["draft"] == first["user"] == "'" + text
    assert "\x1b" not in out.getvalue()
    assert (first["odd"], second["odd"], first["disagreement"] != "") == ("", "-0.5", True)
