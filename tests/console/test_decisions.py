import base64
import io
import re

import pytest
from PIL import Image

from guardrail import Guard
from guardrail.base.errors import ModelError
from guardrail.testing import ScriptedModel, confident, guessing
from guardrail.values.answer import Answer, ToolCall
from tests import policies
from tests.console.site import KEY, PAGES, SECRET, Console, ask, guard, link, png, words


def listed(page):
    return re.findall(r'href="/console/decisions/(\w+)', page.text)


def with_image(url):
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def test_filters_choose_decisions(audit_url, console):
    message = "My order A-77120 is late. What is the capital of France?"
    paris = console.allowed(message, user="u1", tags={"app": "a=b"})
    today = f"{console.log.get(paris).decision.created_at:%Y-%m-%d}"
    atlantis = console.withheld()
    failed = ask(console.guard, ScriptedModel("Rome", [ModelError("down")], name="frail"), "Why?")
    for query, expected in [
        ({}, [failed, atlantis, paris]),
        ({"q": "", "action": "", "only": "", "since": " "}, [failed, atlantis, paris]),
        ({"q": " zanziBAR "}, [atlantis]),
        ({"q": "atlantis capital"}, [atlantis]),
        ({"q": "A-77120"}, [paris]),
        ({"q": "Narnia"}, []),
        ({"q": "Narnia%\0"}, []),
        ({"since": today, "until": today}, [failed, atlantis, paris]),
        ({"action": "allow"}, [paris]),
        ({"only": "failed"}, [failed]),
        ({"rule": "unstable"}, [atlantis]),
        ({"model": "frail"}, [failed]),
        ({"user": "u1"}, [paris]),
        ({"tag": "app=a=b"}, [paris]),
        ({"since": "1h", "action": "escalate"}, [atlantis]),
        ({"until": "2020-01-01 09:00"}, []),
    ]:
        page = console.get("/decisions", **query)
        assert (page.status_code, listed(page)) == (200, expected), query
    assert f"{message} Paris u1" in words(console.get("/decisions"))


def test_pages_keep_the_filter_and_miss_nothing(console, monkeypatch):
    monkeypatch.setattr("guardrail.console.decisions._PAGE", 2)
    ids = [(console.allowed(), console.withheld())[0] for _ in range(4)]
    first = console.get("/decisions", action="allow")
    second = console.get(link(first, "Older"))
    assert listed(first) + listed(second) == ids[::-1] and "Older" not in second.text
    assert listed(console.get(link(second, "Newest"))) == listed(first)


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/decisions?since=yesterday", 400, "Write an age"),
        ("/decisions?tag=helpdesk", 400, "key=value"),
        ("/decisions?action=deny", 400, "'abstain'"),
        ("/decisions?before=abc", 400, "no decision"),
        ("/decisions/abc", 404, "No decision has this id"),
        ("/decisions/%00", 404, "No decision has this id"),
        ("/review?kind=all", 400, "'spot_check'"),
        ("/?period=2y", 400, "'24h'"),
        ("/?policy=tests", 404, 'Did you mean "test"?'),
        ("/nowhere", 404, "no such page"),
    ],
)
def test_wrong_address_gets_a_message(console, path, status, message):
    page = console.get(path)
    assert page.status_code == status and message in words(page)


def test_each_policy_has_its_own_list_and_an_id_is_found_in_any_log(tmp_path):
    apart = guard(name="apart", audit=f"sqlite:///{tmp_path / 'apart.db'}")
    console = Console(guard(), guard(name="second"), apart).signed_in()
    first, second, third = (ask(each, confident("Paris")) for each in console.guards)
    assert listed(console.get("/decisions")) == [first]
    assert listed(console.get("/decisions", policy="apart")) == [third]
    assert listed(console.get("/decisions", every_policy=1)) == [second, first]
    assert console.get("/decisions", q=third).url.path == f"/console/decisions/{third}"


def test_decision_shows_its_evidence(console):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of Atlantis?"},
    ]
    id = console.withheld(messages, user="u17", params={"max_tokens": 7})
    page, entry = words(console.get(f"/decisions/{id}")), console.log.get(id)
    said = [text for probe in entry.probes for text in (probe.prompt, probe.answer)]
    for text in (SECRET, "Be brief.", "max_tokens", "u17", entry.decision.reason, *said):
        assert text in page
    assert "unstable: escalate when disagreement is above 0.5" in page


