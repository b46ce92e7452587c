"""The server as an operator runs it: its keys, its signals, and its memory and descriptors."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import (
    CHAT,
    FORCED,
    INFER,
    MODEL,
    TEXT,
    Server,
    cached,
    eventually,
    resident,
    run,
    stated,
    story,
    user,
)

HI = {"messages": [user("Hi")], "max_tokens": 4}


def failed_start(*flags, **variables):
    command = [INFER, "serve", "-m", MODEL, "--port", "0", *map(str, flags)]
    environment = {**os.environ, **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1, result
    return result.stderr


def accepted(server, keys):
    def status(key):
        return server.ask("/v1/models", None, {"Authorization": f"Bearer {key}"})[0]

    return [key for key in keys if status(key) == 200]


def test_key_sources_add_up():
    with tempfile.TemporaryDirectory() as folder:
        for name in "abc":
            Path(folder, name).write_text(f"# Keys, one to a line\nfile-{name} # laptop\n#old\n")
        variables = {"LLAMA_API_KEY": 'env-1, "env,2"', "LLAMA_ARG_API_KEY_FILE": f"{folder}/a"}
        flags = ["--api-key", "one,two", "--api-key", "three"]
        flags += ["--api-key-file", f"{folder}/b", "--api-key-file", f"{folder}/c"]
        right = ["env-1", "env,2", "file-a", "file-b", "file-c", "one", "two", "three"]
        wrong = ["", "env", "laptop", "one to a line", "# Keys, one to a line", "#old", "old"]
        with Server(*flags, variables=variables) as server:
            assert accepted(server, right + wrong) == right
        for name, key in (("LLAMA_API_KEY", "env-1"), ("LLAMA_ARG_API_KEY_FILE", "file-a")):
            with Server(variables={name: variables[name]}) as server:
                assert accepted(server, [key, *wrong]) == [key]


def test_no_key_is_no_start():
    with tempfile.NamedTemporaryFile() as keys:
        Path(keys.name).write_text("# none yet\n\n")
        for flags, variables, words in (
            (["--api-key-file", keys.name], {}, f"{keys.name} holds no key"),
            ([], {"LLAMA_ARG_API_KEY_FILE": keys.name}, f"{keys.name} holds no key"),
            ([], {"LLAMA_ARG_API_KEY_FILE": keys.name + "x"}, "LLAMA_ARG_API_KEY_FILE"),
            ([], {"LLAMA_ARG_API_KEY_FILE": ""}, "LLAMA_ARG_API_KEY_FILE"),
            ([], {"LLAMA_API_KEY": ""}, "LLAMA_API_KEY holds no key"),
            ([], {"LLAMA_API_KEY": " , "}, "LLAMA_API_KEY holds no key"),
        ):
            assert words in failed_start(*flags, **variables), (flags, variables)


def test_signals_save():
    messages = [user(story(0, 3000))]
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        with tempfile.TemporaryDirectory() as folder:
            with Server("--cache-dir", folder, before="exec env --default-signal=HUP") as server:
                size = server.chat(messages)["usage"]["prompt_tokens"]
                server.process.send_signal(number)
                assert server.process.wait(60) == 0, number
            with Server("--cache-dir", folder) as server:
                assert cached(server.chat(messages)) >= size - 16, number


def test_nohup():
    with Server(before="trap '' HUP; exec") as server:
        server.process.send_signal(signal.SIGHUP)
        for _ in range(2):
            assert server.ask(CHAT, HI)[0] == 200


def test_failed_save():
    with tempfile.TemporaryDirectory() as folder:
        server = Server("--cache-dir", f"{folder}/prompts")
        try:
            server.chat([user(story(0, 3000))])
            shutil.rmtree(f"{folder}/prompts")
            server.process.terminate()
            assert server.process.wait(60) == 1 and "not all saved" in server.log(), server.log()
        finally:
            server.kill()


def request(version, body):
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/{version}\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def test_half_closed_clients():
    long = {"messages": [user(story(0, 3000))], "max_tokens": 200, "ignore_eos": True}
    with Server() as server:
        for version in ("1.0", "1.1"):
            for stream, ending in ((False, b"}}"), (True, b"data: [DONE]")):
                with server.connect() as link:
                    link.sendall(request(version, {**long, "stream": stream}))
                    link.shutdown(socket.SHUT_WR)
                    reply = link.makefile("rb").read()
                assert reply.startswith(b"HTTP/1.1 200 OK\r\n") and ending in reply[-30:], reply


def test_closed_clients_stop_the_work():
    """Nothing is due to either client for hours, so only a probe can find that it has gone."""
    with Server("--keep-alive", 3600, "-c", 1 << 20) as server:
        for count, stream in enumerate((False, True), 1):
            asked = {"messages": [user(story(count, 2 << 20))], "stream": stream}
            with server.connect() as link:
                link.sendall(request("1.1", asked))
                if stream:
                    assert link.recv(4096).endswith(b"\r\n\r\n")
            eventually(lambda count=count: server.log().count("the client left") == count)


def test_few_descriptors():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with Server("--cache-dir", folder, before="ulimit -n 64; exec") as server:
            for _ in range(100):
                stack.enter_context(server.connect())
            assert server.ask("/health")[0] == 200
            server.chat([user(story(0, 3000))])
        assert list(Path(folder).rglob("*"))


def test_soft_limit_on_files_is_raised():
    with Server(before="ulimit -Sn 32; ulimit -Hn 900; exec") as server:
        limits = Path(f"/proc/{server.process.pid}/limits").read_text()
        assert re.search(r"open files +900 +900", limits), limits


def heavy_requests(size):
    """Bodies of nearly `size` bytes, each of which takes as much of some memory as it can."""
    room = size * 9 // 10
    calls = [{"function": {"name": "go", "arguments": json.dumps({"a": [0] * (room // 32)})}}]
    return [
        (CHAT, {"messages": [user("e" * room)]}),
        (TEXT, {"prompt": "th" * (room // 2)}),
        (TEXT, {"prompt": [1] * (room // 16)}),
        (CHAT, {"messages": [user("1," * (room // 2))]}),
        (CHAT, {"messages": [user("a"), {"role": "assistant", "content": "b"}] * (room // 80)}),
        (CHAT, {"messages": [user("a"), {"role": "assistant", "tool_calls": calls}, user("b")]}),
        *[(CHAT, {"messages": [user(story(900 * i, 4000))], **FORCED}) for i in range(12)],
    ]


def test_memory_bounds_the_server():
    for mebibytes in (48, 200):
        with Server("--memory", f"{mebibytes}M", "-c", 2048, "--device", "cpu") as server:
            assert stated(server, "at most") <= mebibytes << 20
            size = stated(server, "a request may have")
            asks = [(path, {**body, "max_tokens": 1}) for path, body in heavy_requests(size)]
            alone = [server.ask(*ask)[0] for ask in asks]
            assert set(alone) == {200, 400}, alone
            with ThreadPoolExecutor(8) as pool:
                together = {
                    status for status, _ in pool.map(server.ask, *zip(*asks * 2, strict=True))
                }
            assert together <= {200, 400, 503}, together
            for body in (b" " * (2 * size), iter([b" " * size] * 2)):
                status, reply = server.ask(CHAT, body)
                assert status == 413 and "--memory" in reply["error"]["message"], reply
            assert server.ask(CHAT, iter([json.dumps(HI).encode()]))[0] == 200
            peak = resident(server, "VmHWM")
            print(f"--memory {mebibytes}M: a peak of {peak >> 20} MiB")
            assert peak < mebibytes << 20


def test_context_leaves_room_for_requests():
    """With no -c, the context is the largest that fits beside the server."""
    with tempfile.NamedTemporaryFile() as model:
        key, trained = b"context_length" + struct.pack("<I", 4), struct.pack("<I", 2048)
        original = Path(MODEL).read_bytes()
        Path(model.name).write_bytes(
            original.replace(key + trained, key + struct.pack("<I", 1 << 20))
        )
        for mebibytes in (64, 256):
            flags = ("--memory", f"{mebibytes}M", "-c", 0, "--device", "cpu")
            with Server(*flags, model=model.name) as server:
                context = server.ask("/v1/models")[1]["data"][0]["context_length"]
                assert 8192 < context < 1 << 20 and stated(server, "at most") <= mebibytes << 20
                assert stated(server, "a request may have") >= 8 * context, server.log()


def test_too_little_memory():
    assert "raise --memory" in failed_start("--memory", "16M")
    assert re.search("do not fit.*--memory", failed_start("--memory", "1M"))


def test_what_is_available_bounds_the_server():
    with Server("--cache-ram", -1, before="ulimit -v 2097152; exec") as server:
        assert 1 << 30 < stated(server, "at most") < 2 << 30


run(globals())
