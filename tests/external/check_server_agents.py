"""What agents send, in requests of our own, against a scripted hybrid model."""

import base64
import json
import subprocess
import tempfile
from pathlib import Path

import anthropic
import openai
from scripted import call, check_only_news_is_read, say, scripted_server
from serving import CHAT, INFER, MESSAGES, MODEL, RESPONSES, TEXT, Server, events, run, story, user


def schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def function(name, **properties):
    return {"type": "function", "name": name, "parameters": schema(**properties)}


STRING = {"type": "string"}
SHELL = function("shell", command=STRING)
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "x"}}
FILES = {"type": "namespace", "name": "mcp__files", "tools": [function("read", path=STRING)]}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}


def streamed(server, path, body):
    with server.open(path, {**body, "stream": True}) as response:
        assert response.status == 200, response.read()
        return list(events(response))


def without_ids(items):
    return [{key: v for key, v in item.items() if not key.endswith("id")} for item in items]


def test_a_task_as_codex_does_it():
    replies = [call("shell", command=f"echo {n}") for n in range(7)]
    replies[2:2] = [call("patch", input='a "b"\nc'), call("mcp__files__read", path="a.png")]
    replies += [call("late", path="b"), say("Done.")]
    tools = [SHELL, {"type": "web_search"}, PATCH, FILES]
    items, made = [{"role": "developer", "content": "Be brief."}, user(story(0, 900))], []
    with scripted_server(replies) as server:
        for turn in range(len(replies)):
            body = {"instructions": story(900, 3000), "input": items, "tools": tools}
            stream = streamed(server, RESPONSES, {**body, "reasoning": {"effort": "high"}})
            assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
            done = [e["item"] for e in stream if e["type"] == "response.output_item.done"]
            assert stream[-1]["type"] == "response.completed"
            assert stream[-1]["response"]["output"] == done and done[0]["type"] == "reasoning"
            made.append(done[-1])
            result = {"type": done[-1]["type"] + "_output", "call_id": done[-1].get("call_id")}
            output = [{"type": "input_image"}] if turn == 3 else story(100 * turn, 200)
            items += [*done, {**result, "output": output}]
            if turn == 5:
                items += [{"role": "developer", "content": "Hurry."}]
                items += [{"type": "additional_tools", "tools": [function("late", path=STRING)]}]
        check_only_news_is_read(server, len(replies))
    assert (made[2]["type"], made[2]["input"]) == ("custom_tool_call", 'a "b"\nc')
    assert (made[3]["namespace"], made[3]["name"]) == ("mcp__files", "read")
    assert json.loads(made[-2]["arguments"]) == {"path": "b"}
    assert made[-1]["content"][0]["text"] == "Done."


def test_a_task_as_claude_code_does_it():
    def tool(name, **more):
        return {"name": name, "input_schema": schema(path=STRING), **more}

    replies = [call("read", path=str(n)) for n in range(8)]
    replies[3:3] = [call("search", path="zip"), call("zip", path="7")]
    results = {1: [PICTURE], 3: [{"type": "tool_reference", "tool_name": "zip"}]}
    results[5] = [{"type": "document", "source": {"type": "text", "data": story(0, 300)}}]
    tools, messages, made = [tool("read"), tool("search")], [user(story(0, 900))], []
    with scripted_server([*replies, say("Done.")]) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        for turn in range(len(replies) + 1):
            system = f"x-anthropic-billing-header: cch={turn};\n" + story(900, 3000)
            asked = {"system": system, "messages": messages, "tools": tools, "max_tokens": 999}
            asked |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
            with client.messages.stream(model="local", **asked) as stream:
                reply = stream.get_final_message().content
            made.append(reply[-1])
            result = {"type": "tool_result", "content": results.get(turn, story(100 * turn, 200))}
            result["tool_use_id"] = getattr(reply[-1], "id", "")
            messages += [{"role": "assistant", "content": reply}, user([result])]
            if turn == 3:
                tools.insert(0, tool("zip", defer_loading=True))
        check_only_news_is_read(server, len(replies) + 1)
    assert (made[4].name, made[4].input, made[-1].text) == ("zip", {"path": "7"}, "Done.")


