"""The server's refusals and limits, several users at once, and what it survives."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import (
    CHAT,
    FORCED,
    INFER,
    MESSAGES,
    MODEL,
    RESPONSES,
    STOP,
    TEMPLATE,
    TEXT,
    Server,
    events,
    eventually,
    resident,
    run,
    said,
    story,
    user,
    worker,
)

HI = {"messages": [user("Hi")], "max_tokens": 4}
ENDLESS = {"messages": [user("Hi")], "stream": True, "ignore_eos": True}
IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
REFUSALS = [
    (CHAT, {**HI, "n": 2}, 400, "n can only be 1"),
    (CHAT, {**HI, "echo": True}, 400, "echo"),
    (CHAT, {"messages": [user([{"type": "image_url"}])]}, 400, "image_url"),
    (MESSAGES, {"messages": [user([IMAGE])]}, 400, "type image"),
    (RESPONSES, {"input": [user([{"type": "input_image"}])]}, 400, "input[0].content has a part"),
    (RESPONSES, {"input": "Hi", "previous_response_id": "r"}, 400, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, 400, "item_reference"),
    (RESPONSES, {"input": []}, 400, "no messages"),
    (RESPONSES, {"input": "Hi", "tool_choice": {"type": "web_search"}}, 400, "tool_choice"),
    (MESSAGES, {**HI, "thinking": {"budget_tokens": "few"}}, 400, "budget_tokens"),
    (CHAT, {**HI, "temperature": "hot"}, 400, "temperature"),
    (CHAT, {**HI, "max_tokens": 0}, 400, "max_tokens"),
    (CHAT, {**HI, "stop": [1]}, 400, "stop"),
    (CHAT, {**HI, "logit_bias": {"99999": 1}}, 400, "logit_bias"),
    (CHAT, {**HI, "tool_choice": "required"}, 400, "tool"),
    (CHAT, {**HI, **FORCED, "tool_choice": {"function": {"name": "fly"}}}, 400, "fly"),
    (CHAT, {**HI, "response_format": {"type": "xml"}}, 400, "response_format"),
    (CHAT, {**HI, "chat_template_kwargs": 1}, 400, "chat_template_kwargs"),
    (CHAT, {"messages": [{"role": "king"}]}, 400, "messages[0].role"),
    (CHAT, {"messages": []}, 400, "messages"),
    (TEXT, {"prompt": ["a", "b"]}, 400, "one string"),
    (TEXT, {"prompt": [1, 99999]}, 400, "token ids"),
    (CHAT, b'{"messages": [', 400, "the body"),
    (CHAT, b'{"a": "\xff"}', 400, "UTF-8"),
    (CHAT, b"[]", 400, "JSON object"),
    (CHAT, b"[" * 5000, 400, "deep"),
    (CHAT, None, 405, "POST"),
    ("/v1/embeddings", HI, 400, "generates text; use /v1/chat/completions"),
    ("/v1/rerank", HI, 400, "generates text; use /v1/chat/completions"),
    ("/v1/moderations", HI, 404, "/v1/chat/completions"),
]


def test_refusals():
    large = [
        (CHAT, b" " * (17 << 20), 413, "16 MiB"),
        (CHAT, b"[" + b"0," * 4000000, 413, "values"),
        (CHAT, {"messages": [{"arguments": "[" + "0," * 4000000}]}, 413, "values"),
        (CHAT, {"messages": [user('1,"[{\\' * 700000)]}, 400, "prompt is too long"),
    ]
    with Server("--timeout", 60, "--memory", "16G") as server:
        for path, body, status, words in REFUSALS + large:
            got, reply = server.ask(path, body)
            assert got == status and words in reply["error"]["message"], (path, words, reply)
        assert server.ask("/health", headers={"X": "x" * 40000})[0] == 431
        harmless = {"n": 1, "store": True, "logprobs": False, "stop": None, "tools": []}
        assert server.ask(CHAT, {**HI, **harmless, "max_tokens": 10**12, "stop": "e"})[0] == 200
        assert server.ask(CHAT, b"\xef\xbb\xbf" + json.dumps(HI).encode() + b"\r\n")[0] == 200
        assert server.ask(CHAT, iter([b"{ ", json.dumps(HI).encode()[1:]]))[0] == 200
        two = b"HEAD /health HTTP/1.1\r\n\r\nGET /health HTTP/1.0\r\n\r\n"
        assert re.fullmatch(rb'(HTTP/1.1 200 [^{]*){2}{"status":"ok"}', server.raw(two))


def test_requests_override_flags():
    asked = {"temperature": 1, "seed": 3, "top_p": 0.9, "repeat_last_n": 32}
    with Server("--repeat-penalty", 2) as server:
        expected = said(server.chat([user("Hi")], **asked))
    with Server("--repeat-penalty", 2, "--top-p", 0, "--repeat-last-n", 0) as server:
        assert said(server.chat([user("Hi")], **asked)) == expected


def test_context_limit():
    with Server("-c", 256) as server:
        status, reply = server.ask(TEXT, {"prompt": [300] * 255, "ignore_eos": True})
        assert status == 200 and reply["usage"]["total_tokens"] == 256
        assert reply["choices"][0]["finish_reason"] == "length"
        status, reply = server.ask(TEXT, {"prompt": [300] * 256, "stream": True})
        assert status == 400 and reply["error"]["message"] == (
            "prompt is too long: 256 tokens > 255 maximum. "
            "This model's maximum context length is 256 tokens."
        )


def test_idle_connections():
    with Server("--timeout", 0.2) as server:
        assert server.raw(b"") == b""
        assert server.raw(b"GET /health HT").startswith(b"HTTP/1.1 408")
        half = b"POST /v1/messages HTTP/1.1\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n{"
        assert server.raw(half).startswith(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 408")
    with Server() as server, contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(server.connect())
        assert server.ask("/health")[0] == 200 and server.ask(CHAT, HI)[0] == 200


def test_keys_and_origins():
    page = {"Origin": "http://page.test", "Access-Control-Request-Headers": "authorization"}
    with Server() as server:
        assert server.host == "127.0.0.1" and "anyone" not in server.log()
        assert server.ask(CHAT, HI, page)[0] == 403
    with tempfile.NamedTemporaryFile() as keys:
        Path(keys.name).write_bytes(b"\xef\xbb\xbfone \r\n\r\ntwo\r\n")
        with Server("--api-key-file", keys.name, "--cors-origins", "http://page.test") as server:
            for key, status in (
                ("one", 200),
                ("two", 200),
                ("on", 401),
                ("one,two", 401),
                ("", 401),
            ):
                assert server.ask(CHAT, HI, {"Authorization": f"Bearer {key}"})[0] == status
                assert server.ask(MESSAGES, HI, {"x-api-key": key})[0] == status
            assert server.ask("/v1/models")[0] == 401 and server.ask("/health")[0] == 200
            with server.open(CHAT, None, page, "OPTIONS") as response:
                assert response.getheader("Access-Control-Allow-Origin") == page["Origin"]
                assert response.getheader("Access-Control-Allow-Headers") == "authorization"
            assert server.ask("/health", None, {"Origin": "http://page.test.other"})[0] == 403


def test_bad_starts():
    with Server() as server:
        for flags, words in (
            (["--port", server.port], "is in use"),
            (["--host", "example"], "--host"),
            (["--api-key", ""], "holds no key"),
            (["--cache-dir", MODEL + "/x"], MODEL),
            (["--snapshot-interval", 1500], "1024"),
        ):
            command = [INFER, "serve", "-m", MODEL, "--port", "0", *map(str, flags)]
            result = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert result.returncode == 1 and words in result.stderr.replace(",", ""), result


def test_users_flags():
    with worker() as one, worker() as two:
        first = "-c 195000 -fa on -ngl 999 --no-mmap --host 127.0.0.1 --port 0 --rpc"
        second = "--ctx-size 262114 --fit on --n-gpu-layers 999 --parallel 1 --flash-attn on"
        for flags in (
            [*first.split(), f"{one.address},{two.address}"],
            ["--chat-template", Path(TEMPLATE).read_text(), *second.split(), "--timeout", 2200],
        ):
            with Server(*flags, template=None) as server:
                assert server.chat([user("Hi")])["choices"][0]["message"]["content"]


def test_same_text_together():
    asks = [
        {"messages": [user(story(400 * i, 50 + 700 * i))], "seed": i, "temperature": i / 3}
        for i in range(4)
    ]
    with Server() as server:
        alone = [said(server.chat(**ask, max_tokens=150)) for ask in asks]
    with Server("-np", 4) as server, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda ask: said(server.chat(**ask, max_tokens=150)), asks)) == alone
    assert len(set(alone)) == 4


def test_prefill_lets_others_on():
    with Server("-np", 2) as server:
        long = {"messages": [user(story(0, 90000))], "stream": True, "max_tokens": 1}
        with server.open(CHAT, long):
            server.chat([user("Hi")])
            eventually(lambda: "written" in server.log())
        eventually(lambda: "the client left" in server.log())


def test_no_delta_before_its_time():
    with Server("--max-queue", 1, "--keep-alive", 3600) as server, server.open(CHAT, ENDLESS):
        body = json.dumps({**HI, "stream": True}).encode()
        with server.connect() as link:
            link.sendall(b"POST /v1/chat/completions HTTP/1.0\r\n")
            link.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            head = link.recv(4096)
            server.process.terminate()
            assert b" 200 " in head and b"choices" not in head + link.makefile("rb").read()
        assert server.process.wait(60) == 0


def test_queue_and_termination():
    with Server("--max-queue", 1, "--keep-alive", 0.01) as server:
        with server.open(CHAT, ENDLESS) as running:
            with server.open(CHAT, ENDLESS) as waiting:
                quiet = events(waiting)
                assert [next(quiet)["choices"][0]["delta"] for _ in range(3)][1:] == [{}, {}]
                assert server.ask(MESSAGES, HI)[1]["error"]["type"] == "overloaded_error"
                assert server.ask(CHAT, HI)[0] == 503 and server.ask("/health")[0] == 200
            eventually(lambda: "the client left" in server.log())
            with server.open(MESSAGES, {**HI, "stream": True}) as waiting:
                server.process.send_signal(STOP)
                for response in (running, waiting):
                    assert "stopping" in list(events(response))[-1]["error"]["message"]
        assert server.process.wait(60) == 0


def test_dead_worker():
    with worker() as first, Server("--rpc", first.address, "-ts", "1,1") as server:
        expected = said(server.chat([user("Hi")]))
        with server.open(CHAT, ENDLESS) as response:
            stream = events(response)
            for _ in range(5):
                next(stream)
            first.kill()
            assert first.address in list(stream)[-1]["error"]["message"]
        assert server.ask(CHAT, HI)[0] == 503 and server.ask("/health")[0] == 200
        for _ in range(2):  # the second time, it is restarted between requests
            with worker(first.port):
                assert said(server.chat([user("Hi")])) == expected


def test_health_follows_the_worker():
    """No request is made, so only the idle server's own checks can tell."""
    keyed = {"x-api-key": "secret"}
    flags = ("-ts", "1,1", "--api-key", "secret")
    with worker() as lent, Server("--rpc", lent.address, *flags) as server:
        assert server.ask("/health") == (200, {"status": "ok"})
        lent.kill()
        down = {"status": "degraded", "message": "a worker is down"}
        eventually(lambda: server.ask("/health") == (200, down))
        eventually(lambda: lent.address in server.ask("/health", None, keyed)[1]["cause"])
        with worker(lent.port):
            eventually(lambda: server.ask("/health") == (200, {"status": "ok"}))
            assert server.log().count("cannot run") == server.log().count("run again") == 1
            assert server.ask(CHAT, HI, keyed)[0] == 200


