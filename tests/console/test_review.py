import html
import json
import re

import pytest

from guardrail.testing import ScriptedModel, guessing
from guardrail.values.answer import Answer, ToolCall
from tests.console.site import KEY, SECRET, Console, ask, guard, link, words


def shown(page):
    return page.url.params.get("id")


def box(page):
    return html.unescape(re.search(r'name="text"[^>]*>\n(.*?)</textarea>', page.text, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("verdict", "typed", "status", "text"),
    [
        ("approve", SECRET, "approved", SECRET),
        ("correct", "It has none.\r\nIt is a myth.", "corrected", "It has none.\nIt is a myth."),
        ("reject", SECRET, "rejected", "I cannot answer that."),
    ],
)
def test_verdict_reaches_the_caller_once_however_often_it_is_sent(
    console, verdict, typed, status, text
):
    id = console.withheld()
    for _ in range(2):
        page = console.post(f"/review?id={id}", verdict=verdict, text=typed, note="Seen")
        assert f"{status.title()}: What is the capital" in words(page)
        assert page.status_code == 200 and "Nothing is waiting" in page.text
    outcome = console.log.outcome(id)
    assert (outcome.status, outcome.text) == (status, text)
    page = words(console.get(f"/decisions/{id}"))
    assert text.split("\n")[0] in page.split("What the caller got")[1].split("Labels")[0]
    assert "the draft was withheld" not in page


def test_an_address_shows_one_draft_for_good(console):
    first, _ = console.withheld(draft="One"), console.withheld(draft="Two")
    assert shown(console.get("/review")) == first
    console.log.resolve(first, "approve", reviewer="Ada")
    page = console.get("/review", id=first)
    assert "already approved by Ada" in words(page) and 'name="verdict"' not in page.text


@pytest.mark.parametrize("first", ["the first", "tester"])
def test_second_verdict_is_refused_and_keeps_what_was_typed(console, first):
    id = console.withheld()
    console.log.resolve(id, "correct", reviewer=first, text="Theirs", note="Mine")
    page = console.post(f"/review?id={id}", verdict="correct", text="My long answer", note="Mine")
    assert page.status_code == 409 and f"already corrected by {first}" in words(page)
    assert "Your correction My long answer Your note Mine" in words(page)
    assert console.log.outcome(id).text == "Theirs"


@pytest.mark.parametrize(
    ("verdict", "text", "question"),
    [
        ("correct", "", "needs the right answer"),
        ("correct", " \n", "needs the right answer"),
        ("correct", f"{SECRET}\n", "same as the draft"),
        ("approve", "It has none.", "Did you mean Correct?"),
        ("reject", "It has none.", "Did you mean Correct?"),
    ],
)
def test_unclear_verdict_gets_a_question_and_saves_nothing(console, verdict, text, question):
    id = console.withheld()
    page = console.post(f"/review?id={id}", verdict=verdict, text=text)
    assert page.status_code == 400 and question in page.text and box(page) == text
    assert console.log.outcome(id).status == "pending"


def test_an_edit_can_be_discarded(console):
    id = console.withheld()
    console.post(f"/review?id={id}", verdict="approve", text="It has none.", discard="1")
    assert console.log.outcome(id).text == SECRET


def test_what_a_browser_does_to_line_ends_is_no_edit(console):
    id = console.withheld(draft="\nOne.\rTwo.\0\nThree.")
    console.post(f"/review?id={id}", verdict="approve", text="\r\nOne.\r\nTwo.\ufffd\r\nThree.")
    assert console.log.outcome(id).status == "approved"


def test_tool_call_is_corrected_as_json():
    console = Console(guard(on_tool_call="check")).signed_in()
    draft = Answer("", tool_calls=(ToolCall("weather", '{"in": "Oslo"}', "c1"),))
    id = ask(console.guard, ScriptedModel(draft, ["Quartz", "Walnut"]))
    typed = box(console.get("/review")).replace("Oslo", "Bergen")
    assert "not JSON" in console.post(f"/review?id={id}", verdict="correct", text=typed[:-1]).text
    for _ in range(2):
        assert console.post(f"/review?id={id}", verdict="correct", text=typed).status_code == 200
    (call,) = console.log.outcome(id).tool_calls
    assert (call.id, json.loads(call.arguments)) == ("c1", {"in": "Bergen"})


def test_text_outlasts_the_session_and_a_wrong_key(console):
    id, old = console.withheld(), console.token()
    console.http.cookies.clear()
    typed = {"verdict": "correct", "text": 'It "has"\n<none>.', "note": "Mine"}
    page = console.http.post(f"/review?id={id}", data={"token": old, **typed})
    for key in ("wrong", KEY):
        assert "Your session has ended" in page.text and SECRET not in page.text
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)
        fields = {name: html.unescape(value) for name, value in hidden}
        action = html.unescape(re.search(r'action="/console([^"]*)"', page.text)[1])
        page = console.http.post(action, data={**fields, "name": "Ada", "key": key})
    assert shown(page) == id and box(page) == typed["text"] and 'value="Mine"' in page.text
    assert KEY not in page.text and console.log.outcome(id).status == "pending"


def test_two_reviewers_get_different_drafts_and_keep_their_place(audit_url, console):
    one, two, three = (console.withheld() for _ in range(3))
    other = Console(console.guard).signed_in("Ada")
    for _ in range(2):
        assert [shown(each.get("/review")) for each in (console, other)] == [one, two]
    assert "Ada has this draft open" in words(console.get("/review", id=two))
    assert shown(console.post(f"/review?id={one}", verdict="reject")) == three
    page = console.post(f"/review?id={three}", verdict="reject")
    assert "Others have all that is waiting" in page.text and "open with Ada" in words(page)


def test_each_policy_has_its_own_queue():
    console = Console(guard(), guard(name="second")).signed_in()
    _, second = (ask(each, guessing(SECRET)) for each in console.guards)
    unserved = ask(guard(name="in an application"), guessing(SECRET))
    assert shown(console.get("/review", policy="second")) == second
    page = console.post(f"/review?id={second}", verdict="reject")
    assert "Nothing is waiting" in page.text and "have 2 drafts waiting" in page.text
    assert unserved in console.get(link(page, "Review every policy")).text


def test_long_queue_is_paged_and_comes_round_to_its_start(console, monkeypatch):
    monkeypatch.setattr("guardrail.console.review._PAGE", 2)
    one, two, three = (console.withheld() for _ in range(3))
    for page in (
        console.get(link(console.get("/review"), "More")),
        console.get("/review", past=two),
    ):
        assert shown(page) == three and f'{three}" aria-current' in page.text
    page = console.post(f"/review?after={two}&id={three}", verdict="reject")
    assert shown(page) == one and f'{one}" aria-current' in page.text


def test_spot_check_hides_what_the_guard_made_of_it():
    console = Console(guard("warn", review={"spot_check": 1})).signed_in()
    console.withheld()
    page = console.get("/review", kind="spot_check")
    assert SECRET in page.text
    hints = ("<mark", "doubtful", "Quartz", "disagreement", "warn")
    assert not any(hint in page.text for hint in hints)
    assert "Nothing is waiting" in console.get("/review", kind="escalation").text
