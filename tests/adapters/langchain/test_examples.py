import re
import runpy
from itertools import cycle
from pathlib import Path

import pytest

from examples.test_policy import *  # noqa: F403  (that example is itself a test file)
from guardrail.audit import AuditLog
from tests.adapters.langchain.support import GUESSES, asked, tool_call

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(upstream, monkeypatch, capsys):
    for name in ("OPENAI_BASE_URL", "STRONG_BASE_URL"):
        monkeypatch.setenv(name, upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setenv("STRONG_MODEL", "strong")

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.model
def test_rag(run):
    served, _, cut = run("rag.py").partition("\ncut: ")
    assert "trim: Delivery costs 5 euros.\n" in served
    assert "10 euros" not in served
    assert cut.startswith("Express delivery costs 10 euros.")
    assert "allow: Refunds are paid within 14 days." in cut


def test_agent_with_review(run, upstream, monkeypatch):
    guesses = cycle(GUESSES)
    upstream.reply = lambda body: (
        next(guesses) if len(body["messages"]) > 2 else tool_call("order_status", number=1042)
    )
    monkeypatch.setattr("builtins.input", lambda prompt: "approve")
    assert run("agent_with_review.py").endswith("Draft: Quartz\nAnswer: Quartz\n")


def test_stopped_refund_prints_what_the_guide_shows(run):
    output = run("stopped_refund.py")
    assert re.findall(r"Ran: .*", output) == ["Ran: refund(A-17, 84.90)"]
    assert f"```text\n{output}```" in (EXAMPLES.parent / "docs/guides/agents.md").read_text()


def test_cascade(run, upstream):
    def reply(body):
        if "France" in asked(body):
            return "Paris"
        return "Thomas Mann" if body["model"] == "strong" else next(guesses)

    guesses, upstream.reply = cycle(GUESSES), reply
    output = run("cascade.py")
    assert "Paris\n  allow" in output
    assert "Thomas Mann\n  escalate" in output


def test_visual_questions(run):
    assert "red" in run("visual_questions.py").lower()
    log = AuditLog()
    entries = list(log.entries())
    assert [(e.decision.calls, e.decision.checked, len(e.images)) for e in entries] == [
        (1, True, 1)
    ] * 2
    assert all(entry.tokens and "conflict" in entry.decision.signals for entry in entries)
