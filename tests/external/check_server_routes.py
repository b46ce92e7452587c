"""llama.cpp's small routes: what they say, who may ask, and that they do not wait for the model."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import (
    CHAT,
    INFER,
    MODEL,
    TEMPLATE,
    TEXT,
    TOOLS,
    Server,
    cached,
    evaluated,
    events,
    eventually,
    resident,
    run,
    stated,
    story,
    user,
)

ROUTES = {
    "/props": None,
    "/v1/models/any/name": None,
    "/slots": None,
    "/metrics": None,
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [70]},
    "/apply-template": {"messages": [user("Hi")]},
}
REFUSALS = [
    ("/tokenize", {"prompt": "Hi"}, "content must be"),
    ("/tokenize", {"content": ["Hi", -1]}, "content has an item"),
    ("/tokenize", {"content": "Hi", "with_pieces": "yes"}, "with_pieces"),
    ("/detokenize", {"tokens": "Hi"}, "tokens must be"),
    ("/detokenize", {"tokens": [10**6]}, "not a token id below"),
    ("/detokenize", {"tokens": [1.5]}, "not a token id"),
    ("/apply-template", {"messages": []}, "at least one message"),
    (CHAT, {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 101}, "from 0 to 100"),
    (CHAT, {"messages": [user("Hi")], "logprobs": False, "top_logprobs": 1}, "logprobs is false"),
    (TEXT, {"prompt": "Hi", "logprobs": "yes"}, "logprobs must be"),
    (TEXT, {"prompt": "Hi", "n_probs": 2, "post_sampling_probs": True}, "post_sampling_probs"),
]


def get(server, path, body=None):
    status, reply = server.ask(path, body)
    assert status == 200, reply
    return reply


def status_of(server, path, body=None, headers=None):
    with server.open(path, body, headers) as response:
        return response.status


def scrape(server):
    """The samples, once each has proved to follow its type in Prometheus's format."""
    with server.open("/metrics") as response:
        assert response.getheader("Content-Type").startswith("text/plain")
        text = response.read().decode()
    family = r"# HELP (\S+) .+\n# TYPE \1 (counter|gauge)\n(\1({.*})? [\d.e+-]+\n)*"
    assert re.fullmatch(f"(?:{family})+", text), text
    return {name: float(value) for name, value in re.findall(r"(?m)^llamacpp:(\S+) (\S+)$", text)}


def test_keys_and_switches():
    with Server("--api-key", "k") as server:
        for path, body in ROUTES.items():
            assert status_of(server, path, body) == 401, path
            assert status_of(server, path, body, {"Authorization": "Bearer k"}) == 200, path
    with Server("--no-slots", "--no-metrics") as server:
        assert status_of(server, "/slots") == status_of(server, "/metrics") == 501
        props = get(server, "/props")
        assert props["endpoint_slots"] is props["endpoint_metrics"] is False
        for path, body, words in REFUSALS:
            status, reply = server.ask(path, body)
            assert status == 400 and words in reply["error"]["message"], (path, words, reply)
        get(server, TEXT, {"prompt": "Hi", "max_tokens": 1, "post_sampling_probs": True})


def test_props():
    with Server("-a", 'a "b"', "-np", 2, "-c", 512, "--top-k", 7, "-n", 9) as server:
        props, model = get(server, "/props"), get(server, "/v1/models/any")
        settings = props["default_generation_settings"]
        assert (settings["n_ctx"], props["total_slots"], model["meta"]["n_ctx"]) == (512, 2, 512)
        assert (settings["params"]["top_k"], settings["params"]["n_predict"]) == (7, 9)
        assert props["model_alias"] == model["id"] == 'a "b"' and props["model_path"] == MODEL
        assert props["chat_template"] == Path(TEMPLATE).read_text().removesuffix("\n")
        assert props["chat_template_caps"]["supports_tool_calls"] is True
        assert props["chat_template_caps"]["supports_reasoning_effort"] is False
        assert len(get(server, "/tokenize", {"content": props["eos_token"]})["tokens"]) == 1
        assert model["meta"]["size"] == Path(MODEL).stat().st_size
        limits = {"max_tokens": -1, "n_predict": 2, "ignore_eos": True}
        assert get(server, TEXT, {"prompt": "Hi", **limits})["usage"]["completion_tokens"] == 2


def test_tokens():
    def tokenize(content, **fields):
        return get(server, "/tokenize", {"content": content, **fields})["tokens"]

    with Server("-c", 512) as server:
        text = story(0, 5000) + '\r\n"\\ \0 é 🦙' + get(server, "/props")["eos_token"]
        for fields, flags in [
            ({}, ["--special"]),
            ({"parse_special": False}, []),
            ({"add_special": True}, ["--special", "--bos"]),
        ]:
            command = [INFER, "tokenize", "-m", MODEL, *flags]
            printed = subprocess.check_output(
                command, input=text.encode(), stderr=subprocess.DEVNULL
            )
            assert tokenize(text, **fields) == [*map(int, printed.split())], fields
        ids, pieces = tokenize(text), tokenize(text, with_pieces=True)
        assert ids != tokenize(text, parse_special=False)
        assert get(server, "/detokenize", {"tokens": ids}) == {"content": text}
        assert [piece["id"] for piece in pieces] == ids
        spelled = [p["piece"] for p in pieces]
        assert any(isinstance(piece, list) for piece in spelled)
        joined = b"".join(bytes(p) if isinstance(p, list) else p.encode() for p in spelled)
        assert joined == text.encode()
        assert get(server, "/detokenize", {"tokens": ids[:-2]})["content"].endswith("\ufffd")
        assert tokenize(["Once", 5, " upon"]) == [*tokenize("Once"), 5, *tokenize(" upon")]
        assert tokenize("") == [] and get(server, "/detokenize", {"tokens": []})["content"] == ""


