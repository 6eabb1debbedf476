"""Tool calls through the `openai` client: forced on any model, or parsed from its own format."""

import json

import openai
import pytest

from server import rigs
from server.rigs import NAME
from server.test_chat import Place, Trip

QUESTION = [{"role": "user", "content": "go"}]
TOOLS = [openai.pydantic_function_tool(Trip), openai.pydantic_function_tool(Place)]
CALLS = [("Place", {"city": "Köln"}), ("Trip", {"to": {"city": "Oslo"}, "by_air": True})]


def as_qwen_writes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def whole_and_streamed(server, messages=QUESTION, **options):
    """The choices of one request, as a reply has them and as the client gathers a stream's."""
    request = {"model": NAME, "messages": messages, "tools": TOOLS, "seed": 0, **options}
    completions = server.openai.chat.completions
    with completions.stream(**request) as stream:
        return [completions.parse(**request).choices, stream.get_final_completion().choices]


def calls_of(choice):
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the engine is given."""
    found, astream = [], rigs.Engine.astream

    def recorded(self, requests, **options):
        found.extend(self.tokenizer.decode(request["prompt"]) for request in requests)
        return astream(self, requests, **options)

    monkeypatch.setattr(rigs.Engine, "astream", recorded)
    return found


@pytest.fixture(scope="module")
def caller():
    """A model that says a sentence and makes CALLS, or after the opening "!\\n" a broken call."""
    first, second = (as_qwen_writes(*call) for call in CALLS)
    good = ["\n", "Let me see.", first[:5], first[5:30], first[30:] + second]
    bad = ["<tool_call>{no", " json}</tool_call>"]
    tokenizer = rigs.byte_tokenizer(rigs.TOOL_TEMPLATE)
    tokenizer.add_tokens(["!\n", *good[1:], *bad])
    tokenizer.chat_template += "{{ opening or '' }}"
    end = tokenizer.eos_token
    model = rigs.scripted_decoder(tokenizer, [*good, end, "!\n", *bad, end])
    with rigs.live(rigs.generation_service(model, tokenizer)) as client:
        yield client


@pytest.mark.parametrize(
    ("tool_choice", "kinds"),
    [("required", {Trip, Place}), ({"type": "function", "function": {"name": "Trip"}}, {Trip})],
)
def test_a_call_is_forced_on_a_model_that_knows_no_tools(server, tool_choice, kinds):
    whole, streamed = whole_and_streamed(server, tool_choice=tool_choice, n=16)
    assert [*map(calls_of, whole)] == [*map(calls_of, streamed)]
    assert {choice.finish_reason for choice in whole + streamed} == {"tool_calls"}
    assert {choice.message.content for choice in whole} == {None}
    assert {type(c.message.tool_calls[0].function.parsed_arguments) for c in whole} == kinds


def test_a_forced_call_that_is_cut_short_is_no_call(server):
    body = {"messages": QUESTION, "tools": TOOLS, "tool_choice": "required", "max_tokens": 4}
    [choice] = server.json("/v1/chat/completions", body)["choices"]
    assert (choice["finish_reason"], "tool_calls" in choice["message"]) == ("length", False)
    assert choice["message"]["content"].startswith("{")


def test_auto_is_refused_by_name_without_a_parser(server):
    with pytest.raises(openai.BadRequestError, match="no parser") as refusal:
        whole_and_streamed(server)
    assert refusal.value.param == "tool_choice"


def test_auto_reads_the_model_s_own_calls(caller):
    for [choice] in whole_and_streamed(caller, temperature=0):
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert calls_of(choice) == CALLS
    for [choice] in whole_and_streamed(caller, temperature=0, parallel_tool_calls=False):
        assert calls_of(choice) == CALLS[:1]


def test_text_that_is_no_call_stays_content(caller):
    broken = {"chat_template_kwargs": {"opening": "!\n"}}
    for [choice] in whole_and_streamed(caller, temperature=0, extra_body=broken):
        assert (calls_of(choice), choice.finish_reason) == ([], "stop")
        assert choice.message.content == "<tool_call>{no json}</tool_call>"
    for [choice] in whole_and_streamed(caller, temperature=0, tool_choice="none"):
        assert (calls_of(choice), choice.message.content.count("<tool_call>")) == ([], 2)


def test_the_model_sees_tools_calls_and_results(server, caller, prompts):
    [[choice], _] = whole_and_streamed(caller, temperature=0)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"{call.function.name} is booked"}
        for call in choice.message.tool_calls
    ]
    request = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 1}
    for client in (caller, server):  # the second's template would drop them all, or raise
        history = [*QUESTION, choice.message, *results]
        client.openai.chat.completions.create(model=NAME, messages=history, **request)
        for words in ('"parameters"', '"arguments": {"city": "Köln"}', "Trip is booked"):
            assert words in prompts[-1]
