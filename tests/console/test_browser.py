"""The console as the gateway serves it, in headless Chromium."""

from dataclasses import replace

import pytest

from guardrail import Answer, Guard
from guardrail.testing import ScriptedModel, confident, guessing
from tests import policies
from tests.adapters.transformers.test_euq import trace
from tests.console.browsing import expect, press
from tests.console.site import ANSWER, MADE_UP, PAGES, ask, desk, guard, kettle, png

MARKUP = "</textarea></title>\"'><b id=made>{{ 7*7 }}</b><img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}


def test_queue_is_worked_by_keyboard_alone(visit):
    held = guard()
    one, two, three = (ask(held, guessing(draft)) for draft in ("One", "Two", "Three"))
    page = visit(held)
    page.goto("review")
    for key, draft in (("j", "Two"), ("j", "Three"), ("k", "Two")):
        press(page, key)
        expect(page.locator(".draft")).to_contain_text(draft)

    page.keyboard.type("awjar or crack")  # once in the note, these letters are no shortcuts
    assert held.audit.outcome(two).status == "pending"
    page.keyboard.press("Escape")
    press(page, "Enter")
    review = held.audit.get(two).review
    assert (review.verdict, review.note, review.reviewer) == ("approve", "jar or crack", "tester")

    page.keyboard.press("c")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("A correction\nin two lines")
    press(page, "Control+Enter")
    assert held.audit.outcome(three).text == "A correction\nin two lines"

    page.keyboard.press("r")
    press(page, "Enter")
    assert held.audit.outcome(one).status == "rejected"
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()


def test_parts_are_read_and_cut_by_keyboard(visit):
    held = desk()
    id = kettle(held, f"😀 {ANSWER}")
    page = visit(held)
    page.goto("review")
    expect(page.get_by_text("its original box").first).to_be_hidden()
    expect(page.locator(".draft li")).to_have_count(2)
    page.keyboard.type("ppp")  # the doubted part, the last, and round to the first
    expect(page.locator(".finding.chosen")).to_contain_text("Supported by passage 1")
    page.keyboard.type("ppp")
    expect(page.locator(".finding.chosen li q")).to_have_text("Return postage costs 4 euros.")
    page.keyboard.press("x")
    page.reload()
    expect(page.get_by_role("checkbox", name="Part 4 is wrong")).to_be_checked()
    expect(page.locator("#rest")).to_contain_text("post office.Refunds reach")
    page.keyboard.press("p")
    expect(page.locator(".finding.chosen")).to_contain_text(MADE_UP)
    press(page, "Enter")
    entry = held.audit.get(id)
    assert [entry.draft[start:end] for start, end in entry.spans] == [MADE_UP]
    assert held.audit.outcome(id).status == "trimmed"


def test_a_tap_on_a_phone_brings_up_the_parts_evidence(visit):
    served = desk("trim")
    id = kettle(served, ANSWER + "\n\nYou can return a kettle within 30 days." * 20)
    page = visit(served, **PHONE)
    page.goto(f"decisions/{id}")
    expect(page.locator("#outcome del")).to_be_in_viewport()
    expect(page.locator("#served")).not_to_contain_text(MADE_UP)
    page.locator(".draft del").tap()
    expect(page.locator(".finding.chosen li q")).to_be_in_viewport()
    page.get_by_role("checkbox", name="Part 4 is wrong").tap()
    page.locator(".finding.chosen").get_by_role("link", name="passage 3").tap()
    expect(page.locator(".quoted")).to_have_text("Return postage costs 4 euros.")
    expect(page.locator(".quoted")).to_be_in_viewport()
    page.get_by_role("button", name="Back to the draft").tap()
    page.get_by_role("radio", name="Yes").tap()
    page.get_by_role("button", name="Save the label").tap()
    expect(page.get_by_text("1 part marked")).to_be_visible()


