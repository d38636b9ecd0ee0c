"""The console as the gateway serves it, in headless Chromium."""

import shutil

import pytest

from guardrail.testing import ScriptedModel, confident, guessing
from tests import policies
from tests.console.site import KEY, PAGES, ask, guard, png
from tests.server.running import Running

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "</textarea></title>\"'><b id=made>{{ 7*7 }}</b><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser, monkeypatch):
    """Serves a guard, and gives a page that has signed in. The browser must have no complaint."""
    monkeypatch.delenv("GUARDRAIL_API_KEYS", raising=False)
    monkeypatch.setenv("GUARDRAIL_ADMIN_KEY", KEY)
    opened, complaints = [], []

    def start(guard, name="tester", **options):
        gateway = Running(guard.using(confident("unused")))
        page = browser.new_page(base_url=f"{gateway.url}/console/", **options)
        opened.append((gateway, page))
        page.set_default_timeout(60_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda r: r.url.startswith(gateway.url) or complaints.append(r.url))
        page.goto(gateway.url)
        page.get_by_label("Your name").fill(name)
        page.get_by_label("Admin key").fill(KEY)
        press(page, "Enter")
        return page

    yield start
    for gateway, page in opened:
        page.close()
        gateway.stop()
    assert complaints == []


def press(page, key):
    """Press a key that leads to another page."""
    with page.expect_navigation():
        page.keyboard.press(key)


def test_queue_is_worked_by_keyboard_alone(visit):
    held = guard()
    one, two, three = (ask(held, guessing(draft)) for draft in ("One", "Two", "Three"))
    page = visit(held)
    page.goto("review")
    for key, draft in (("j", "Two"), ("j", "Three"), ("k", "Two")):
        press(page, key)
        expect(page.locator(".draft")).to_have_text(draft)

    page.keyboard.type("anjar or crack")  # once in the note, these letters are no shortcuts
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


def test_review_works_without_scripts(visit):
    held = guard()
    id = ask(held, guessing("One"))
    page = visit(held, java_script_enabled=False)
    page.goto("review")
    page.get_by_role("radio", name="Correct").check()
    page.get_by_role("textbox", name="The right answer").fill("Two")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert held.audit.outcome(id).text == "Two"


def test_enter_in_a_note_chooses_no_label(visit):
    served = guard()
    id = ask(served, confident("Paris"))
    page = visit(served)
    page.goto(f"decisions/{id}")
    page.get_by_label("Note").fill("Not so")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="The draft is wrong").click()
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
    model = ScriptedModel(MARKUP, [f"{n} <b id=made>" for n in range(4)], name=MARKUP)
    id, labelled = (
        ask(served, model, f"{MARKUP}\0\ud800", user=MARKUP, tags={MARKUP: MARKUP}) for _ in "12"
    )
    served.audit.resolve(labelled, "correct", reviewer=MARKUP, text=MARKUP, note=MARKUP)
    page = visit(served, name=MARKUP)
    changed = f"what-if?{MARKUP}.disagreement.above=1"
    for path in (*PAGES, f"/decisions/{id}", f"/decisions/{labelled}", f"/{changed}"):
        page.goto(f".{path}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("#made, [onerror]").count() == 0, path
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
