"""Logprobs as OpenAI's own client reads them, against the logits of `infer logits`."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
from scripted import call, say, scripted_server
from serving import INFER, MODEL, SCHEMA, TOOLS, Server, run, story, user, worker

ASK = [user("Tell me a story.")]
REPEATS = [user("One day the cat sat on the mat. " * 20)]
SHAPE = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}


def connect(server):
    """With strict validation, the client refuses a response that does not fit its types."""
    return openai.OpenAI(
        base_url=server.url + "/v1", api_key="k", max_retries=0, _strict_response_validation=True
    )


def reference(tokens):
    """The log-softmax after each of the tokens."""
    with tempfile.TemporaryDirectory() as folder:
        ids, logits = Path(folder, "ids"), Path(folder, "logits")
        ids.write_text(str(tokens))
        flags = ["--tokens", ids, "-o", logits, "-t", "1", "--device", "cpu"]
        subprocess.run([INFER, "logits", "-m", MODEL, *flags], check=True, capture_output=True)
        rows = np.fromfile(logits, "<f4").reshape(len(tokens), -1).astype(np.float64)
    return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)


def check_scores(server, prompt, entries, n_top, tolerance=1e-5):
    """The entries must be those of the reply's first tokens."""
    tokens = server.ask("/tokenize", {"content": prompt, "add_special": True})[1]["tokens"]
    rows = reference(tokens + [entry["id"] for entry in entries])[len(tokens) - 1 : -1]
    assert entries
    for entry, row in zip(entries, rows, strict=True):
        top = entry["top_logprobs"]
        got = [token["logprob"] for token in (entry, *top)]
        assert np.allclose(got, [row[token["id"]] for token in (entry, *top)], 0, tolerance), entry
        assert np.allclose(got[1:], np.sort(row)[::-1][:n_top], 0, tolerance), entry


def prompt_of(server, messages, **fields):
    return server.ask("/apply-template", {"messages": messages, **fields})[1]["prompt"]


def spelled(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")


def chat(client, messages, **fields):
    """The whole reply, once the streamed one has proved to have the same logprobs."""
    usual = {"model": "any", "max_tokens": 40, "logprobs": True, "top_logprobs": 3}
    fields = {"messages": messages, **usual, **fields}
    whole = client.chat.completions.create(**fields).model_dump()
    streamed = {"content": [], "reasoning_content": []}
    for chunk in client.chat.completions.create(**fields, stream=True):
        (choice,) = chunk.model_dump()["choices"]
        for key, entries in streamed.items():
            new = (choice["logprobs"] or {}).get(key, [])
            assert choice["delta"].get(key) or not new, choice
            entries.extend(new)
    (choice,) = whole["choices"]
    assert choice["logprobs"] == streamed | {"refusal": None}, (whole, streamed)
    return choice["message"], choice["logprobs"], whole


def test_chat():
    steered = {"temperature": 1.5, "seed": 3, "presence_penalty": 1, "logit_bias": {"300": 4}}
    cases = [
        (ASK, {}),
        (REPEATS, {"max_tokens": 120}),
        (ASK, steered | {"top_logprobs": 20}),
        ([user(story(0, 900))], {"response_format": SHAPE, "max_tokens": 200, "top_logprobs": 0}),
    ]
    with Server("-np", 3, "-c", 4096, "--device", "cpu", "--spec-draft-n-max", 4) as server:
        client = connect(server)
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda case: chat(client, case[0], **case[1]), cases))
        for (messages, fields), (message, logprobs, _) in zip(cases, answers, strict=True):
            entries, prompt = logprobs["content"], prompt_of(server, messages)
            assert spelled(entries) == message["content"]
            check_scores(server, prompt, entries, fields.get("top_logprobs", 3))
            plain = server.chat(messages, **{"max_tokens": 40, **fields, "top_logprobs": None})
            assert plain["choices"][0]["logprobs"] is None
            assert plain["choices"][0]["message"]["content"] == message["content"]
        assert answers[1][2]["timings"]["draft_n_accepted"] > 0
        assert any(e["id"] != e["top_logprobs"][0]["id"] for e in answers[2][1]["content"])

        # A token that a stop string cuts has an entry, and one that is all within it has none.
        entries = answers[0][1]["content"]
        at = next(i for i in range(5, 30) if len(entries[i]["bytes"]) > 2)
        stop = spelled(entries[at : at + 4])
        assert chat(client, ASK, stop=stop)[1]["content"] == entries[:at]
        assert chat(client, ASK, stop=stop[1:])[1]["content"] == entries[: at + 1]
        assert chat(client, ASK, stop=stop + "never")[1]["content"] == entries

        thinking = {"enable_thinking": True, "reasoning_budget": 8}
        message, logprobs, _ = chat(client, ASK, extra_body=thinking)
        for key in ("reasoning_content", "content"):
            assert message[key] and spelled(logprobs[key]) == message[key], (message, logprobs)
        check_scores(server, prompt_of(server, ASK, **thinking), logprobs["reasoning_content"], 3)


