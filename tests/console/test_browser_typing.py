"""No Back, reload, double click or second reviewer loses typed text or moves it elsewhere."""

import pytest

from guardrail.testing import guessing
from tests.console.browsing import expect, press, sign_in
from tests.console.site import ask, guard

TYPED = "For the first caller,\nand no other."


@pytest.fixture
def held():
    return guard()


def drafts(held, *texts):
    return [ask(held, guessing(text)) for text in texts]


def box(page):
    return page.locator("[name=text]")


def correct(page, text=TYPED):
    page.get_by_role("radio", name="Correct").check()
    box(page).fill(text)


def save(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Save").click()


@pytest.mark.parametrize("scripts", [True, False])
def test_back_to_a_resolved_draft_gives_no_other_caller_its_correction(visit, held, scripts):
    one, two = drafts(held, "One", "Two")
    page = visit(held, java_script_enabled=scripts)
    page.goto("review")
    correct(page)
    page.goto("decisions")
    held.audit.resolve(one, "approve", reviewer="Ada")
    page.go_back()
    expect(page.get_by_text("already approved by Ada")).to_be_visible()
    expect(page.get_by_role("button", name="Save")).to_have_count(0)
    if scripts:
        expect(page.get_by_label("Your correction")).to_have_value(TYPED)
    page.get_by_role("link", name="Go to the next draft").click()
    expect(box(page)).to_have_value("Two")
    correct(page, "Three")
    save(page)
    assert [held.audit.outcome(id).text for id in (one, two)] == ["One", "Three"]


def test_text_outlasts_other_drafts_history_reloads_and_the_session(visit, held):
    one, two = drafts(held, "One", "Two")
    page = visit(held)
    page.goto("review")
    correct(page, "A first try")
    page.keyboard.press("Escape")
    press(page, "j")
    expect(box(page)).to_have_value("Two")
    press(page, "k")
    expect(box(page)).to_have_value("A first try")
    box(page).fill(TYPED)
    page.get_by_label("Note").fill("Mine")
    page.go_back()
    for step in (page.go_back, page.reload):
        step()
        expect(box(page)).to_have_value(TYPED)

    page.context.clear_cookies()
    save(page)
    sign_in(page, "Ada")
    page.reload()
    expect(box(page)).to_have_value(TYPED)
    page.get_by_role("button", name="Save").dblclick()
    page.wait_for_url(f"review?id={two}")
    review = held.audit.get(one).review
    assert (review.text, review.note, review.reviewer) == (TYPED, "Mine", "Ada")
    assert held.audit.outcome(two).status == "pending"
    assert page.evaluate("sessionStorage.length") == 0


def test_edit_then_approve_asks_which_was_meant(visit, held):
    (id,) = drafts(held, "One")
    page = visit(held)
    page.goto("review")
    correct(page)
    page.get_by_role("radio", name="Approve").check()
    expect(box(page)).to_be_visible()
    save(page)
    expect(page.get_by_role("alert")).to_contain_text("Did you mean Correct?")
    page.get_by_role("radio", name="Correct").check()
    save(page)
    assert held.audit.outcome(id).text == TYPED


def test_two_people_work_one_queue_on_postgresql(visit, postgres_url):
    held = guard(audit=postgres_url)
    one, two, three = drafts(held, "One.\n\n" * 80, "Two", "Three")
    ada, bo = visit(held, "Ada"), visit(held, "Bo")
    for page, id in ((ada, one), (bo, two), (ada, one)):
        page.goto("review")
        assert page.url.endswith(id)
    correct(ada)
    bo.get_by_role("link", name="open with Ada").click()
    expect(bo.get_by_text("Ada has this draft open")).to_be_visible()
    correct(bo, "Bo was quicker.")
    save(bo)

    save(ada)
    expect(ada.get_by_role("alert")).to_contain_text("already corrected by Bo")
    expect(ada.get_by_role("alert")).to_be_in_viewport()
    ada.reload()
    expect(ada.get_by_label("Your correction")).to_have_value(TYPED)
    ada.get_by_role("link", name="Go to the next draft").click()
    expect(box(ada)).to_have_value("Three")
    assert bo.url.endswith(two) and ada.url.endswith(three)

    bo.goto("decisions?q=three")
    expect(bo.locator("tbody tr")).to_have_count(1)
    bo.goto(f"decisions/{one}")
    expect(bo.locator("#outcome")).to_contain_text("Bo was quicker.")
    bo.goto(".")
    expect(bo.get_by_role("link", name="To review")).to_contain_text("2")
