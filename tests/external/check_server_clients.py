"""OpenAI's and Anthropic's own Python clients against the server."""

import json

import anthropic
import openai
from serving import FORCED, SCHEMA, TOOLS, Server, run, story, user

ASK = [user("Tell me a story.")]
THINKS = {"enable_thinking": True}


def raises(kind, words, call, **arguments):
    try:
        call(**arguments)
    except kind as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"no {kind.__name__}")


def fits(arguments):
    return arguments["place"] in ("wood", "castle") and isinstance(arguments["far"], bool)


def test_openai():
    with Server("--api-key", "k", "-a", "tales", "--keep-alive", 0.001) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="k", max_retries=0)
        create, usual = client.chat.completions.create, {"model": "any", "max_tokens": 200}
        assert [(m.id, m.context_length) for m in client.models.list()] == [("tales", 32768)]

        def both(**fields):
            """The whole reply, once the streamed one has proved the same."""
            fields = {**usual, **fields}
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(**fields, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            whole, joined = create(**fields), state.current_completion_snapshot

            def gist(reply):
                choice = reply.choices[0]
                calls = [c.function for c in choice.message.tool_calls or []]
                return (
                    (choice.finish_reason, choice.message.content or ""),
                    getattr(choice.message, "reasoning_content", None),
                    [(c.name, c.arguments) for c in calls],
                    (reply.usage.prompt_tokens, reply.usage.completion_tokens),
                )

            assert gist(whole) == gist(joined), (whole, joined)
            return whole.choices[0]

        plain = both(messages=[user(story(0, 3000))], max_tokens=30)
        assert plain.finish_reason == "length" and len(plain.message.content.split()) > 10
        word = plain.message.content[20:31]
        cut = both(messages=[user(story(0, 3000))], stop=["never said", word])
        assert cut.finish_reason == "stop"
        assert cut.message.content == plain.message.content.split(word)[0]
        assert both(messages=ASK, extra_body=THINKS, max_tokens=9).message.reasoning_content

        called = both(messages=ASK, **FORCED)
        (call,) = called.message.tool_calls
        assert called.finish_reason == "tool_calls" and call.function.name == "go"
        assert fits(json.loads(call.function.arguments))
        result = {"role": "tool", "tool_call_id": call.id, "content": "The gate was shut."}
        assert both(messages=[*ASK, called.message, result], tools=TOOLS).message.content
        assert both(messages=ASK, **FORCED, max_tokens=30).finish_reason == "length"

        shape = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
        assert fits(json.loads(both(messages=ASK, response_format=shape).message.content))

        raw = {"model": "any", "prompt": "Once upon", "max_tokens": 20}
        parts = [c.choices[0].text for c in client.completions.create(**raw, stream=True)]
        assert "".join(parts) == client.completions.create(**raw).choices[0].text
        assert "".join(parts).startswith(" a time")

        long = [user(story(0, 200000))]
        error = raises(openai.BadRequestError, "too long", create, messages=long, **usual)
        assert error.code == "context_length_exceeded"
        stranger = client.with_options(api_key="kk").models.list
        raises(openai.AuthenticationError, "API key", stranger)


def test_anthropic():
    with Server("--api-key", "k", "--keep-alive", 0.001) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0)
        usual = {"model": "any", "max_tokens": 200}
        tools = [{"name": "go", "input_schema": SCHEMA}]

        def both(**fields):
            with client.messages.stream(**{**usual, **fields}) as stream:
                joined = stream.get_final_message()
            whole = client.messages.create(**{**usual, **fields})

            def gist(reply):
                keys = ("text", "thinking", "name", "input")
                blocks = [[getattr(b, key, None) for key in keys] for b in reply.content]
                size = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
                ending = reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens
                return [b for b in blocks if any(b)], size, ending

            assert gist(whole) == gist(joined), (whole, joined)
            assert all(b.signature for b in whole.content + joined.content if b.type == "thinking")
            return whole

        asked = {"messages": [user(story(0, 3000))], "system": [{"type": "text", "text": "Hush."}]}
        plain = both(**asked, max_tokens=30)
        text, usage = plain.content[0].text, plain.usage
        assert plain.stop_reason == "max_tokens" and len(text.split()) > 10
        assert usage.cache_read_input_tokens > 500 and usage.input_tokens <= 16
        count = client.beta.messages.count_tokens(model="any", **asked).input_tokens
        assert count == usage.input_tokens + usage.cache_read_input_tokens
        cut = both(**asked, stop_sequences=[text[20:31]])
        assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", text[20:31])
        thought = both(messages=ASK, thinking={"type": "adaptive"}, max_tokens=9)
        assert thought.content[0].thinking
        begun = [*ASK, {"role": "assistant", "content": "Once upon"}]
        assert both(messages=begun).content[0].text.strip().startswith("a time")

        called = both(messages=ASK, tools=tools, tool_choice={"type": "tool", "name": "go"})
        (call,) = called.content
        assert called.stop_reason == "tool_use" and call.name == "go" and fits(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "The gate was shut."}
        history = [*ASK, {"role": "assistant", "content": called.content}, user([result])]
        assert both(messages=history, tools=tools).content[0].text

        shape = {"format": {"type": "json_schema", "schema": SCHEMA}}
        assert fits(json.loads(both(messages=ASK, output_config=shape).content[0].text))

        create, long = client.messages.create, [user(story(0, 200000))]
        error = raises(
            anthropic.BadRequestError, "tokens > 32767 max", create, messages=long, **usual
        )
        assert error.body["error"]["type"] == "invalid_request_error"


run(globals())
