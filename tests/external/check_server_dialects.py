"""DeepSeek's and Inkling's replies through each API, against a scripted hybrid model.

A scripted reply spells its markers in ordinary tokens. For markers that are tokens, the model has
no script, and writes only what it is made to.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import anthropic
import openai
from scripted import check_only_news_is_read, scripted_server, write_model
from serving import FORCED, INFER, SCHEMA, TOOLS, run, story, user


class Family(NamedTuple):
    template: str
    call: str  # of `go`, with PLACE for its place
    answer: str
    markers: str


def tag(name, attributes, text):
    return f"<｜DSML｜{name}{attributes}>{text}</｜DSML｜{name}>"


def part(kind, text, name=""):
    return f"<|message_model|>{name}<|content_{kind}|>{text}<|end_message|>"


MEMBERS = tag("parameter", ' name="place" string="true"', "PLACE")
MEMBERS += tag("parameter", ' name="far" string="false"', "true")
DEEPSEEK = Family(
    "tests/fixtures/deepseek.jinja",
    "<think>Hm.</think>So:\n\n" + tag("tool_calls", "", tag("invoke", ' name="go"', MEMBERS)),
    "<think>Hm.</think>Done.",
    "<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜",
)
INKLING = Family(
    "tests/fixtures/inkling.jinja",
    part("thinking", "Hm.")
    + part("text", "So:")
    + part("invoke_tool_json", '{"name":"go","args":{"place":"PLACE","far":true}}', "go"),
    part("thinking", "Hm.") + part("text", "Done."),
    "<|message_user|> <|message_model|> <|content_thinking|> <|content_text|> "
    "<|content_invoke_tool_json|> <|end_message|>",
)
FAMILIES = DEEPSEEK, INKLING
PLACES = "wood", "castle", "wood"
EXPECTED = [("Hm.", "So:", {"place": place, "far": True}) for place in PLACES]
EXPECTED += [("Hm.", "Done.", None)]


def chat_turn(server, history):
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
    with client.chat.completions.stream(model="any", messages=history, tools=TOOLS) as stream:
        message = stream.get_final_completion().choices[0].message.model_dump(exclude_none=True)
    history.append(message)
    arguments = None
    for call in message.get("tool_calls", []):
        arguments = json.loads(call["function"]["arguments"])
        history.append({"role": "tool", "tool_call_id": call["id"], "content": story(0, 200)})
    return message["reasoning_content"], message["content"], arguments


def messages_turn(server, history):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    asked = {"messages": history, "tools": [{"name": "go", "input_schema": SCHEMA}]}
    with client.messages.stream(model="any", max_tokens=999, **asked) as stream:
        thought, text, *calls = stream.get_final_message().content
    history.append({"role": "assistant", "content": [thought, text, *calls]})
    for call in calls:
        history.append(user([{"type": "tool_result", "tool_use_id": call.id, "content": "Here."}]))
    return thought.thinking, text.text, calls[0].input if calls else None


def responses_turn(server, history):
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
    tools = [{"type": "function", "name": "go", "parameters": SCHEMA}]
    with client.responses.stream(model="any", input=history, tools=tools) as stream:
        thought, text, *calls = items = stream.get_final_response().output
    history += [item.model_dump(exclude_none=True) for item in items]
    for call in calls:
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": "Here."})
    arguments = json.loads(calls[0].arguments) if calls else None
    return thought.content[0].text, text.content[0].text, arguments


def test_a_task_through_each_api():
    for family in FAMILIES:
        replies = [family.call.replace("PLACE", place) for place in PLACES] + [family.answer]
        for turn in chat_turn, messages_turn, responses_turn:
            with scripted_server(replies, template=family.template) as server:
                history = [user(story(0, 900))]
                assert [turn(server, history) for _ in replies] == EXPECTED, history
                check_only_news_is_read(server, len(replies))


def test_a_strict_tool():
    for family in FAMILIES:
        with scripted_server([family.call.replace("PLACE", "sea")], template=family.template) as s:
            for is_strict in False, True:
                tools = [{"function": {**TOOLS[0]["function"], "strict": is_strict}}]
                message = s.chat([user("Go.")], tools=tools, max_tokens=400)["choices"][0][
                    "message"
                ]
                arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
                assert (arguments["place"] == "sea") != is_strict, message


def test_markers_that_are_tokens():
    shape = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    for family in FAMILIES:
        markers = family.markers.split()
        with scripted_server([], template=family.template, markers=markers) as server:
            asked = {"max_tokens": 600, "enable_thinking": True, "reasoning_budget": 3}
            message = server.chat([user("Go.")], **asked, **FORCED)["choices"][0]["message"]
            arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
            assert arguments.keys() == {"place", "far"} and not message["content"], message
            message = server.chat([user("So?")], **asked, response_format=shape)["choices"][0]
            assert json.loads(message["message"]["content"]) in ("yes", "no"), message

            def size_of(text):
                return server.chat([user(text)], max_tokens=1)["usage"]["prompt_tokens"]

            assert all(size_of(marker) > size_of("a") + 1 for marker in markers), "text stays text"


def test_chat_closes_a_message_once():
    """The model ends its reply with <|end_message|>, which the template would write again."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scripted.gguf")
        sizes = []
        for reply in "Done.", "Done.<|end_message|>":
            write_model(path, [reply] * 2, INKLING.template, ["<|end_message|>"])
            command = [INFER, "chat", "-m", path, "--temp", "0", "-t", "1", "-c", "999"]
            log = subprocess.run(command, input="Hi\nMore\n", capture_output=True, text=True).stderr
            sizes.append(int(log.split("context: ")[2].split()[0]))
        assert sizes[1] == sizes[0] + 1, sizes


run(globals())
