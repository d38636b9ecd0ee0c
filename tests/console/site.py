"""A console mounted as the gateway mounts it, with a way to put decisions in its log."""

import html
import io
import json
import re

from fastapi import FastAPI
from PIL import Image
from starlette.testclient import TestClient

from guardrail import Guard, Request
from guardrail.checkers.prompts import by_sources
from guardrail.console import create_console
from guardrail.testing import confident, guessing, reply_by_words
from guardrail.text.reading import read
from tests import policies
from tests.pipeline.judges import Judged

KEY = "the-admin-key"
SECRET = "Zanzibar"
PAGES = ("/", "/decisions", "/review", "/what-if")
PASSAGES = [
    "You can return a kettle within 30 days of delivery. It must be in its original box.",
    "To start a return, open the Orders page and choose Return. Print the label, and take the "
    "parcel to any post office.",
    "Return postage costs 4 euros. Refunds reach your card within 5 working days of our "
    "receiving the parcel.",
]
MADE_UP = "Return postage costs 12 euros."
MENDED = "Return postage costs 4 euros."
ANSWER = f"""You can return a kettle within **30 days** of delivery.

1. Open the Orders page and choose Return.
2. Print the label, and take the parcel to any post office.

{MADE_UP} Refunds reach your card within 5 working days."""


def guard(action="escalate", audit=None, escalate_to=None, **keys):
    policy = policies.policy(**{"rules": policies.on_disagreement(action), **keys})
    return Guard(policy, audit=audit, escalate_to=escalate_to)


def desk(action="escalate", **keys):
    """Checks answers against their passages, with a judge that answers as `words` would."""
    rules = [{"when": {"unsupported": {"above": 0.5}}, "action": action}]
    policy = {"name": "desk", "detectors": {"grounding": {}}, "rules": rules, **keys}
    return Guard(policy, model=confident("unused"))


def kettle(guard, answer=ANSWER, reason="Postage is 4 euros, not 12."):
    """Check an answer with a judge that doubts ``MADE_UP``, and cites the true price."""
    question = "How do I return a kettle?"
    prompt = by_sources(Request.of(question, context=PASSAGES).sources, read(answer))
    reply = json.loads(reply_by_words(prompt))
    (line,) = (n for s in prompt.sources for n, text in s.lines.items() if "4 euros" in text)
    (part,) = (n for n, text in prompt.parts.items() if text == MADE_UP)
    reply["parts"][part - 1] = [part, "side", 95, line, reason, MENDED]
    replies = iter([json.dumps(reply)])  # and a mended answer passes as `words` sees it
    judge = Judged(judge=lambda asked: next(replies, None) or reply_by_words(asked))
    return guard.using(judge).check(question, answer, context=PASSAGES).id


def mounted(guards, key=KEY):
    app = FastAPI()
    app.mount("/console", create_console(lambda: {g.policy.name: g for g in guards}, admin_key=key))
    return app


def ask(guard, model, question="What is the capital of France?", **details):
    return guard.using(model).ask(question, **details).id


def png(size=(40, 30)):
    buffer = io.BytesIO()
    Image.new("RGB", size, "teal").save(buffer, "PNG")
    return buffer.getvalue()


def words(response):
    """What a reader sees of a page."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def link(response, text):
    """Where the link with this text leads, within the console."""
    return html.unescape(re.search(rf'href="/console([^"]*)"[^>]*>{text}<', response.text)[1])


class Console:
    def __init__(self, *guards, key=KEY, address="http://testserver"):
        self.guards = list(guards or [guard()])
        self.guard, self.log = self.guards[0], self.guards[0].audit
        self.http = TestClient(mounted(self.guards, key), base_url=f"{address}/console")

    def signed_in(self, name="tester"):
        assert self.post("/login", name=name, key=KEY).status_code == 200
        return self

    def get(self, path, **query):
        return self.http.get(path, params=query or None)

    def token(self):
        return re.search(r'name="token" value="([^"]*)"', self.get("/login").text)[1]

    def post(self, path, headers=None, **fields):
        return self.http.post(path, data={"token": self.token(), **fields}, headers=headers)

    def allowed(self, question="What is the capital of France?", answer="Paris", **details):
        return ask(self.guard, confident(answer), question, **details)

    def withheld(self, question="What is the capital of Atlantis?", draft=SECRET, **details):
        return ask(self.guard, guessing(draft), question, **details)
