"""Other tools' files are read as they are, or refused with the flag that settles them."""

import csv
import json

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage
from typer.testing import CliRunner

from guardrail import InputError
from guardrail.cli.app import app
from guardrail.evaluation import evaluate
from guardrail.evaluation.datasets.reader import Rows
from guardrail.policy.settings import Limits
from guardrail.testing import ScriptedModel

Q, KEY, DRAFT = "How long is the warranty?", "Two years; three for Pro.", "One year."
DOCS = ["It lasts 24 months.", "Pro: 3 years."]
ASKED = {"id": 1, "question": Q, "answers": [KEY]}
WHOLE = ASKED | {"context": DOCS, "response": DRAFT}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": Q}
REPLY = {"role": "assistant", "content": DRAFT}
GROUNDING = {
    "detectors": {"grounding": {}},
    "rules": [{"name": "unsupported", "when": {"unsupported": {"above": 0.5}}, "action": "refuse"}],
}

GENERATION = {"text": DRAFT, "generation_info": None, "message": dumpd(AIMessage(DRAFT))}

EXPORTS = {
    "Ragas 0.1": ({"question": Q, "contexts": DOCS, "answer": DRAFT, "ground_truth": KEY}, WHOLE),
    "Ragas 0.0": (
        {"question": Q, "contexts": DOCS, "answer": DRAFT, "ground_truths": [KEY]},
        WHOLE,
    ),
    "Ragas 0.2": (
        {"user_input": Q, "retrieved_contexts": DOCS, "response": DRAFT, "reference": KEY},
        WHOLE,
    ),
    "Ragas, turns": (
        {
            "user_input": [{"content": Q, "type": "human"}, {"content": DRAFT, "type": "ai"}],
            "reference": KEY,
        },
        ASKED | {"messages": [USER], "response": DRAFT},
    ),
    "DeepEval": (
        {"input": Q, "actual_output": DRAFT, "expected_output": KEY}
        | {"context": ["What should have been found."], "retrieval_context": DOCS},
        WHOLE,
    ),
    "DeepEval, camel case": (
        {"input": Q, "actualOutput": DRAFT, "expectedOutput": KEY, "retrievalContext": DOCS},
        WHOLE,
    ),
    "OpenAI evals": ({"input": [SYSTEM, USER], "ideal": KEY}, ASKED | {"messages": [SYSTEM, USER]}),
    "OpenAI evals, a list": ({"input": Q, "ideal": [KEY, "2"]}, ASKED | {"answers": [KEY, "2"]}),
    "LangSmith": ({"inputs": {"question": Q}, "outputs": {"answer": KEY}}, ASKED),
    "LangSmith, examples": (
        {"inputs": {"question": Q}, "outputs": {"answer": KEY}, "dataset_id": "7", "name": "a"},
        ASKED,
    ),
    "LangSmith, pandas with no references": (
        {"inputs.question": Q, "outputs.answer": DRAFT, "execution_time": 1.2, "example_id": "7"},
        {"id": 1, "question": Q, "response": DRAFT},
    ),
    "LangSmith, an llm run of LangChain": (
        {"run_type": "llm", "inputs": {"messages": [[dumpd(HumanMessage(Q))]]}}
        | {"outputs": {"generations": [[GENERATION]], "llm_output": {"model_name": "m"}}},
        {"id": 1, "question": Q, "messages": [USER], "response": DRAFT},
    ),
    "LangSmith, an llm run of OpenAI": (
        {"run_type": "llm", "inputs": {"messages": [USER], "model": "m"}}
        | {"outputs": {"choices": [{"index": 0, "message": REPLY}], "object": "chat.completion"}},
        {"id": 1, "question": Q, "messages": [USER], "response": DRAFT},
    ),
    "DeepEval, with sources": (
        {"input": Q, "actual_output": DRAFT, "expected_output": KEY}
        | {"retrieval_context": [f"deepeval_source=a.md,deepeval_context={d}" for d in DOCS]},
        WHOLE,
    ),
    "DeepEval, joined": (
        {"input": Q, "actual_output": DRAFT, "expected_output": KEY}
        | {"retrieval_context": "|".join(f"deepeval_source=a,deepeval_context={d}" for d in DOCS)},
        WHOLE,
    ),
    "a quiz": ({"question": Q, "answer": DRAFT, "topic": "shop"}, ASKED | {"answers": [DRAFT]}),
    "LangSmith, any keys": ({"inputs": {"Frage": Q}, "outputs": {"Antwort": KEY}}, ASKED),
    "LangSmith, flat": ({"input_question": Q, "output_answer": KEY}, ASKED),
    "LangSmith, chat": (
        {
            "inputs": {"input": [{"type": "human", "data": {"content": Q}}]},
            "outputs": {"output": {"type": "ai", "data": {"content": KEY}}},
        },
        ASKED | {"messages": [USER]},
    ),
    "LangSmith, an experiment": (
        {"inputs": {"question": Q, "lang": "en"}, "reference_outputs": {"answer": KEY}}
        | {"outputs": {"answer": DRAFT, "documents": [{"page_content": d} for d in DOCS]}},
        WHOLE,
    ),
    "LangSmith, from pandas": (
        {"inputs.question": Q, "outputs.answer": DRAFT, "reference.answer": KEY},
        ASKED | {"response": DRAFT},
    ),
    "LangSmith, a run": (
        {"inputs": {"question": Q}, "outputs": {"output": DRAFT}, "run_type": "chain"},
        {"id": 1, "question": Q, "response": DRAFT},
    ),
}


