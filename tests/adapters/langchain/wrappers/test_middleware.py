import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_model_call
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.types import Command, interrupt

from guardrail import AnswerWithheld, Guard, PolicyError
from guardrail.adapters.langchain import GuardMiddleware
from tests.adapters.langchain.support import (
    DRAFT,
    KEPT,
    QUESTION,
    Author,
    as_json,
    as_tool_call,
    asked,
    decision_of,
    guesses,
    leaks,
    tool_call,
)
from tests.policies import on_disagreement, policy

ASKED = {"messages": [("human", QUESTION)]}
THREAD = {"configurable": {"thread_id": "1"}}
APPROVE = Command(resume={"verdict": "approve", "reviewer": "desk"})
each_format = pytest.mark.parametrize(
    ("wanted", "form"),
    [
        (Author, as_tool_call),
        (ToolStrategy(Author), as_tool_call),
        (ProviderStrategy(Author), as_json),
    ],
    ids=["auto", "tool", "provider"],
)


@pytest.fixture
def search():
    def search() -> str:
        """Search the shelves."""
        search.runs += 1
        return "a shelf list"

    search.runs = 0
    return search


def after_searching(answer):
    return lambda body: (
        answer(body) if body["messages"][-1]["role"] == "tool" else tool_call("search")
    )


@pytest.fixture
def escalating():
    return Guard(policy(rules=on_disagreement("escalate")))


def pausing(chat, guard, tools=(), others=(), **options):
    middleware = [*others, GuardMiddleware(guard, interrupt=True)]
    return create_agent(chat, tools, middleware=middleware, checkpointer=InMemorySaver(), **options)


async def test_final_answer_is_checked_and_the_tool_runs_once(chat, upstream, guard, search, call):
    upstream.reply = after_searching(lambda body: "Eliot")
    middleware = [GuardMiddleware(guard)]
    agent = create_agent(chat, [search], system_prompt="Be brief.", middleware=middleware, name="a")
    _, calling, _, answer = (await call(agent, ASKED))["messages"]
    assert (search.runs, len(upstream.requests)) == (1, 6)
    assert (decision_of(calling)["checked"], decision_of(answer)["checked"]) == (False, True)
    assert (answer.text, answer.name, answer.usage_metadata["input_tokens"]) == ("Eliot", "a", 10)
    for body in upstream.requests[1:]:
        assert [m["role"] for m in body["messages"]] == ["system", "user", "assistant", "tool"]
    assert len({asked(body) for body in upstream.requests}) == 5


def test_tool_that_only_probes_ask_for_never_runs(chat, upstream, guard, search):
    upstream.reply = lambda body: DRAFT if asked(body) == QUESTION else tool_call("search")
    result = create_agent(chat, [search], middleware=[GuardMiddleware(guard)]).invoke(ASKED)
    assert (search.runs, decision_of(result["messages"][-1])["action"]) == (0, "abstain")


def test_unstable_tool_call_does_not_run_when_calls_are_checked(chat, upstream, search):
    upstream.reply = guesses(lambda name: tool_call("search", shelf=name))
    middleware = [GuardMiddleware(policy(on_tool_call="check"))]
    result = create_agent(chat, [search], middleware=middleware).invoke(ASKED)
    assert (search.runs, len(result["messages"]), leaks(result)) == (0, 2, [])


@each_format
def test_structured_response_is_given_or_raises(chat, upstream, guard, wanted, form):
    agent = create_agent(chat, response_format=wanted, middleware=[GuardMiddleware(guard)])
    upstream.reply = lambda body: form("Eliot")
    assert agent.invoke(ASKED)["structured_response"] == Author(name="Eliot")
    upstream.reply = guesses(form)
    with pytest.raises(AnswerWithheld):
        agent.invoke(ASKED)
    assert len(upstream.requests) == 10


def test_schema_with_no_title_is_checked(chat, upstream, guard):
    def reply(body):
        return answer(lambda name: tool_call(body["tools"][0]["function"]["name"], name=name))(body)

    answer, upstream.reply = guesses, reply
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    with pytest.raises(AnswerWithheld):
        create_agent(chat, response_format=schema, middleware=[GuardMiddleware(guard)]).invoke(
            ASKED
        )


@each_format
def test_stronger_model_gives_the_structured_response(chat, upstream, wanted, form):
    weak = guesses(form)
    upstream.reply = lambda body: form("Eliot") if body["model"] == "strong" else weak(body)
    rules = on_disagreement("escalate", to=upstream.model | {"name": "strong"})
    middleware = [GuardMiddleware(policy(rules=rules))]
    result = create_agent(chat, response_format=wanted, middleware=middleware).invoke(ASKED)
    assert (result["structured_response"], leaks(result)) == (Author(name="Eliot"), [])


def test_middleware_further_in_keeps_the_graph_and_sees_every_call(chat, upstream):
    @wrap_model_call
    def noting(request, handler):
        get_stream_writer()("called")
        return handler(request)

    guarding = GuardMiddleware(policy({"perturber": "paraphrase"}))
    agent = create_agent(chat, system_prompt="Be brief.", middleware=[guarding, noting])
    assert list(agent.stream(ASKED, stream_mode="custom")) == ["called"] * 6
    (aside,) = [body for body in upstream.requests if asked(body).startswith("Reword")]
    assert "Be brief." not in str(aside)


def test_interrupt_further_in_reaches_the_graph(chat):
    @wrap_model_call
    def pause(request, handler):
        return interrupt("May I?")

    middleware = [GuardMiddleware(policy(wait_for_draft=True)), pause]
    agent = create_agent(chat, middleware=middleware, checkpointer=InMemorySaver())
    assert agent.invoke(ASKED, THREAD)["__interrupt__"][0].value == "May I?"


