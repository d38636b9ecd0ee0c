"""Every name, argument, command, flag, route and policy key of a release is still there."""

import json
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from guardrail import Guard
from guardrail.server import create_app
from guardrail.testing import confident
from tests.released import surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def positional(written):
    names = [name.rstrip("=") for name in written]
    return names[: names.index("*")] if "*" in names else names


def takes_the_same_calls(then, now):
    required_then, required_now = ({p for p in each if p[-1] not in "=*"} for each in (then, now))
    return (
        positional(now)[: len(positional(then))] == positional(then)
        and {p.rstrip("=") for p in then} <= {p.rstrip("=") for p in now} | {"*"}
        and required_now <= required_then
    )


def test_python_names_take_the_same_arguments(released):
    now = surface.python_names()
    assert [name for name in released["python"] if name not in now] == []
    calls = {name: written.split(", ") for name, written in released["python"].items() if written}
    assert [name for name, then in calls.items() if not takes_the_same_calls(then, now[name])] == []


@pytest.mark.parametrize(
    "now",
    [["b", "a", "c="], ["a", "b"], ["a", "b", "c"], ["a", "*", "b", "c="], ["a", "b", "c=", "d"]],
)
def test_a_break_is_noticed(now):
    assert takes_the_same_calls(["a", "b", "c="], ["a", "b=", "c=", "*", "d="])
    assert not takes_the_same_calls(["a", "b", "c="], now)


@pytest.mark.parametrize("kind", surface.LISTS)
def test_nothing_is_gone(released, kind):
    assert set(released[kind]) - set(surface.LISTS[kind]()) == set()


def test_ask_and_check_take_their_keywords():
    guard = Guard("openai", model=confident("Paris"))
    keywords = {
        "images": [],
        "params": {"max_tokens": 9},
        "reword": "Where?",
        "user": "u1",
        "tags": {"app": "atlas"},
    }
    assert guard.ask("Where?", **keywords).text == "Paris"
    assert guard.check("Where?", "Paris", **keywords).text == "Paris"


@pytest.mark.parametrize("page", ["", "decisions", "review", "what-if"])
def test_console_pages_stay_where_they_were(page):
    app = create_app(Guard("openai", model=confident("Paris")))
    with TestClient(app, base_url="http://127.0.0.1", client=("127.0.0.1", 1)) as client:
        assert client.get(f"/console/{page}").status_code == 200
