"""For the server's checks: starts `infer serve`, and talks to it with the standard library."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

INFER = os.environ.get("INFER", "build/infer")
IS_FULL = bool(os.environ.get("CHECK_FULL"))
# Wine turns SIGINT into Ctrl-C, and lets SIGTERM kill the program.
STOP = signal.SIGINT if INFER.endswith(".exe") else signal.SIGTERM
MODEL = "models/bundled.gguf"
TEMPLATE = "tests/fixtures/tools.jinja"
STORIES = Path("tests/fixtures/heldout.txt").read_text()
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES = "/v1/responses"

# The bundled model knows no tools, so calls are forced and their arguments have few choices.
SCHEMA = {
    "type": "object",
    "properties": {"place": {"enum": ["wood", "castle"]}, "far": {"type": "boolean"}},
    "required": ["place", "far"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "go"}}}


def user(text):
    return {"role": "user", "content": text}


def story(start, size):
    return (STORIES * (2 + (start + size) // len(STORIES)))[start : start + size]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return result


class Process:
    """One of infer's commands that listens. Leaving the block stops it, which must be clean.

    `before` is shell text that goes before the command, and `variables` add to its environment.
    """

    def __init__(self, *arguments, before="exec", variables=None):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = ["sh", "-c", before + ' "$@"', "sh", INFER, *map(str, arguments)]
        environment = {**os.environ, **(variables or {})}
        self.process = subprocess.Popen(command, stderr=self.output, env=environment)
        try:
            eventually(lambda: "listening on" in self.log() or self.process.poll() is not None)
            found = re.search(r"listening on (?:http://)?(\S+):(\d+)\n", self.log())
            assert found, self.log()
        except BaseException:
            self.kill()
            raise
        self.host, self.port = found[1], int(found[2])
        self.address = f"{self.host}:{self.port}"

    def log(self):
        return Path(self.output.name).read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            self.kill()
            print(self.log()[-3000:])
        elif self.process.returncode != -9:
            self.process.send_signal(STOP)
            assert self.process.wait(120) == 0, self.log()[-6000:]


def resident(process, field):
    status = Path(f"/proc/{process.process.pid}/status").read_text()
    return int(re.search(field + r":\s*(\d+) kB", status)[1]) << 10


def stated(server, words):
    """The size that follows these words in the log, in bytes."""
    size, unit = re.search(words + r" ([\d.]+) (.)iB", server.log()).groups()
    return int(float(size) * {"K": 2**10, "M": 2**20, "G": 2**30}[unit])


def worker(port=0):
    return Process("worker", "-p", port, "-t", 1, "--cache-size", 0)


class Server(Process):
    def __init__(self, *flags, model=MODEL, template=TEMPLATE, **setting):
        chosen = ["--chat-template-file", template] if template else []
        usual = ["--port", 0, "-t", 1, "-c", 32768, "--temp", 0]
        super().__init__("serve", "-m", model, *chosen, *usual, *flags, **setting)
        self.url = f"http://{self.address}"

    @contextlib.contextmanager
    def open(self, path, body=None, headers=None, method=None):
        link = http.client.HTTPConnection(self.host, self.port, timeout=240)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(link):
            link.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            with link.getresponse() as response:
                yield response

    def ask(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return response.status, json.loads(response.read())

    def chat(self, messages, **fields):
        status, reply = self.ask(CHAT, {"messages": messages, "max_tokens": 24, **fields})
        assert status == 200, reply
        return reply

    def connect(self):
        return socket.create_connection((self.host, self.port), timeout=120)

    def raw(self, data):
        """Returns all that the server sends before it closes the connection."""
        with self.connect() as link:
            link.sendall(data)
            return link.makefile("rb").read()


def events(response):
    for line in response:
        if line.startswith(b"data: ") and line != b"data: [DONE]\n":
            yield json.loads(line[6:].decode())


def said(reply):
    """A reply's message without its random ids."""
    return re.sub(r"call_\w+", "", json.dumps(reply["choices"]))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def evaluated(reply):
    return reply["usage"]["prompt_tokens"] - cached(reply)


def run(tests):
    """Runs the functions called test_*, or those that the command line names, as a suite."""
    chosen = sys.argv[1:] or [name for name in tests if name.startswith("test_")]
    n_failed = 0
    for name in chosen:
        try:
            tests[name]()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            print("FAILED", name)
            n_failed += 1
    print(f"{len(chosen) - n_failed} of {len(chosen)} went well")
    sys.exit(n_failed > 0)
