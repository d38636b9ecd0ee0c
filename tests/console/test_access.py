import time

import pytest
from fastapi.routing import APIRoute
from itsdangerous import TimestampSigner

from guardrail.console import create_console, decisions, overview, review, what_if
from guardrail.console.session import COOKIE, SESSION_SECONDS
from tests.console.site import KEY, PAGES, SECRET, Console, png, words

ROUTES = [
    (method, route.path)
    for module in (overview, decisions, review, what_if)
    for route in module.router.routes
    if isinstance(route, APIRoute)
    for method in route.methods
]


def is_signed_in(console):
    return console.get("/").url.path == "/console/"


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_stranger_reads_and_changes_nothing(method, path):
    console = Console()
    id = console.withheld(images=[png()])
    form = {"token": console.token(), "verdict": "approve", "correct": "true"}
    page = console.http.request(method, f"{path.format(id=id, index=0)}?id={id}", data=form)
    assert page.url.path == "/console/login" and SECRET not in page.text
    assert console.log.get(id).labels == ()


def test_stranger_learns_no_policys_name():
    console = Console()
    for path in ("/login", "/nowhere", "/?policy=tests", "/?period=never"):
        assert "test" not in words(console.get(path))


@pytest.mark.parametrize("key", ["", "wrong", KEY[:-1], KEY.upper(), "clé"])
def test_wrong_key_is_refused(key):
    console = Console()
    page = console.post("/login", name="tester", key=key)
    assert page.status_code == 403 and "not the admin key" in page.text
    assert not is_signed_in(console)


def test_after_ten_wrong_keys_even_the_right_one_must_wait():
    console = Console()
    tries = [console.post("/login", key=key).status_code for key in ["wrong"] * 10 + [KEY]]
    assert tries == [403] * 10 + [429] and not is_signed_in(console)


def test_empty_admin_key_does_not_open_the_console():
    with pytest.raises(ValueError, match="empty"):
        create_console(dict, admin_key=" ")


def test_login_leads_to_the_page_that_was_wanted():
    console = Console()
    form = console.get("/decisions", q="two words", action="warn").url
    page = console.post(f"/login?{form.query.decode()}", key=f" {KEY}\n")
    assert page.url.path == "/console/decisions"
    assert dict(page.url.params) == {"q": "two words", "action": "warn"}


@pytest.mark.parametrize("next", ["//site.example", "https://site.example", "/\\x", "/../v1", "x"])
def test_login_leads_nowhere_outside_the_console(next):
    console = Console()
    form = {"token": console.token(), "key": KEY}
    reply = console.http.post("/login", params={"next": next}, data=form, follow_redirects=False)
    assert reply.headers["location"] == "/console/"


def test_form_from_one_replica_is_taken_by_another(console):
    id, replica = console.withheld(), Console(console.guard)
    replica.http.cookies = console.http.cookies
    replica.post(f"/review?id={id}", token=console.token(), verdict="approve")
    assert console.log.get(id).review.reviewer == "tester"


def test_changing_the_key_signs_everyone_out(console):
    restarted = Console(console.guard, key="another key")
    restarted.http.cookies = console.http.cookies
    assert not is_signed_in(restarted)


def test_cookie_of_an_open_console_admits_to_no_other():
    unlocked, locked = Console(key=None).signed_in(), Console()
    locked.http.cookies = unlocked.http.cookies
    assert not is_signed_in(locked)


def test_session_ends(console, monkeypatch):
    later = int(time.time()) + SESSION_SECONDS + 60
    monkeypatch.setattr(TimestampSigner, "get_timestamp", lambda _: later)
    assert not is_signed_in(console)


def test_signing_out(console):
    assert is_signed_in(console)
    console.post("/logout")
    assert not is_signed_in(console)


def test_cookie_stays_with_the_console_and_away_from_scripts():
    cookie = Console(address="https://testserver").get("/login").headers["set-cookie"]
    assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/console"} <= set(cookie.split("; "))


def test_cookie_is_secure_behind_a_proxy_that_ends_tls():
    reply = Console().post("/login", {"origin": "https://testserver"}, key=KEY).history[0]
    assert "Secure" in reply.headers["set-cookie"]


def test_damaged_cookie_is_a_stranger():
    page = Console().http.get("/", headers={"cookie": f"{COOKIE}=a.b.c"})
    assert page.url.path == "/console/login"


@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize(
    "forgery",
    [
        {"token": ""},
        {"token": "guessed é"},
        {"headers": {"sec-fetch-site": "cross-site"}},
        {"headers": {"sec-fetch-site": "same-site"}},
        {"headers": {"origin": "http://testserver:81"}},
        {"headers": {"origin": "null"}},
    ],
)
def test_form_from_elsewhere_changes_nothing(key, forgery):
    console = Console(key=key).signed_in()
    id = console.withheld()
    for path in (f"/review?id={id}", f"/decisions/{id}/label", "/logout", "/login"):
        reply = console.post(path, verdict="approve", correct="true", key=KEY, **forgery)
        assert reply.status_code == 403, path
    assert console.log.get(id).labels == () and is_signed_in(console)


def test_token_from_before_the_login_is_void():
    console = Console()
    planted = console.token()
    assert console.signed_in().post("/logout", token=planted).status_code == 403


def test_open_console_needs_no_login_to_review():
    console = Console(key=None)
    id = console.withheld()
    console.post(f"/review?id={id}", {"origin": "http://testserver"}, verdict="reject")
    assert console.log.get(id).review.reviewer == "console"


@pytest.mark.parametrize("path", [*PAGES, "/login", "/nowhere"])
def test_pages_allow_no_inline_or_outside_code_and_are_not_cached(console, path):
    headers = console.get(path).headers
    policy = dict(part.split(" ", 1) for part in headers["content-security-policy"].split("; "))
    assert set(policy.values()) == {"'self'", "'none'"}
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert (headers["cache-control"], headers["x-content-type-options"]) == ("no-store", "nosniff")