def test_apply_template():
    """The text must be the very prompt of a chat completion, which then reuses all of it."""
    begun = {"role": "assistant", "content": "Once upon"}
    with Server("-c", 2048) as server:
        for body in [
            {"messages": [user("Hi")], "tools": TOOLS},
            {"messages": [{"role": "developer", "content": "Be brief."}, user("Hi")]},
            {"messages": [user("Hi")], "enable_thinking": True},
            {"messages": [user("Hi"), begun]},
        ]:
            prompt = get(server, "/apply-template", body)["prompt"]
            raw = get(server, TEXT, {"prompt": prompt, "max_tokens": 1})
            chat = server.chat(**body, max_tokens=1)
            assert raw["usage"]["prompt_tokens"] == chat["usage"]["prompt_tokens"], prompt
            assert evaluated(chat) <= 1, prompt
        assert prompt.endswith("Once upon")
        long = story(0, 50000)
        assert long.strip() in get(server, "/apply-template", {"messages": [user(long)]})["prompt"]
    with Server("-c", 512, template=None) as server:
        closed = get(server, "/apply-template", {**body, "add_generation_prompt": False})["prompt"]
        assert closed.endswith("Once upon<|im_end|>\n"), closed


def test_metrics_count_the_work():
    with Server("-c", 4096, "--spec-draft-n-max", 4) as server:
        assert set(scrape(server).values()) == {0}
        repeats = [user("One day the cat sat on the mat. " * 20)]
        replies = [server.chat(repeats, max_tokens=n, ignore_eos=True) for n in (200, 30)]
        metrics, timings = scrape(server), [reply["timings"] for reply in replies]
        for name, expected in {
            "prompt_tokens_total": sum(map(evaluated, replies)),
            "prompt_tokens_cached_total": sum(map(cached, replies)),
            "tokens_predicted_total": 230,
            "n_tokens_max": replies[0]["usage"]["total_tokens"],
            "kv_cache_tokens": replies[1]["usage"]["total_tokens"],
            "spec_decode_num_draft_tokens_total": sum(t["draft_n"] for t in timings),
            "spec_decode_num_accepted_tokens_total": sum(t["draft_n_accepted"] for t in timings),
            "n_busy_slots_per_decode": 1,
        }.items():
            assert metrics[name] == expected > 0, (name, metrics)
        for name, key in [("prompt", "prompt_ms"), ("tokens_predicted", "predicted_ms")]:
            assert abs(metrics[f"{name}_seconds_total"] * 1e3 - sum(t[key] for t in timings)) < 0.1
        by_position = [count for name, count in metrics.items() if "position" in name]
        assert sum(by_position) == metrics["spec_decode_num_accepted_tokens_total"]
        assert by_position[0] <= metrics["spec_decode_num_drafts_total"] < metrics["n_decode_total"]
        rate = metrics["predicted_tokens_seconds"]
        assert abs(rate * metrics["tokens_predicted_seconds_total"] - 228) < 1e-3
        assert scrape(server) == metrics | {
            "prompt_tokens_seconds": 0,
            "predicted_tokens_seconds": 0,
        }


def test_while_busy():
    endless = {"messages": [user("My secret.")], "stream": True, "ignore_eos": True, "top_k": 3}
    endless |= {"stop": "My own stop", "logprobs": True, "top_logprobs": 2}
    with Server() as server:
        assert [slot["is_processing"] for slot in get(server, "/slots?fail_on_no_slot=1")] == [
            False
        ]
        with server.open(CHAT, endless) as running, server.open(CHAT, endless):
            assert next(chunk for chunk in events(running) if chunk["choices"][0]["logprobs"])
            for path, body in ROUTES.items():
                assert status_of(server, path, body) == 200, path
            metrics, (slot,) = scrape(server), get(server, "/slots")
            assert (metrics["requests_processing"], metrics["requests_deferred"]) == (1, 1)
            assert slot["is_processing"] and slot["params"]["top_k"] == 3
            assert 0 < metrics["tokens_predicted_total"] <= slot["next_token"][0]["n_decoded"]
            assert not re.search(r'[:,\[]"[^"]*"[,}\]]', json.dumps(slot, separators=(",", ":")))
            assert status_of(server, "/slots?fail_on_no_slot=1") == 503
        eventually(lambda: status_of(server, "/slots?fail_on_no_slot=1") == 200)


def test_memory():
    """Responses that are far larger than their requests are refused, and leave nothing behind."""
    with Server("--memory", "48M", "-c", 2048, "--device", "cpu") as server:
        size = stated(server, "a request may have") * 9 // 10
        scored = {"messages": [user("Hi")], "ignore_eos": True, "max_tokens": 1000}
        scored |= {"logprobs": True, "top_logprobs": 20}
        asks = [
            ("/tokenize", {"content": "~" * size, "with_pieces": True}, 413),
            ("/tokenize", {"content": story(0, size // 2)}, 200),
            ("/apply-template", {"messages": [user(story(0, size // 2))]}, 200),
            (CHAT, scored, 400),
            (CHAT, {**scored, "max_tokens": 200}, 200),
        ]
        with ThreadPoolExecutor(5) as pool:
            together = set(pool.map(lambda ask: server.ask(*ask[:2])[0], asks))
        assert together <= {200, 400, 413, 503}, together
        for path, body, expected in asks:
            status, reply = server.ask(path, body)
            assert status == expected, (path, status)
            assert status == 200 or "--memory" in reply["error"]["message"], reply
        assert resident(server, "VmHWM") < 48 << 20


if __name__ == "__main__":
    run(globals())
