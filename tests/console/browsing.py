"""Headless Chromium, and people who sign in with it to a real gateway."""

import pytest

from guardrail.testing import confident
from tests.console.site import KEY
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
_REFUSED_FORM = ("status of 400", "status of 403", "status of 409")


def press(page, key):
    """Press a key that leads to another page."""
    with page.expect_navigation():
        page.keyboard.press(key)


def sign_in(page, name):
    page.get_by_label("Your name").fill(name)
    page.get_by_label("Admin key").fill(KEY)
    press(page, "Enter")


class Visits:
    """Serves a guard, and gives pages that have signed in. Each is another person's."""

    def __init__(self, browser):
        self._browser, self._gateways, self._pages, self.complaints = browser, {}, [], []

    def __call__(self, guard, name="tester", **options):
        if guard not in self._gateways:
            self._gateways[guard] = Running(
                guard if guard.policy.needs_trace else guard.using(confident("unused"))
            )
        url = self._gateways[guard].url
        page = self._browser.new_page(base_url=f"{url}/console/", **options)
        self._pages.append(page)
        page.set_default_timeout(60_000)
        page.on("console", self._logged)
        page.on("pageerror", lambda error: self.complaints.append(error))
        page.on("request", lambda r: r.url.startswith(url) or self.complaints.append(r.url))
        page.goto("login?next=/login")
        sign_in(page, name)
        return page

    def close(self):
        for page in self._pages:
            page.close()
        for gateway in self._gateways.values():
            gateway.stop()

    def _logged(self, message):
        if not any(status in message.text for status in _REFUSED_FORM):
            self.complaints.append(message.text)
