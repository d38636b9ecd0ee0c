"""A request need not have a question in words."""

import pytest

from guardrail import Guard, InputError
from guardrail.testing import confident, guessing
from guardrail.values.request import Request
from tests.server.running import PIXEL

SYSTEM = {"role": "system", "content": "Name the capital of France."}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PIXEL}}]}
SOUND = {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "UklGRg"}}]}
EARLIER = [
    {"role": "user", "content": "Name cities."},
    {"role": "assistant", "content": "Show me."},
]
EACH = [[SYSTEM], [IMAGE], [SOUND], [*EARLIER, IMAGE], [SYSTEM, {"role": "user", "content": None}]]


@pytest.mark.parametrize("messages", EACH)
def test_it_is_checked_by_probes_that_repeat_it(messages):
    model = confident("Paris")
    guard = Guard("openai", model=model)
    decision = guard.ask(messages)
    assert (decision.text, decision.checked) == ("Paris", True) and decision.probes_used
    assert all(list(request.messages) == messages for request in model.requests)
    assert guard.audit.get(decision.id).draft == "Paris"
    assert Guard("openai", model=guessing("Lyon")).ask(messages).action == "abstain"


@pytest.mark.parametrize("messages", EACH)
def test_passages_and_images_find_a_place(messages):
    request = Request.of(messages, context="Paris is the capital.", images=[PIXEL])
    assert (request.prompt, request.question) == ("Paris is the capital.", "")
    assert request.images and request.as_probe("").messages == request.messages
    decision = Guard("rag", model=confident("Paris is the capital.")).ask(
        messages, context="Paris is the capital."
    )
    assert (decision.action, decision.checked) == ("allow", True)


def test_request_with_nothing_in_it_is_refused_unless_all_must_pass():
    with pytest.raises(InputError, match="empty"):
        Request.of(" ").check(100, 100)
    Request.of(" ").check(100, 100, may_be_blank=True)