def test_failure_before_the_start():
    """Requests that fail as they leave the queue get nothing of the replies before them."""
    with worker() as lent, contextlib.ExitStack() as stack:
        server = stack.enter_context(Server("--rpc", lent.address, "-ts", "1,1", "-np", 2))
        running = [events(stack.enter_context(server.open(CHAT, ENDLESS))) for _ in range(2)]
        for stream in running * 20:
            next(stream)
        asked = {**HI, "stream": True, "max_tokens": 1}
        waiting = [stack.enter_context(server.open(CHAT, asked)) for _ in range(2)]
        lent.kill()
        for response in waiting:
            *quiet, last = events(response)
            assert lent.address in last["error"]["message"]
            assert not any(event["choices"][0]["delta"].get("content") for event in quiet), quiet


def test_health_while_loading():
    """The load waits for a worker that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"--port {port} --rpc 127.0.0.1:{silent.getsockname()[1]} --rpc-timeout 3"
        with subprocess.Popen([INFER, "serve", "-m", MODEL, *flags.split()]) as server:
            try:
                with silent.accept()[0], socket.create_connection(("127.0.0.1", port)) as link:
                    link.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                    assert re.match(rb"(?s)HTTP/1.1 503.*is loading", link.makefile("rb").read())
            finally:
                server.kill()


def test_mixed_load():
    count = int(os.environ.get("N_REQUESTS", 2000))
    with Server("-np", 4, "-c", 2048, "--max-queue", 8, "--cache-ram", 4) as server:

        def is_served(path, asked):
            with server.open(path, asked) as response:
                assert response.status in (200, 503)
                ending = response.read()[-40:]
                assert re.search(rb'(\[DONE]|message_stop"})\n\n$|}}$', ending), ending
                return response.status == 200

        def one(seed):
            draw = random.Random(seed)
            path, kind = draw.choice([CHAT, MESSAGES]), draw.randrange(8)
            asked = {"messages": [user(story(draw.randrange(8) * 99, draw.randrange(1, 400)))]}
            asked |= {"max_tokens": draw.randrange(1, 12), "stream": draw.random() < 0.5}
            if kind == 0:
                path, body, status, _ = draw.choice(REFUSALS)
                assert server.ask(path, body)[0] == status
            elif kind == 1:
                body = json.dumps(asked).encode()
                data = bytearray(b"POST %b HTTP/1.1\r\n" % path.encode())
                data += b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
                data[draw.randrange(len(data))] = draw.randrange(256)
                with server.connect() as link:
                    link.sendall(data[: draw.choice([len(data), draw.randrange(len(data))])])
            elif kind == 2:
                with server.open(CHAT, {**asked, **ENDLESS}) as response:
                    response.read(draw.randrange(1000))
            else:
                extra = FORCED if kind == 3 and path == CHAT else {}
                eventually(lambda: is_served(path, {**asked, **extra}))

        expected = said(server.chat([user("Hi")]))
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(one, range(count // 4)))
            early = resident(server, "VmRSS")
            list(pool.map(one, range(count // 4, count)))
        assert eventually(lambda: server.ask(CHAT, HI)[0] == 200)
        assert said(server.chat([user("Hi")])) == expected
        size, unit = re.search(r"at most ([\d.]+) (.)iB in all", server.log()).groups()
        peak, late = resident(server, "VmHWM"), resident(server, "VmRSS")
        print(f"{server.log().count('written')} replies; peak {peak >> 20} MiB of {size} {unit}iB")
        if "tsan" not in INFER:  # which has memory of its own
            assert peak < float(size) * {"M": 2**20, "G": 2**30}[unit]
            assert late < early + (12 << 20), (early, late)


run(globals())