def save(path, records):
    """A table is written as pandas writes one: with an index, and Python's spelling of lists."""
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerows(
                [["", *records[0]], *([n, *r.values()] for n, r in enumerate(records))]
            )
        elif path.suffix == ".json":
            json.dump(records, file, indent=2)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def fields(data, **options):
    return [
        {name: value for name, value in row.document().items() if name not in row.model_extra}
        for row in Rows(data, **options)
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("tool", EXPORTS)
def test_an_export_is_read_as_it_is_and_again_from_our_output(tmp_path, tool, suffix):
    record, expected = EXPORTS[tool]
    path = save(tmp_path / f"rows.{suffix}", [record])
    assert fields(path) == [expected]
    assert fields([row.document() for row in Rows(path)]) == [expected]


@pytest.mark.parametrize("spell", [list, lambda cells: dict(zip("01", cells, strict=True))])
def test_json_may_hold_columns(tmp_path, spell):
    columns = {name: spell([cell, cell]) for name, cell in EXPORTS["Ragas 0.1"][0].items()}
    assert fields(save(tmp_path / "rows.json", columns)) == [WHOLE, WHOLE | {"id": 2}]


def test_a_row_without_its_ground_truth_does_not_turn_its_answer_into_one():
    first, _ = fields([{"question": Q, "answer": DRAFT}, EXPORTS["Ragas 0.1"][0]])
    assert first == {"id": 1, "question": Q, "response": DRAFT}


@pytest.mark.parametrize(
    ("record", "field", "column"),
    [
        ({"question": Q, "contexts": DOCS, "answer": KEY}, "answers", "answer"),
        ({"question": Q, "answer": KEY, "reference": "page 7"}, "answers", "answer"),
        ({"question": Q, "ground_truth": KEY, "ideal": "?"}, "answers", "ground_truth"),
        ({"question": Q, "answers": {"text": [KEY], "start": [0]}}, "answers", "answers.text"),
        ({"inputs": {"a": Q, "lang": "en"}, "outputs": {"answer": KEY}}, "question", "inputs.a"),
        ({"inputs": {"question": Q}, "outputs": {"a": KEY, "b": 1}}, "answers", "outputs.a"),
        ({"messages": [USER, REPLY | {"content": KEY}]}, "answers", "messages.-1"),
        ({"prompt": Q, "answers": [KEY]}, "question", "prompt"),
        *(
            ({"question": Q, "answer": KEY, other: "3"}, "answers", "answer")
            for other in ("truth", "gt_answer", "Musterlösung", "model", "latency")
        ),
        ({"inputs.question": Q, "outputs.a": KEY, "feedback.ok": 1}, "answers", "outputs.a"),
        ({"inputs.question": Q, "outputs.a": KEY, "inputs.truth": "3"}, "answers", "outputs.a"),
        ({"inputs.question": Q, "outputs.a": KEY, "outputs.docs": DOCS}, "answers", "outputs.a"),
        ({"question": Q, "answer": KEY, "truth": None}, "answers", "answer"),
        ({"question": Q, "answer": KEY, "answers": ["3"]}, "answers", "answer"),
    ],
)
def test_a_doubt_stops_with_the_flag_that_settles_it(record, field, column):
    with pytest.raises(InputError, match=f"row 1: .*--column {field}={column}"):
        Rows([record])
    [row] = Rows([record], columns={field: column})
    assert (row.question, row.answers, row.response) == (Q, (KEY,), None)


def test_the_tool_turns_of_ragas_keep_their_calls():
    turns = [
        {"type": "human", "content": Q},
        {"type": "ai", "content": "", "tool_calls": [{"name": "find", "args": {"item": "kettle"}}]},
        {"type": "tool", "content": DOCS[0]},
        {"type": "ai", "content": DRAFT, "tool_calls": None},
    ]
    [row] = Rows([{"user_input": turns, "reference": KEY}])
    _, asking, result = row.messages
    [call] = asking["tool_calls"]
    assert call["function"] == {"name": "find", "arguments": '{"item": "kettle"}'}
    assert (result["tool_call_id"], row.response) == (call["id"], DRAFT)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_rows_response_may_be_a_tool_call(tmp_path, suffix):
    tools = [{"type": "function", "function": {"name": "refund"}}]
    call = {"name": "refund", "arguments": {"sum": 849}}
    record = {"messages": [USER], "tools": tools, "call": call, "correct": False}
    [row] = Rows(save(tmp_path / f"a.{suffix}", [record]))
    assert (row.details.answer(row.response).content, row.correct) == (
        '{"refund": {"sum": 849}}',
        False,
    )
    assert row.request(Limits()).params["tools"] == tools
    [other] = Rows([{"question": Q, "tools": "hammer", "call": "inbound"}])
    assert (other.response, other.request(Limits()).params) == (None, {})


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_any_column_can_be_named_however_deep(tmp_path, suffix):
    record = {"Meine Frage": Q, "trace": {"Docs": [{"t": d} for d in DOCS], "out": [DRAFT]}}
    columns = {"question": "meine frage", "context": "trace.docs.t", "response": "trace.out.0"}
    path = save(tmp_path / f"a.{suffix}", [record | {"gold": KEY, "source": "web"}])
    assert fields(path, columns=columns | {"answers": "gold", "source": ""}) == [WHOLE]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"anwsers": "gold"}, 'unknown field "anwsers". Did you mean "answers"'),
        ({"answers": "glod"}, 'unknown column "glod". Did you mean "gold"'),
        ({"answers": "gold.txet"}, 'no row has anything under "gold.txet"'),
    ],
)
def test_a_wrong_name_is_not_passed_over(columns, message):
    with pytest.raises(InputError, match=message):
        Rows([{"question": Q, "gold": {"text": KEY}}], columns=columns)


