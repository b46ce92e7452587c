"""`infer serve` as a router: several models behind one port."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import (
    CHAT,
    INFER,
    IS_FULL,
    MESSAGES,
    MODEL,
    TEMPLATE,
    TEXT,
    Process,
    Server,
    cached,
    events,
    eventually,
    run,
    said,
    story,
    user,
    worker,
)

USUAL = ["--port", 0, "-t", 1, "-c", 2048, "--temp", 0, "--device", "cpu"]
HI = [user("Hi")]


class Router(Server):
    def __init__(self, folder, *flags):
        self.stash = folder / "temporary"
        self.stash.mkdir(exist_ok=True)
        Process.__init__(self, "serve", *USUAL, *flags, variables={"TMPDIR": str(self.stash)})

    def statuses(self):
        return {model["id"]: model["status"] for model in self.ask("/models")[1]["data"]}

    def having(self, value):
        return [name for name, status in self.statuses().items() if status["value"] == value]

    def children(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(path.read_text().rsplit(")")[-1].split()[1]) == self.process.pid:
                    found.append(int(path.parent.name))
        return found


@contextlib.contextmanager
def models(*names):
    """A folder of models. Each has a weight of its own, so none can use another's state."""
    with tempfile.TemporaryDirectory() as name:
        for index, model in enumerate(names):
            data = bytearray(Path(MODEL).read_bytes())
            data[-100] ^= index
            Path(name, model + ".gguf").write_bytes(data)
        yield Path(name)


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    return False


def test_routing():
    with models("a", "b c") as folder, Router(folder, "--models-dir", folder) as router:
        assert router.ask("/health") == (200, {"status": "ok"})
        assert router.having("unloaded") == ["a", "b c"]
        assert router.ask("/v1/models/b%20c")[1]["context_length"] == 2048
        reply = router.chat(HI, model="a")
        assert reply["model"] == "a" and router.having("loaded") == ["a"]
        with Server("-c", 2048, "--device", "cpu", template=None) as alone:
            assert said(alone.chat(HI)) == said(reply)
        body = {"model": "b c", "messages": HI, "max_tokens": 8, "stream": True}
        with router.open(MESSAGES, body) as response:
            assert list(events(response))[-1]["type"] == "message_stop"
        assert router.having("loaded") == ["a", "b c"]
        with router.open("/setup/codex?model=b+c") as response:
            assert f'base_url="http://{router.address}/v1"' in (command := response.read().decode())
        assert router.chat(HI, model=re.search(r"-m (\S+)", command)[1])["model"] == "b c"

        for path, request, status in [
            (CHAT, {"messages": HI}, 400),
            (CHAT, b"not JSON", 400),
            (CHAT, {"model": "a"}, 400),
            (CHAT, {"model": "../a", "messages": HI}, 404),
            (CHAT, None, 405),
            ("/v1/models/z", None, 404),
            ("/nothing", None, 404),
        ]:
            assert router.ask(path, request)[0] == status, (path, request)
        shutil.copy(MODEL, folder / "new.gguf")
        assert router.chat(HI, model="new")["model"] == "new"


def test_small_routes():
    with models("a", "b") as folder, Router(folder, "--models-dir", folder) as router:
        assert router.ask("/props")[1]["role"] == "router"
        assert router.ask("/slots?model=a")[0] == 400 and not router.children()
        assert router.ask("/props?model=a&autoload=false")[0] == 400
        assert router.ask("/props?model=a")[1]["model_alias"] == "a"
        assert router.ask("/slots?model=a")[1][0]["n_ctx"] == 2048
        with router.open("/metrics?model=a") as response:
            assert b"# TYPE" in response.read()
        tokens = router.ask("/tokenize", {"model": "b", "content": "Hi"})[1]["tokens"]
        assert router.ask("/detokenize", {"model": "b", "tokens": tokens})[1]["content"] == "Hi"
        assert "Hi" in router.ask("/apply-template", {"model": "b", "messages": HI})[1]["prompt"]


def test_swaps_keep_conversations():
    def converse(client):
        histories = {name: [user(story(3000 * client, 600))] for name in "ab"}
        n_known = dict.fromkeys("ab", 0)
        for turn in range(20 if IS_FULL else 4):
            name = "ab"[(client + turn) % 2]
            reply = router.chat(histories[name], model=name, max_tokens=4)
            assert cached(reply) >= n_known[name] and len(router.having("loaded")) <= 1, reply
            n_known[name] = reply["usage"]["prompt_tokens"]
            histories[name] += [reply["choices"][0]["message"], user("And then?")]

    # Each model takes most of this memory, since its prompt cache does.
    with (
        models("a", "b") as folder,
        Router(folder, "--models-dir", folder, "--memory", "120M") as router,
    ):
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(converse, range(4)))
        assert router.log().count("to make room") >= 3