def test_euqs_tokens_are_shown_under_the_image(visit):
    class Traced(ScriptedModel):
        read = ScriptedModel.generate

    draft = Answer("A teal square.", trace=replace(trace(), tokens=("A", " teal", " square.")))
    rules = [{"when": {"token_entropy": {"above": 0}}, "action": "escalate"}]
    held = Guard({"detectors": {"euq": {}}, "rules": rules}, model=Traced(draft))
    entry = held.audit.get(held.ask("What is this?", images=[png()]).id)
    page = visit(held)
    page.goto("review")
    expect(page.get_by_alt_text("Image 1")).to_have_js_property("naturalWidth", 40)
    expect(page.locator(".draft mark")).to_have_text(["A", "teal", "square."])
    page.get_by_label("Note").fill("Mine")
    page.get_by_role("link", name="surprise").click()
    title = f"surprise: {entry.tokens[1].scores['surprise']:.2f}"
    expect(page.locator(".draft mark").nth(1)).to_have_attribute("title", title)
    expect(page.get_by_label("Note")).to_have_value("Mine")


def test_enter_in_a_note_chooses_no_label(visit):
    served = guard()
    id = ask(served, confident("Paris"))
    page = visit(served)
    page.goto(f"decisions/{id}")
    page.get_by_label("Note").fill("Not so")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    page.keyboard.press("n")
    expect(page.get_by_text("Labelled by")).to_be_visible()
    assert [label.correct for label in served.audit.get(id).labels] == [False]


def test_slider_replays_traffic_and_the_address_follows(visit):
    served = guard("abstain")
    ask(served, ScriptedModel("Sydney", ["Sydney", "Sydney", "Sydney", "Canberra"]))
    page = visit(served)
    page.goto("what-if")
    page.get_by_role("slider").press("Home")
    expect(page.get_by_role("status")).to_have_text("1 of 1 decision would change")
    expect(page.get_by_role("slider")).to_be_focused()
    page.reload()
    expect(page.get_by_role("textbox", name="disagreement above")).to_have_value("0")
    expect(page.locator("#replay")).to_contain_text("1 from allow to abstain")


def test_users_text_stays_text_on_every_page(visit):
    rules = [{**policies.on_disagreement("escalate", message=MARKUP)[0], "name": MARKUP}]
    served = guard(name=MARKUP, rules=rules)
    draft = f"{MARKUP}\n\n![a](http://127.0.0.1:9/a.png) [b](javascript:alert(1))"
    model = ScriptedModel(draft, [f"{n} <b id=made>" for n in range(4)], name=MARKUP)
    id, labelled = (
        ask(served, model, f"{MARKUP}\0\ud800", user=MARKUP, tags={MARKUP: MARKUP}) for _ in "12"
    )
    served.audit.resolve(labelled, "correct", reviewer=MARKUP, text=MARKUP, note=MARKUP)
    page = visit(served, name=MARKUP)
    changed = f"what-if?{MARKUP}.disagreement.above=1"
    for path in (*PAGES, f"/decisions/{id}", f"/decisions/{labelled}", f"/{changed}"):
        page.goto(f".{path}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("#made, [onerror], main img, [href^=javascript]").count() == 0, path
    page.goto(f"decisions?q={MARKUP}")
    expect(page.get_by_label("Search")).to_have_value(MARKUP)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_pages_fit_the_window_and_follow_its_colours(visit, scheme, width):
    served = guard()
    id = ask(served, guessing("x" * 600), f"What is {'y' * 600}?", images=[png((3000, 100))])
    page = visit(served, color_scheme=scheme, viewport={"width": width, "height": 800})
    for path in (*PAGES, f"/decisions/{id}"):
        page.goto(f".{path}")
        assert page.locator("html").evaluate("html => html.scrollWidth") <= width, path
    assert page.get_by_alt_text("Image 1").evaluate("image => image.naturalWidth") == 2048
    colour = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    assert (int(colour[4:].split(",")[0]) < 128) == (scheme == "dark")
