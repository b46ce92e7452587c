"""A real model calls a tool and answers from its result, on each API, with thinking on and off.

    MODEL=SmolLM3-3B.gguf python tests/external/check_real_chat.py [TEST...]

It is not part of any suite, since it takes minutes and a model of 3 GB.
"""

import json
import os

import anthropic
import openai
from serving import Server, run, user

QUESTION = "What is the temperature in Oslo right now? Use the tool."
RESULT, FIGURE = '{"city": "Oslo", "celsius": 17}', "17"
TOOL = {
    "name": "get_temperature",
    "description": "Gives the current temperature in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
MAX_TOKENS = 800


def with_chat(url, thinks):
    """Each of these returns the reasoning of its replies, the call, and the answer."""
    client = openai.OpenAI(base_url=url + "/v1", api_key="none", timeout=3600)

    def ask(messages):
        tools, effort = [{"type": "function", "function": TOOL}], "low" if thinks else "none"
        fields = {"tools": tools, "reasoning_effort": effort, "max_tokens": MAX_TOKENS}
        return client.chat.completions.create(model="any", messages=messages, **fields).choices[0]

    first = ask([user(QUESTION)]).message
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([user(QUESTION), first, result]).message
    thought = "".join(getattr(m, "reasoning_content", "") for m in (first, second))
    return thought, (call.function.name, json.loads(call.function.arguments)), second.content


def with_responses(url, thinks):
    client = openai.OpenAI(base_url=url + "/v1", api_key="none", timeout=3600)

    def ask(items):
        tools, effort = [{"type": "function", **TOOL}], {"effort": "low" if thinks else "none"}
        fields = {"tools": tools, "reasoning": effort, "max_output_tokens": MAX_TOKENS}
        return client.responses.create(model="any", input=items, **fields)

    first = ask([user(QUESTION)]).output
    (call,) = [item for item in first if item.type == "function_call"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask([user(QUESTION), *first, result])
    thought = "".join(i.content[0].text for i in first + second.output if i.type == "reasoning")
    return thought, (call.name, json.loads(call.arguments)), second.output_text


def with_messages(url, thinks):
    client = anthropic.Anthropic(base_url=url, api_key="none", timeout=3600)

    def ask(messages):
        tool = {"name": TOOL["name"], "description": TOOL["description"]}
        fields = {"tools": [{**tool, "input_schema": TOOL["parameters"]}], "max_tokens": MAX_TOKENS}
        thinking = {"type": "adaptive" if thinks else "disabled"}
        return client.messages.create(model="any", messages=messages, thinking=thinking, **fields)

    first = ask([user(QUESTION)]).content
    (call,) = [block for block in first if block.type == "tool_use"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask([user(QUESTION), {"role": "assistant", "content": first}, user([result])]).content
    thought = "".join(block.thinking for block in first + second if block.type == "thinking")
    return thought, (call.name, call.input), "".join(b.text for b in second if b.type == "text")


def check_each_api(thinks):
    with Server("-c", 4096, model=os.environ["MODEL"], template=None) as server:
        for converse in (with_chat, with_responses, with_messages):
            thought, call, answer = converse(server.url, thinks)
            print(
                f"{converse.__name__}: {len(thought)} characters of reasoning; {call}; {answer!r}"
            )
            assert call == (TOOL["name"], {"city": "Oslo"}) and FIGURE in answer
            assert bool(thought.strip()) == thinks


def test_thinking_off():
    check_each_api(thinks=False)


def test_thinking_on():
    check_each_api(thinks=True)


run(globals())
