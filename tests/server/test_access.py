import httpx2
import openai
import pytest

from guardrail import InputError
from guardrail.server import create_app
from guardrail.server.admission import Keys
from tests.server.running import QUESTION, SECRET, guard, unstable

APP, OTHER, ADMIN = "app-key-0123456789", "other-key-0123456789", "admin-key-0123456789"


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("GUARDRAIL_API_KEYS", f"{APP}, {OTHER}\n")
    monkeypatch.setenv("GUARDRAIL_ADMIN_KEY", ADMIN)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_every_route_but_health_needs_a_key(serve, upstream, keys):
    gateway = serve(guard(upstream))
    wrong = [{}, bearer(APP[:-1]), {"authorization": APP}, {"authorization": b"Bearer \xff"}]
    for headers in wrong:
        for path in ("/v1/models", "/v1/models/bot", "/v1/decisions/1", "/metrics"):
            assert gateway.http.get(path, headers=headers).status_code == 401
        for path in ("/v1/chat/completions", "/v1/check", "/v1/decisions/1/feedback"):
            assert gateway.http.post(path, json={}, headers=headers).status_code == 401
    assert gateway.http.get("/healthz").json() == {"status": "ok"}
    with pytest.raises(openai.AuthenticationError):
        gateway.openai.chat.completions.create(model="bot", messages=QUESTION)
    assert upstream.requests == []


def test_any_listed_key_works_under_any_host_name(serve, upstream, keys):
    gateway = serve(guard(upstream))
    for key in (APP, OTHER, ADMIN):
        assert gateway.chat({**bearer(key), "host": "guard.example"}).status_code == 200


def test_applications_key_reads_no_draft(serve, upstream, keys):
    upstream.reply = unstable()
    gateway = serve(guard(upstream, action="escalate"))
    id = gateway.chat(bearer(APP)).headers["x-guardrail-decision"]
    outcome = gateway.http.get(f"/v1/decisions/{id}", headers=bearer(APP))
    assert outcome.status_code == 200 and SECRET not in outcome.text
    for path in ("/", "/decisions", f"/decisions/{id}", "/review"):
        page = gateway.http.get(f"/console{path}", headers=bearer(APP))
        assert page.status_code != 200 and SECRET not in page.text


def test_console_is_off_with_application_keys_alone(serve, upstream, keys, monkeypatch):
    monkeypatch.delenv("GUARDRAIL_ADMIN_KEY")
    response = serve(guard(upstream)).http.get("/", headers=bearer(APP), follow_redirects=True)
    assert response.status_code == 404 and "GUARDRAIL_ADMIN_KEY" in response.text


def test_console_is_open_on_loopback_without_keys(serve, upstream):
    http = serve(guard(upstream)).http
    page = http.get("/", follow_redirects=True)
    assert (page.status_code, page.url.path) == (200, "/console/")
    assert http.post("/console/login", content=b"x" * 1_000_001).status_code == 413


@pytest.mark.parametrize(
    ("applications", "cause"), [(ADMIN, "of its own"), (" , ", "holds no key"), ("clé", "ASCII")]
)
def test_keys_that_would_not_protect_are_refused(monkeypatch, keys, applications, cause):
    monkeypatch.setenv("GUARDRAIL_API_KEYS", applications)
    with pytest.raises(InputError, match=cause):
        Keys.from_environment()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_long_application_keys(host):
    for weak in (Keys(), Keys(admin=ADMIN), Keys(("short",)), Keys((APP,), "short")):
        with pytest.raises(InputError, match="key"):
            weak.check_host(host)
    Keys((APP,)).check_host(host)


def test_without_keys_only_local_names_are_served(serve, upstream):
    gateway = serve(guard(upstream))
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]", "[::1]:8000"):
        assert gateway.chat({"host": host}).status_code == 200
    for host in ("site.example", "localhost.site.example:80", "127.0.0.1.site.example"):
        assert gateway.chat({"host": host}).status_code == 403
        assert gateway.http.get("/console/", headers={"host": host}).status_code == 403


def test_without_keys_what_a_web_page_can_post_unasked_is_refused(serve, upstream):
    gateway = serve(guard(upstream))
    for kind in ("text/plain", "text/plain; application/json", "multipart/form-data", ""):
        assert gateway.chat({"content-type": kind}).status_code == 415
    assert upstream.requests == []
    assert gateway.chat({"content-type": "Application/JSON; charset=utf-8"}).status_code == 200


async def test_without_keys_an_app_that_was_bound_more_widely_serves_nothing(upstream):
    """No socket is opened: the transport only tells the app which address it was reached at."""
    transport = httpx2.ASGITransport(create_app(guard(upstream)))
    async with httpx2.AsyncClient(transport=transport) as client:
        response = await client.get(
            "http://192.0.2.1:8000/v1/models", headers={"host": "localhost"}
        )
    assert response.status_code == 403