def test_tensor_split():
    """Its ranks usually send only their likeliest logits. Sums there differ by rounding."""
    flags = ["--split-mode", "tensor", "-c", 512, "--device", "cpu"]
    with worker() as other, Server("--rpc", other.address, *flags) as server:
        entries = chat(connect(server), ASK, top_logprobs=20)[1]["content"]
        check_scores(server, prompt_of(server, ASK), entries, 20, tolerance=0.2)


def test_completions():
    prompt = "Once upon a time"
    with Server("-c", 512, "--device", "cpu") as server:
        client = connect(server)
        fields = {"model": "any", "prompt": prompt, "max_tokens": 30, "temperature": 2, "seed": 1}
        (choice,) = client.completions.create(**fields, logprobs=2).choices
        scores = choice.logprobs.model_dump()
        entries = scores["content"]
        check_scores(server, prompt, entries, 2)
        assert "".join(scores["tokens"]) == choice.text and len(entries) == 30
        assert scores["token_logprobs"] == [entry["logprob"] for entry in entries]
        assert scores["text_offset"] == [len(spelled(entries[:i])) for i in range(30)]
        tops = [{t["token"]: t["logprob"] for t in (*e["top_logprobs"], e)} for e in entries]
        assert scores["top_logprobs"] == tops and {*map(len, tops)} == {2, 3}

        loose = openai.OpenAI(base_url=server.url + "/v1", api_key="k", max_retries=0)
        chunks = loose.completions.create(**fields, extra_body={"n_probs": 2}, stream=True)
        parts = [c.choices[0].logprobs.model_dump() for c in chunks if c.choices[0].logprobs]
        assert {key: sum((part[key] for part in parts), []) for key in scores} == scores

        # Tokens without text of their own have entries too.
        end = server.ask("/props")[1]["eos_token"]
        for text, token in [(end, end), ("🦙", "bytes:\\xf0")]:
            forced = {server.ask("/tokenize", {"content": text})[1]["tokens"][0]: 100}
            fields |= {"max_tokens": 1, "logit_bias": forced, "logprobs": 0}
            assert client.completions.create(**fields).choices[0].logprobs.tokens == [token]


def test_markers_calls_and_responses():
    """The scripted model's tokens have 12 characters, so they straddle the markers."""
    said = "A tale of <tool_ and of the café, told at some length."
    replies = [say(said, "Think this well over first."), call("go", place="wood", far=True)]
    with scripted_server(replies) as server:
        client = connect(server)
        message, logprobs, _ = chat(client, ASK, tools=TOOLS)
        tokens = {key: [entry["token"] for entry in logprobs[key] or []] for key in logprobs}
        pieces = [replies[0][at : at + 12] for at in range(0, len(replies[0]), 12)]
        assert message["content"] == said
        assert (tokens["reasoning_content"], tokens["content"]) == (pieces[:3], pieces[3:])
        history = [*ASK, {"role": "assistant", "content": said}, user("Go.")]
        message, called, _ = chat(client, history, tools=TOOLS)
        assert message["tool_calls"] and called["reasoning_content"] and called["content"] == []

        fields = {"model": "any", "input": ASK, "include": ["message.output_text.logprobs"]}
        whole = client.responses.create(**fields, top_logprobs=3).output[1].content[0]
        assert whole.model_dump()["logprobs"] == logprobs["content"]
        stream = [e.model_dump() for e in client.responses.create(**fields, stream=True)]
        of_text = [e["logprobs"] for e in stream if e["type"].startswith("response.output_text")]
        expected = [entry | {"top_logprobs": []} for entry in logprobs["content"]]
        assert sum(of_text[:-1], []) == of_text[-1] == expected
        assert stream[-1]["response"]["output"][1]["content"][0]["logprobs"] == expected


if __name__ == "__main__":
    run(globals())
