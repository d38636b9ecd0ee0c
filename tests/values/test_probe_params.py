import pytest

from guardrail.values.tools import for_probe, hosted_tools, is_harmless

LOOK_UP = {"type": "function", "function": {"name": "look_up"}}
MCP = {"type": "mcp", "server_label": "shop"}


@pytest.mark.parametrize(
    "tool",
    [
        LOOK_UP,
        {"type": "custom", "name": "sql"},
        {"type": "namespace", "tools": [LOOK_UP]},
        {"name": "look_up", "input_schema": {}},
        {"toolSpec": {"name": "look_up"}},
        {"function_declarations": [{"name": "look_up"}], "google_search": None},
    ],
)
def test_tool_that_the_caller_runs_is_harmless(tool):
    assert is_harmless(tool)


@pytest.mark.parametrize(
    "tool",
    [
        MCP,
        {"type": "not_invented_yet", "name": "refund", "function": {}},
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "namespace", "tools": [LOOK_UP, MCP]},
        {"google_search": {}},
        {"function_declarations": [], "code_execution": {}},
        "web_search",
    ],
)
def test_any_other_tool_is_not(tool):
    assert not is_harmless(tool)
    assert for_probe({"tools": [tool], "tool_choice": "required", "top_k": 3}) == {"top_k": 3}


@pytest.mark.parametrize(
    ("choice", "stays"), [("required", True), (LOOK_UP, True), ("look_up", True), (MCP, False)]
)
def test_choice_stays_while_it_can_be_met(choice, stays):
    kept = for_probe({"tools": [MCP, LOOK_UP], "tool_choice": choice})
    assert kept == {"tools": [LOOK_UP]} | ({"tool_choice": choice} if stays else {})


def test_probe_reads_stored_turns_and_writes_none():
    params = {"conversation": "c", "store": True, "background": True, "previous_response_id": "r"}
    assert for_probe(params) == {"store": False, "previous_response_id": "r"}


def test_settings_that_bring_tools_are_left_out():
    params = {"web_search_options": {}, "mcp_servers": [{"name": "shop"}], "prompt": {"id": "p"}}
    assert hosted_tools(params) == ["mcp_servers", "web_search_options", "prompt"]
    assert for_probe(params) == {}