def test_escalation_to_a_model_shows_both_drafts():
    rules = policies.on_disagreement("escalate", to={"provider": "openai", "name": "large"})
    console = Console(guard(rules=rules, escalate_to=confident("Nowhere"))).signed_in()
    page = words(console.get(f"/decisions/{console.withheld()}"))
    assert page.index(SECRET) < page.index("Escalation by") < page.rindex("Nowhere")
    assert "Why escalate" in page and "Then allow" in page


def test_tool_call_and_the_history_before_it_are_shown(console):
    call = {"id": "c0", "type": "function", "function": {"name": "locate", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "file", "text": 5}]},
        {"role": "user", "content": "Is it warm?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c0", "content": "Oslo"},
    ]
    draft = Answer("", tool_calls=(ToolCall(name="weather", arguments='{"in": "Oslo"}', id="c1"),))
    page = words(console.get(f"/decisions/{ask(console.guard, ScriptedModel(draft), messages)}"))
    assert 'weather({"in": "Oslo"})' in page and '"locate"' in page and "[file]" in page


def test_failed_draft_has_a_page_and_no_label(console):
    with pytest.raises(ModelError) as raised:
        ask(console.guard, ScriptedModel(ModelError("refused", detail="the upstream's words")))
    page = words(console.get(f"/decisions/{raised.value.decision_id}"))
    assert "the upstream's words" in page and "no draft to label" in page


def test_label_is_stored_with_its_reviewer(console):
    id = console.allowed()
    for _ in range(2):  # a double click
        page = console.post(f"/decisions/{id}/label", correct="false", note="It is Lyon")
    (label,) = console.log.get(id).labels
    assert (label.correct, label.reviewer, label.note) == (False, "tester", "It is Lyon")
    assert "wrong Labelled by tester" in words(page)


@pytest.mark.parametrize("media_type", ["image/png", "image/svg+xml", "text/html"])
def test_image_is_served_as_its_pixels_alone(console, media_type):
    data = base64.b64encode(png() + b"<script>1</script>").decode()
    id = console.allowed(with_image(f"data:{media_type};base64,{data}"))
    served = console.get(f"/decisions/{id}/images/0")
    assert served.headers["content-type"] == "image/png" and b"script" not in served.content
    assert Image.open(io.BytesIO(served.content)).getpixel((39, 29)) == (0, 128, 128)
    assert {console.get(f"/decisions/{id}/images/{n}").status_code for n in (1, -1)} == {404}


def test_image_address_is_shown_and_never_fetched(console, upstream):
    address = f"{upstream.model['base_url']}/cat.png"
    id = console.allowed(with_image(address))
    page = console.get(f"/decisions/{id}")
    assert address in words(page) and f'"{address}"' not in page.text
    assert console.get(f"/decisions/{id}/images/0").status_code == 400
    assert upstream.requests == []


def test_erased_decision_keeps_its_page_and_shows_none_of_its_text(console):
    id = console.withheld(images=[png()], user="u17")
    console.log.erase(id)
    for path in (*PAGES, f"/decisions/{id}", f"/review?id={id}"):
        page = console.get(path)
        assert page.status_code == 200 and not re.search(f"{SECRET}|Atlantis|u17", words(page))
    assert "was erased" in console.get(f"/decisions/{id}").text
    assert console.get(f"/decisions/{id}/images/0").status_code == 404


def test_digests_are_shown_as_digests():
    console = Console(guard("abstain")).signed_in()
    private = Guard(console.guard.policy.replace(audit={"store": "digests"}))
    id = ask(private, guessing(SECRET), images=[png()])
    assert "Text not stored" in console.get("/decisions").text
    assert console.log.get(id).digest(SECRET) in console.get(f"/decisions/{id}").text


@pytest.mark.parametrize("path", PAGES)
def test_empty_log_says_so(console, path):
    page = console.get(path)
    assert page.status_code == 200 and re.search("No decisions|Nothing is waiting", page.text)


def test_log_that_is_down_is_explained_until_it_is_back(tmp_path):
    file = tmp_path / "down.db"
    file.write_text("not a database" * 100)
    console = Console(guard(audit=f"sqlite:///{file}"))
    console.post("/login", key=KEY)
    for path in (*PAGES, "/decisions/abc"):
        page = console.get(path)
        assert page.status_code == 503 and "The audit log does not answer" in page.text
    file.unlink()
    assert console.get("/").status_code == 200
