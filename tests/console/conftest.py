import shutil

import pytest

from tests.console.site import KEY, Console


@pytest.fixture
def console():
    """A console on one policy, and a visitor who has signed in to it."""
    return Console().signed_in()


@pytest.fixture(scope="module")
def browser():
    from tests.console.browsing import FLAGS, expect, playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser, monkeypatch):
    """The browser must have no complaint."""
    from tests.console.browsing import Visits

    monkeypatch.delenv("GUARDRAIL_API_KEYS", raising=False)
    monkeypatch.setenv("GUARDRAIL_ADMIN_KEY", KEY)
    visits = Visits(browser)
    yield visits
    visits.close()
    assert visits.complaints == []
