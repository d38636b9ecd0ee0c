import pytest

from tests.console.site import SECRET, Console, guard, link, words


@pytest.mark.parametrize(
    ("verdict", "status", "text"),
    [
        ("approve", "approved", SECRET),
        ("correct", "corrected", "It has none.\nIt is a myth."),
        ("reject", "rejected", "I cannot answer that."),
    ],
)
def test_verdict_reaches_the_application(console, verdict, status, text):
    id = console.withheld()
    page = console.post(f"/review?id={id}", verdict=verdict, text="It has none.\r\nIt is a myth.")
    outcome = console.log.outcome(id)
    assert (outcome.status, outcome.text) == (status, text)
    assert f"{status.title()}: What is the capital" in words(page)
    assert "Nothing is waiting" in page.text


def test_second_reviewer_is_told_and_keeps_what_they_typed(console):
    id = console.withheld()
    console.log.resolve(id, "reject", reviewer="the first")
    page = console.post(f"/review?id={id}", verdict="correct", text="My long answer", note="Mine")
    assert page.status_code == 409 and "already rejected by the first" in words(page)
    assert "My long answer" in page.text and 'value="Mine"' in page.text
    assert console.log.outcome(id).status == "rejected"


@pytest.mark.parametrize("text", ["", " \r\n"])
def test_empty_correction_leaves_the_draft_waiting(console, text):
    id = console.withheld()
    page = console.post(f"/review?id={id}", verdict="correct", text=text)
    assert page.status_code == 400 and "needs the right answer" in page.text
    assert console.log.outcome(id).status == "pending"


def test_draft_that_someone_else_resolved_is_passed_over(console):
    first, second, _ = (console.withheld(draft=draft) for draft in ("One", "Two", "Three"))
    console.log.resolve(second, "approve")
    assert "Three" in words(console.post(f"/review?id={first}", verdict="reject", next=second))


def test_long_queue_is_paged_and_comes_round_to_its_start(console, monkeypatch):
    monkeypatch.setattr("guardrail.console.review._PAGE", 2)
    _, second, third = (console.withheld(draft=draft) for draft in ("One", "Two", "Three"))
    assert "Three" in words(console.get(link(console.get("/review"), "More")))
    assert "One" in words(console.post(f"/review?after={second}&id={third}", verdict="reject"))


def test_spot_check_hides_what_the_guard_made_of_it():
    console = Console(guard("warn", review={"spot_check": 1})).signed_in()
    console.withheld()
    page = console.get("/review", kind="spot_check")
    assert SECRET in page.text
    assert not any(hint in page.text for hint in ("<mark", "Quartz", "disagreement", "warn"))
    assert "Nothing is waiting" in console.get("/review", kind="escalation").text