def test_escalation_without_interrupt_gives_the_holding_message(chat, upstream, escalating):
    upstream.reply = guesses()
    result = create_agent(chat, middleware=[GuardMiddleware(escalating)], name="a").invoke(ASKED)
    assert result["messages"][-1].name == "a"
    assert [row.id for row in escalating.audit.queue()] == [
        decision_of(result["messages"][-1])["id"]
    ]


async def test_approval_releases_the_very_draft(chat, upstream, escalating, search, call):
    upstream.reply = after_searching(guesses())
    agent = pausing(chat, escalating, [search])
    paused = await call(agent, ASKED, THREAD)
    assert not leaks(paused, list(agent.checkpointer.list(None)))
    held = paused["__interrupt__"][0].value["guardrail"]["id"]
    assert escalating.audit.get(held).draft == DRAFT

    upstream.reply = lambda body: pytest.fail("the model was asked again")
    restarted = pausing(chat, Guard(escalating.policy), [search])
    restarted.checkpointer = agent.checkpointer
    answer = (await call(restarted, APPROVE, THREAD))["messages"][-1]
    assert (answer.text, decision_of(answer)["id"], search.runs) == (DRAFT, held, 1)
    review = escalating.audit.get(held).review
    assert (review.verdict, review.reviewer, escalating.audit.queue()) == ("approve", "desk", [])
    assert len(escalating.audit.list()) == 2


@pytest.mark.parametrize(
    ("resolution", "released"),
    [({"verdict": "correct", "text": "Eliot"}, True), ({"verdict": "reject"}, False)],
)
def test_correction_and_rejection_keep_the_draft_back(
    chat, upstream, escalating, resolution, released
):
    upstream.reply = guesses()
    agent = pausing(chat, escalating)
    agent.invoke(ASKED, THREAD)
    result = agent.invoke(Command(resume=resolution | {"reviewer": "desk"}), THREAD)
    answer = result["messages"][-1]
    assert (answer.text == "Eliot") == decision_of(answer)["released"] == released
    assert answer.text
    assert not leaks(result, list(agent.checkpointer.list(None)))


def test_trim_releases_the_draft_without_the_marked_part(chat, upstream, escalating):
    draft = f"{KEPT} Its first publisher was {DRAFT}."
    upstream.reply = guesses(draft=draft)
    agent = pausing(chat, escalating)
    agent.invoke(ASKED, THREAD)
    marked = {"verdict": "trim", "reviewer": "desk", "spans": [[len(KEPT) + 1, len(draft)]]}
    result = agent.invoke(Command(resume=marked), THREAD)
    assert result["messages"][-1].text.startswith(f"{KEPT}\n\nPart of this answer was left out")
    assert not leaks(result, list(agent.checkpointer.list(None)))


def test_verdict_given_in_the_queue_stands(chat, upstream, escalating):
    upstream.reply = guesses()
    agent = pausing(chat, escalating)
    agent.invoke(ASKED, THREAD)
    escalating.audit.resolve(escalating.audit.queue()[0].id, "correct", reviewer="q", text="Eliot")
    assert agent.invoke(APPROVE, THREAD)["messages"][-1].text == "Eliot"


def test_draft_erased_while_paused_is_not_released(chat, upstream, escalating):
    upstream.reply = guesses()
    agent = pausing(chat, escalating)
    held = agent.invoke(ASKED, THREAD)["__interrupt__"][0].value["guardrail"]
    escalating.audit.erase(held["id"])
    assert agent.invoke(APPROVE, THREAD)["messages"][-1].text == held["text"]


def test_unusable_resume_value_pauses_again(chat, upstream, escalating):
    upstream.reply = guesses()
    agent = pausing(chat, escalating)
    agent.invoke(ASKED, THREAD)
    for value in (
        True,
        {"verdict": "aprove", "reviewer": "d"},
        {"verdict": "correct", "reviewer": "d"},
    ):
        paused = agent.invoke(Command(resume=value), THREAD)
        assert paused["__interrupt__"][0].value["error"]
        assert not leaks(paused)
    assert agent.invoke(APPROVE, THREAD)["messages"][-1].text == DRAFT
    assert len(upstream.requests) == 5


@each_format
def test_reviewed_structured_response_is_parsed(chat, upstream, escalating, wanted, form):
    upstream.reply = guesses(form)
    agent = pausing(chat, escalating, response_format=wanted)
    agent.invoke(ASKED, THREAD)
    assert agent.invoke(APPROVE, THREAD)["structured_response"] == Author(name=DRAFT)

    other = {"configurable": {"thread_id": "2"}}
    agent.invoke(ASKED, other)
    correction = {"verdict": "correct", "reviewer": "desk"}
    paused = agent.invoke(Command(resume=correction | {"text": "Eliot"}), other)
    assert "JSON" in paused["__interrupt__"][0].value["error"]
    result = agent.invoke(Command(resume=correction | {"text": as_json("Eliot")}), other)
    assert result["structured_response"] == Author(name="Eliot")


def test_works_beside_the_approval_of_tools(chat, upstream, escalating, search):
    upstream.reply = after_searching(guesses())
    agent = pausing(chat, escalating, [search], [HumanInTheLoopMiddleware({"search": True})])
    agent.invoke(ASKED, THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert (agent.invoke(APPROVE, THREAD)["messages"][-1].text, search.runs) == (DRAFT, 1)


def test_interrupt_needs_a_checkpointer(chat, upstream, escalating):
    agent = create_agent(chat, middleware=[GuardMiddleware(escalating, interrupt=True)])
    with pytest.raises(PolicyError, match="checkpointer"):
        agent.invoke(ASKED)
    assert upstream.requests == []