def test_count_and_restart():
    messages = [user(story(0, 1500))]
    with models("a", "b", "c") as folder:
        flags = ["--models-dir", folder, "--models-max", 2, "--cache-dir", folder / "prompts"]
        with Router(folder, *flags) as router:
            for name in "abac":
                reply = router.chat(messages, model=name)
            assert router.having("loaded") == ["a", "c"] and cached(reply) == 0
        with Router(folder, *flags) as router:
            assert cached(router.chat(messages, model="c")) > 256


def test_eviction_waits_for_a_reply():
    long = {"model": "a", "prompt": "Once", "max_tokens": 600, "ignore_eos": True, "stream": True}
    with (
        models("a", "b") as folder,
        Router(folder, "--models-dir", folder, "--models-max", 1) as router,
        router.open(TEXT, long) as response,
    ):
        router.chat(HI, model="b")
        assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"


def test_failures():
    with models("a") as folder:
        (folder / "cut.gguf").write_bytes(Path(MODEL).read_bytes()[:500000])
        with Router(folder, "--models-dir", folder, "--models-max", 1) as router:
            router.chat(HI, model="a")
            (child,) = router.children()
            status, reply = router.ask(CHAT, {"model": "cut", "messages": HI})
            assert status == 500 and "cut.gguf" in reply["error"]["message"], reply
            assert router.statuses()["cut"]["failed"] and router.children() == [child]

            os.kill(child, signal.SIGKILL)
            eventually(lambda: router.statuses()["a"].get("exit_code") == 137)
            router.chat(HI, model="a")
            shutil.copy(MODEL, folder / "cut.gguf")
            router.chat(HI, model="cut")


def test_mixed_load():
    """Clients that leave early, unloads and sleep cost no other client its answer."""

    def act(index):
        name = "abc"[index * index % 7 % 3]
        body = {"model": name, "prompt": "Once", "max_tokens": 50, "stream": True}
        if index % 5 == 0:
            assert router.ask("/models/unload", body)[0] == 200
        elif index % 5 == 1:
            with router.connect() as link:
                data = json.dumps(body)
                head = f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n"
                link.sendall((head + data).encode())
        else:
            assert router.chat(HI, model=name)["model"] == name
        assert len(router.having("loaded")) <= 2

    with models("a", "b", "c") as folder:
        flags = ["--models-dir", folder, "--models-max", 2, "--sleep-idle-seconds", 0.02]
        with Router(folder, *flags) as router:
            with ThreadPoolExecutor(6) as clients:
                list(clients.map(act, range(600 if IS_FULL else 40)))
            eventually(lambda: not router.children())
            assert "failed" not in router.log()


def test_models_take_turns_on_a_worker():
    with (
        models("a", "b") as folder,
        worker() as other,
        Router(folder, "--models-dir", folder, "--rpc", other.address) as router,
    ):
        for name in "aba":
            reply = router.chat([user(story(0, 1500))], model=name)
            assert router.having("loaded") == [name]
        assert cached(reply) > 256


def test_preset_and_loading_by_hand():
    with models("a", "b") as folder:
        (preset := folder / "models.ini").write_text(
            f"[*]\nn-predict = 2\n[a]\nload-on-startup = true\nalias = first, one\n"
            f"[long]\nmodel = {folder}/b.gguf\nn-predict = 5\n"
            f"[huge]\nmodel = {folder}/b.gguf\nmemory = 1M\n"
        )
        flags = ["--models-dir", folder, "--models-preset", preset, "--no-models-autoload"]
        with Router(folder, *flags) as router:
            assert router.having("loaded") == ["a"]
            assert router.chat(HI, model="one")["usage"]["completion_tokens"] == 2
            assert router.ask(CHAT, {"model": "long", "messages": HI})[0] == 400
            assert router.ask("/models/load", {"model": "long"}) == (200, {"success": True})
            assert router.chat(HI, model="long")["usage"]["completion_tokens"] == 5
            status, reply = router.ask("/models/load", {"model": "huge"})
            assert status == 500 and "do not fit" in reply["error"]["message"], reply
            assert router.ask("/models/unload", {"model": "a"}) == (200, {"success": True})
            assert router.having("loaded") == ["long"] and len(router.children()) == 1


