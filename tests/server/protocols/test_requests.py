import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from guardrail import InputError
from guardrail.server.bodies import CheckBody
from guardrail.server.protocols.chat import ChatBody
from tests.server.running import PIXEL, QUESTION, guard

JSON = {"content-type": "application/json"}


def saying(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": "What is the dog doing?"}, *parts]}
    ]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_unknown_fields_reach_the_upstream_and_the_gateways_own_do_not(serve, upstream):
    bot = guard(upstream)
    details = {"tags": {"app": "desk"}}
    response = serve(bot).chat(top_k=5, vendor={"a": [1]}, n=1, user="u17", guardrail=details)
    assert len(upstream.requests) == 3
    for body in upstream.requests:
        assert body.keys() - {"seed", "temperature"} == {
            *("model", "messages", "top_k", "vendor", "user")
        }
        assert (body["model"], body["top_k"], body["vendor"]) == ("mock", 5, {"a": [1]})
    row = bot.audit.get(response.headers["x-guardrail-decision"])
    assert (row.user, row.tags) == ("u17", {"app": "desk"})


def test_only_the_question_is_reworded(serve, upstream):
    history = [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi", "refusal": None},
    ]
    serve(guard(upstream)).chat(messages=[*history, *saying(image(PIXEL))])
    assert all(body["messages"][:3] == history for body in upstream.requests)
    contents = [body["messages"][3]["content"] for body in upstream.requests]
    assert [content[1] for content in contents] == [image(PIXEL)] * 3
    assert len({content[0]["text"] for content in contents}) == 3


def test_no_address_or_path_is_taken(serve, upstream, tmp_path):
    file = tmp_path / "a.png"
    Image.new("RGB", (2, 2)).save(file)
    gateway = serve(guard(upstream))
    for place in (f"{upstream.url}/a.png", str(file), file.as_uri()):
        for part in (
            image(place),
            {"type": "image", "path": place},
            {"type": "video_url", "video_url": {"url": place}},
            {"type": "file", "file": {"file_data": place}},
            {"type": "input_audio", "input_audio": {"data": place}},
            {"type": "file", "file": {"file_id": "f", "file_url": place}},
            {**image(PIXEL), "path": place},
        ):
            assert gateway.chat(messages=[*saying(part), *QUESTION]).status_code == 400, part
    assert upstream.requests == []


BAD_FIELDS = [
    ({"messages": [{"role": "user", "content": " "}]}, "the question is empty"),
    ({"messages": []}, "no question"),
    ({"messages": "Hello"}, "messages: input should be a valid list"),
    ({"messages": [{"role": "usr", "content": "Hi"}]}, 'Did you mean "user"'),
    ({"messages": [{"role": "user", "content": "x" * 501}]}, "limits.prompt_chars"),
    ({"messages": saying(image("data:image/png;base64,AAAA"))}, "image 1 is broken"),
    ({"messages": saying(image(PIXEL + "A" * 2000))}, "image"),
    ({"n": 2}, "one whole answer"),
    ({"stream": "yes"}, "stream: input should be a valid boolean"),
    ({"temperature": float("nan")}, "NaN is not a finite number"),
    ({"functions": [{"name": "f"}]}, "Send tools"),
    ({"guardrail": {"tag": {}}}, 'Did you mean "tags"'),
    ({"guardrail": {"reword": "absent"}}, "reword"),
]
BAD_BODIES = [
    (b"", "not valid JSON"),
    (b'{"messages": [', "not valid JSON"),
    (b"\xff\xfe\xfd", "not valid JSON"),
    (b'{"temperature": 1e999}', "not a finite number"),
    (b"[]", "a JSON object"),
    (b"{}", "messages: field required"),
    (b"[" * 10_000, "nested"),
    (b'{"a":' * 400 + b"1" + b"}" * 400, "nested"),
]


def test_bad_input_gets_its_cause_and_makes_no_call(serve, upstream):
    gateway = serve(guard(upstream, limits={"prompt_chars": 500, "image_bytes": 1000}))
    cases = [(gateway.chat(**fields), cause) for fields, cause in BAD_FIELDS] + [
        (gateway.http.post("/v1/chat/completions", content=body, headers=JSON), cause)
        for body, cause in BAD_BODIES
    ]
    for response, cause in cases:
        assert response.status_code == 400, cause
        assert cause in response.json()["error"]["message"]
    assert upstream.requests == []


GERMAN = json.dumps({"messages": [{"role": "user", "content": "Größe?"}]}, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_body_is_utf_8_with_or_without_a_byte_order_mark(encoding):
    assert ChatBody.read(GERMAN.encode(encoding)).request().prompt == "Größe?"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_body_in_another_encoding_is_refused_with_the_one_to_use(encoding):
    with pytest.raises(InputError, match="not valid JSON in UTF-8"):
        ChatBody.read(GERMAN.encode(encoding))


@pytest.mark.parametrize("stream", [False, True])
def test_nul_and_lone_surrogates_are_answered_and_stored(serve, upstream, stream):
    odd = "a\x00b\ud800"
    upstream.reply = lambda body: f"Paris {odd}"
    bot = guard(upstream)
    response = serve(bot).chat(
        messages=[{"role": "user", "content": f"What is {odd}?"}],
        user=odd,
        stream=stream,
        guardrail={"tags": {odd: odd}},
        **{odd: odd},
    )
    assert response.headers["x-guardrail-action"] == "allow"
    assert bot.audit.get(response.headers["x-guardrail-decision"])


def test_unknown_route_and_method_get_openai_errors(serve, upstream):
    http = serve(guard(upstream)).http
    assert http.post("/v1/files", json={}).json()["error"]["code"] == "not_found"
    assert http.get("/v1/chat/completions").json()["error"]["code"] == "method_not_allowed"


PART_WORDS = ("role", "content", "type", "text", "image_url", "url", "file", "file_data", "user")
BODY_WORDS = ("model", "messages", "stream", "guardrail", "tags", "reword", "question", "n")
WORDS = st.sampled_from(PART_WORDS + BODY_WORDS)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=10,
)
FIELDS = st.dictionaries(WORDS, VALUES, max_size=2)


@given(st.sampled_from([ChatBody, CheckBody]), FIELDS, FIELDS, FIELDS)
def test_any_body_is_read_or_refused_as_input(kind, top, message, part):
    content = [{"type": "text", "text": "Why?", **part}]
    body = {"messages": [{"role": "user", "content": content, **message}], "answer": "a", **top}
    try:
        request = kind.read(json.dumps(body).encode()).request()
        request.check(1000, 1000)
    except InputError as error:
        assert str(error)
    else:
        assert request.question.strip()