def test_a_column_that_looks_meant_for_us_gets_a_note():
    record = {"question": Q, "gold": KEY, "respnse": DRAFT, "correct": True, "latency": 3}
    assert Rows([record]).notes == [
        'the column "gold" is not used. To use it, pass --column answers=gold',
        'the column "respnse" is not used. To use it, pass --column response=respnse',
        "`correct` is not used, as no row has a `response` for it to be about",
    ]
    assert 'column "context" is not used' in Rows([EXPORTS["DeepEval"][0]]).notes[1]
    assert Rows([WHOLE | {"output": "x", "ground_truth": None}]).notes == []


def test_the_command_says_which_column_it_took_for_what(tmp_path):
    path = save(tmp_path / "a.csv", [{"q": Q, "contexts": DOCS, "answer": DRAFT}])
    by_words = GROUNDING | {"detectors": {"grounding": {"checker": "words"}}}
    command = ["eval", str(path), "-p", str(save(tmp_path / "policy.json", by_words))]
    flags = ["--column", "question=q", "--column", "response=answer"]
    result = CliRunner().invoke(app, [*command, *flags])
    assert 'question from "q", response from "answer", context from "contexts"' in result.stdout
    assert "FIELD=NAME" in str(CliRunner().invoke(app, [*command, "--column", "q"]).exception)


@pytest.mark.parametrize(
    ("record", "sent"),
    [
        ({"messages": [SYSTEM, USER], "context": DOCS}, [SYSTEM, USER]),
        ({"input": [SYSTEM | {"content": Q}]}, [SYSTEM | {"content": Q}]),
        (
            {"messages": [SYSTEM, USER, REPLY], "question": "Why?", "system": ""},
            [SYSTEM, USER, REPLY, USER | {"content": "Why?"}],
        ),
    ],
    ids=["exact", "only a system message", "earlier turns"],
)
def test_the_model_gets_a_rows_messages_with_nothing_added(record, sent):
    model = ScriptedModel(DRAFT)
    evaluate([record], GROUNDING, model=model)
    assert [list(r.messages) for r in model.requests if r.purpose != "aside"] == [sent]


def test_beside_messages_the_question_and_context_say_what_to_reword_and_check():
    prompt = f"{DOCS[0]} // {Q} // Thanks"
    [row] = Rows([{"messages": [USER | {"content": prompt}], "question": Q, "context": DOCS[0]}])
    request = row.request(Limits())
    assert request.as_probe("How long?").prompt == prompt.replace(Q, "How long?")
    assert request.passages == (DOCS[0],)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"question": "Why? " * 100}, "the prompt has 500 characters"),
        ({"question": Q, "image": "a.jsonl"}, "is broken"),
        ({"question": "Why?", "messages": [USER]}, "not in the last user message"),
        ({"messages": [{"role": "usr", "content": Q}]}, 'messages: message 1: .*"user"'),
    ],
)
def test_a_bad_last_row_is_named_by_its_line_before_any_call(tmp_path, last, message):
    path, model = save(tmp_path / "a.jsonl", [{"question": Q}] * 50 + [last]), ScriptedModel("x")
    with pytest.raises(InputError, match=f"a.jsonl:51: .*{message}"):
        evaluate(path, GROUNDING | {"limits": {"prompt_chars": 100}}, model=model)
    assert not model.requests