def test_one_model_sleeps():
    messages = [user(story(0, 1500))]
    with models() as folder, Router(folder, "-m", MODEL, "--sleep-idle-seconds", 0.1) as router:
        first = router.chat(messages)
        eventually(lambda: router.having("sleeping") and not router.children())
        assert router.ask("/props") == (200, {"is_sleeping": True})
        assert router.ask("/health")[0] == 200 and not router.children()
        second = router.chat(messages, model="any name")
        assert said(second) == said(first) and cached(second) > 256
    failed = subprocess.run(
        [INFER, "serve", "-m", "absent.gguf", "--port", "0", "--sleep-idle-seconds", "1"],
        capture_output=True,
        check=False,
    )
    assert failed.returncode == 1 and b"absent.gguf" in failed.stderr, failed


def sockets_with_an_address(pid):
    links, inodes = set(), set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # a connection has just closed
            links.add(os.readlink(path))
    for table in ("tcp", "tcp6", "unix"):
        with contextlib.suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if table != "unix" or len(row) > 7:
                    inodes.add(row[6 if table == "unix" else 9])
    return links & {f"socket:[{inode}]" for inode in inodes}


def test_guards():
    key = {"Authorization": "Bearer sesame"}
    body = {"model": "a", "messages": HI, "max_tokens": 1}
    flags = ["--api-key", "sesame", "--cors-origins", "http://page"]
    with models("a") as folder, Router(folder, "--models-dir", folder, *flags) as router:
        assert router.ask("/health")[0] == 200
        for path in (CHAT, "/models/load", "/models/unload"):
            assert router.ask(path, body)[0] == 401, path
        for path in ("/models", "/v1/models/a", "/setup?model=a"):
            assert router.ask(path)[0] == 401, path
        assert router.ask(CHAT, body, {**key, "Origin": "http://other"})[0] == 403
        assert not router.children()
        assert router.ask("/models/load", body, key)[0] == 200
        (child,) = router.children()
        assert sockets_with_an_address(router.process.pid) and not sockets_with_an_address(child)
        with router.open(CHAT, body, {**key, "Origin": "http://page"}) as response:
            assert response.status == 200
            assert response.getheader("Access-Control-Allow-Origin") == "http://page"


def test_no_child_outlives_it():
    with models("a") as folder:
        for number in (signal.SIGKILL, signal.SIGTERM):
            with Router(folder, "--models-dir", folder) as router:
                assert len(list(router.stash.iterdir())) == 1  # that of a killed router is gone
                router.chat(HI, model="a")
                (child,) = router.children()
                router.process.send_signal(number)
                router.process.wait(120)
                eventually(lambda pid=child: not is_alive(pid))
        assert not list(router.stash.iterdir())


def test_a_line_from_a_guide():
    flags = (
        "--ctx-size 262114 --fit on --n-gpu-layers 999 --split-mode tensor --parallel 1 "
        "--flash-attn on --timeout 2200 --spec-type mtp --spec-draft-n-max 4"
    )
    with models("plain") as folder:
        (folder / "drafted").mkdir()
        shutil.copy(MODEL, folder / "drafted")
        shutil.copy("models/bundled-mtp.gguf", folder / "drafted/mtp-bundled.gguf")
        template = Path(TEMPLATE).read_text()
        with Router(
            folder, "--models-dir", folder, "--chat-template", template, *flags.split()
        ) as router:
            assert said(router.chat(HI, model="drafted")) == said(router.chat(HI, model="plain"))
            assert router.ask("/props?model=plain")[1]["chat_template"] == template.rstrip()
            assert set(re.findall(r"(\S+) warning: --spec-type", router.log())) == {"[plain]"}


def test_as_llama_swap_drives_it():
    """llama-swap picks the port, polls /health until it gets a 200, and ends with SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with models() as folder:
        (link := folder / "llama-server").symlink_to(Path(INFER).resolve())
        flags = f"--port {port} -m {MODEL} -ngl 0 -t 1 -c 2048 --jinja -fa on --no-webui".split()
        server = Server.__new__(Server)
        server.host, server.port = "127.0.0.1", port
        with subprocess.Popen([link, *flags]) as process:

            def is_healthy():
                assert process.poll() is None
                with contextlib.suppress(ConnectionError):
                    return server.ask("/health")[0] == 200

            try:
                eventually(is_healthy)
                server.chat(HI, model="the name in its file")
            finally:
                process.terminate()
        assert process.returncode == 0


if __name__ == "__main__":
    run(globals())