def test_responses_with_the_official_client():
    replies = [say("Let me see.\n" + call("shell", command="ls").split("\n\n")[1], "Hm.")]
    with scripted_server(replies, "--keep-alive", 0.001) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
        asked = {"model": "any", "input": story(0, 3000), "tools": [SHELL]}
        with client.responses.stream(**asked) as stream:
            deltas = [event.delta for event in stream if event.type.endswith(".delta")]
            joined = stream.get_final_response()
        assert "".join(deltas) == 'Hm.Let me see.{"command":"ls"}'
        status, whole = server.ask(RESPONSES, asked)
        openai.types.responses.Response.model_validate(whole)
        assert [item["type"] for item in whole["output"]] == [item.type for item in joined.output]
        last = streamed(server, RESPONSES, asked)[-1]["response"]
        assert status == 200 and without_ids(last["output"]) == without_ids(whole["output"])
        usage = whole["usage"]
        assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
        assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
        assert usage["input_tokens_details"]["cached_tokens"] > 500

        cut = streamed(
            server, RESPONSES, {**asked, "max_output_tokens": usage["output_tokens"] - 4}
        )
        assert cut[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
        assert cut[-1]["response"]["output"][-1]["status"] == "incomplete"
        done = [e["item"]["type"] for e in cut if e["type"] == "response.output_item.done"]
        assert done == ["reasoning", "message"], "a call that is cut off must not be run"


def test_responses_at_a_full_context():
    with Server("-c", 256) as server:
        asked = {"input": story(0, 3000)}
        created, failed = streamed(server, RESPONSES, asked)
        assert (created["type"], failed["type"]) == ("response.created", "response.failed")
        assert failed["response"]["error"]["code"] == "context_length_exceeded"
        status, reply = server.ask(RESPONSES, asked)
        assert status == 400 and reply["error"]["code"] == "context_length_exceeded"


def test_a_strict_tool():
    """The model would write 7, and may only if the tool is not strict."""
    dice = function("roll", sides={"type": "integer", "minimum": 1, "maximum": 6})
    with scripted_server([call("roll", sides=7)], "-n", 200) as server:
        for is_strict in (False, True):
            asked = {"input": "Roll.", "tools": [{**dice, "strict": is_strict}]}
            made = server.ask(RESPONSES, asked)[1]["output"][-1]
            assert made["status"] == "completed", made
            assert (json.loads(made["arguments"])["sides"] == 7) != is_strict, made


def test_reasoning_budgets():
    """The bundled model never closes a thought itself."""
    asked = {"messages": [user("Hi")], "max_tokens": 60, "ignore_eos": True}
    flags = (
        "--reasoning",
        "on",
        "--reasoning-budget",
        20,
        "--reasoning-budget-message",
        " Enough.",
    )
    with Server(*flags) as server:

        def thought_of(**fields):
            message = server.chat(**asked, **fields)["choices"][0]["message"]
            assert message["content"]
            return message.get("reasoning_content", "")

        longest = thought_of()
        assert longest.endswith(" Enough.") and 10 < len(longest.split()) <= 21
        assert thought_of(thinking={"type": "enabled", "budget_tokens": 31999}) == longest
        short = thought_of(thinking={"type": "enabled", "budget_tokens": 5})
        assert len(short.split()) <= 6 and longest.startswith(short.removesuffix(" Enough."))
        assert thought_of(reasoning_budget=0) == ""
        shape = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
        reply = server.chat([user("Hi")], max_tokens=90, response_format=shape)
        assert json.loads(reply["choices"][0]["message"]["content"]) in ("yes", "no")

    template = ["--chat-template-file", "tests/fixtures/tools.jinja"]
    command = [INFER, "run", "-m", MODEL, "-p", "Hi", "-n", "60", "--temp", "0", "--ignore-eos"]
    result = subprocess.run([*command, *template, *map(str, flags)], capture_output=True, text=True)
    thought, answer = result.stdout.split(" Enough.\n</think>\n\n")
    assert thought.startswith("<think>\n") and 10 < len(thought.split()) <= 21 and answer, result


def test_progress():
    with Server("-b", 64) as server:
        for number, path in enumerate((CHAT, MESSAGES, RESPONSES, TEXT)):
            text = story(5000 * number, 3000)
            fields = {RESPONSES: {"input": text}, TEXT: {"prompt": text}}
            asked = fields.get(path, {"messages": [user(text)]})
            asked |= {"max_tokens": 1, "max_output_tokens": 1}
            for is_cached in (False, True):
                stream = streamed(server, path, {**asked, "return_progress": True})
                reports = [e["prompt_progress"] for e in stream if "prompt_progress" in e]
                read = [report["processed"] for report in reports]
                assert read == sorted(set(read)) and read[-1] == reports[0]["total"], reports
                assert (reports[0]["cache"] > 500) == is_cached, reports
            assert not any("prompt_progress" in event for event in streamed(server, path, asked))
        long = {"messages": [user(story(0, 30000))], "stream": True, "return_progress": True}
        with server.open(CHAT, long) as response:
            reports = (e["prompt_progress"] for e in events(response) if "prompt_progress" in e)
            assert any(0 < report["processed"] < report["total"] for report in reports)


def test_filling_the_cache():
    with Server() as server:
        asked = {"messages": [user(story(0, 3000))], "max_tokens": 0}
        status, reply = server.ask(MESSAGES, asked)
        assert (status, reply["content"], reply["stop_reason"]) == (200, [], "max_tokens")
        assert server.ask(MESSAGES, {**asked, "max_tokens": 1})[1]["usage"]["input_tokens"] <= 16


def test_one_model():
    with Server("-a", "tales/small") as server:
        listed = server.ask("/v1/models")[1]["data"][0]
        assert server.ask("/v1/models/tales/small") == (200, listed)
        assert anthropic.types.ModelInfo.model_validate(listed).max_input_tokens == 32768
        assert openai.types.Model.model_validate(listed).id == "tales/small"


def test_a_file_of_text():
    data = "data:text/plain;base64," + base64.b64encode(story(0, 3000).encode()).decode()
    with Server() as server:
        part = {"type": "input_file", "file_data": data}
        reply = server.ask(RESPONSES, {"input": [user([part])], "max_output_tokens": 1})[1]
        assert reply["usage"]["input_tokens"] > 500


def test_setup():
    """Each command is run by a shell, with a stand-in that shows what the agent would get."""
    stand_in = '#!/bin/sh\nenv\necho "$@"\nfor last; do :; done\n[ ! -f "$last" ] || cat "$last"\n'
    with Server("--api-key", "k", "-c", 4000) as server, tempfile.TemporaryDirectory() as folder:
        assert f"curl {server.url}/setup" in server.log() and server.ask("/setup")[0] == 401
        given = {}
        for agent in ("codex", "claude", "opencode", "aider"):
            Path(folder, agent).write_text(stand_in)
            Path(folder, agent).chmod(0o755)
            with server.open(f"/setup/{agent}", headers={"x-api-key": "k"}) as response:
                command = response.read()
            variables = {"PATH": f"{folder}:/usr/bin:/bin", "INFER_API_KEY": "k", "TMPDIR": folder}
            given[agent] = subprocess.check_output(["sh", "-c", command], env=variables, text=True)
            assert server.url in given[agent], given[agent]
        assert server.ask("/setup/emacs", headers={"x-api-key": "k"})[0] == 404
    assert "model_context_window=4000" in given["codex"]
    assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS=4000\n" in given["claude"]
    assert "ANTHROPIC_MODEL=local\n" in given["claude"] and "AUTH_TOKEN=k\n" in given["claude"]

    def json_after(words, text):
        return json.JSONDecoder().raw_decode(text, text.index(words) + len(words))[0]

    provider = json_after("OPENCODE_CONFIG_CONTENT=", given["opencode"])["provider"]["infer"]
    assert provider["models"]["local"]["limit"] == {"context": 4000, "output": 1000}
    assert json_after('{"openai/local": ', given["aider"])["max_input_tokens"] == 3000


run(globals())
