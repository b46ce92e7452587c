"""Runs infer.exe under Wine, and compares it with Linux's.

$INFER starts the Windows program, and $LINUX_INFER is Linux's. $WINDOWS_CURL is a folder with
windows_curl.c as curl.exe.
"""

import contextlib
import hashlib
import http.server
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

from serving import INFER, MODEL, Process, Server, cached, eventually, run, story, user

LINUX = os.environ["LINUX_INFER"]
GREEDY = ["--temp", 0, "-n", 24, "-t", 1]
TEXT = 'Zoë said "猫 😀" & left, 100% \\'
CHECKPOINT = Path("tests/fixtures/hf/llama")
SCRATCH = tempfile.TemporaryDirectory(prefix="é 漢 😀 ")
FOLDER = Path(SCRATCH.name)


def windows_path(path):
    return "Z:" + str(Path(path).resolve()).replace("/", "\\")


def attempt(program, *arguments, stdin=b"", **variables):
    """The output goes to files, since the services that Wine may start would hold a pipe open."""
    command = [program, *map(str, arguments)]
    environment = {**os.environ, **variables}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        streams = {"input": stdin, "stdout": out, "stderr": errors}
        result = subprocess.run(command, **streams, env=environment, timeout=240)
        out.seek(0)
        errors.seek(0)
        result.stdout, result.stderr = out.read(), errors.read()
    return result


def output(program, *arguments, **setting):
    result = attempt(program, *arguments, **setting)
    assert result.returncode == 0, result
    return result.stdout


def same_output(*arguments, **setting):
    found = output(INFER, *arguments, **setting)
    assert found and found == output(LINUX, *arguments, **setting), found[:400]
    return found


def refusal(*arguments, **setting):
    result = attempt(INFER, *arguments, **setting)
    assert result.returncode in (1, 2), result
    return result.stderr.decode()


def test_run():
    model = shutil.copy(MODEL, FOLDER / "модель.gguf")
    expected = output(LINUX, "run", "-m", MODEL, "-p", TEXT, *GREEDY)
    assert output(INFER, "run", "-m", windows_path(model), "-p", TEXT, *GREEDY) == expected
    variables = {"LLAMA_ARG_MODEL": windows_path(model)}
    assert output(INFER, "run", *GREEDY, stdin=TEXT.encode(), **variables) == expected
    assert "нет.gguf" in refusal("run", "-m", "нет.gguf", "-p", "Hello")


def test_bytes_stay_as_they_are():
    same_output("tokenize", "-m", MODEL, "-p", TEXT)
    same_output("tokenize", "-m", MODEL, stdin=b"one\r\ntwo\x1a three\n")
    files = {LINUX: FOLDER / "linux.f32", INFER: FOLDER / "windows.f32"}
    for program, path in files.items():
        path.write_text("an older file")
        output(program, "logits", "-m", MODEL, "--tokens", "-", "-o", path, stdin=b"1 10 13 26")
    assert files[INFER].read_bytes() == files[LINUX].read_bytes()


def test_chat():
    typed = f"{TEXT}\r\nGo \\\r\non.\r\n/clear\r\nAgain.".encode()
    same_output("chat", "-m", MODEL, *GREEDY, stdin=typed)


def test_bench():
    table = output(INFER, "bench", "-m", MODEL, "-p", 16, "-n", 4, "-r", 1, "-t", 1).decode()
    assert re.search(r"pp16 .*\d\.\d", table) and re.search(r"tg4 .*\d\.\d", table), table


def test_worker_serves_linux():
    """The worker keeps weights in LOCALAPPDATA, and ends cleanly on Ctrl-C."""
    asked = ["run", "-m", MODEL, "-p", "Tell me a story.", *GREEDY]
    key = {"INFER_KEY": "clé"}
    with Process("worker", "-p", 0, "-t", 1, variables=key) as worker:
        split = ["--rpc", worker.address, "-sm"]
        assert output(LINUX, *asked, *split, "layer", "-ts", "1,1", **key) == output(LINUX, *asked)
        assert output(LINUX, *asked, *split, "tensor", **key)
        assert "part 2 of 2" in worker.log(), worker.log()
    users = Path(os.environ["WINEPREFIX"], "drive_c/users")
    assert list(users.glob("*/AppData/Local/infer/worker-weights/*.weights"))


def test_interrupt_saves():
    """The second server also replaces the files of the first."""
    messages = [user(story(0, 1500))]
    flags = ["--cache-dir", windows_path(FOLDER / "new" / "prompts")]
    with Server(*flags) as server:
        size = server.chat(messages)["usage"]["prompt_tokens"]
        assert server.ask("/v1/models")[1]["data"][0]["id"] == "bundled.gguf"
        assert "is in use" in refusal("serve", "-m", MODEL, "--port", server.port)
        idle = server.connect()  # which must not hold up the end
    idle.close()
    with Server(*flags) as server:
        assert cached(server.chat(messages)) >= size - 16


def test_convert():
    files = {LINUX: FOLDER / "linux.gguf", INFER: FOLDER / "windows.gguf"}
    for program, path in files.items():
        name = windows_path if program == INFER else str
        output(program, "convert", name(CHECKPOINT), "-o", name(path), "--type", "q4_k_m")
    assert files[INFER].read_bytes() == files[LINUX].read_bytes()
    same_output("run", "-m", MODEL, "-p", "Hello", "--requantize-dense", "q4_0", *GREEDY)


@contextlib.contextmanager
def site(files, token):
    """Serves one repository as Hugging Face does, and gives its address."""
    listed = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    ]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_list = self.path.startswith("/api/")
            data = json.dumps(listed).encode() if is_list else files[self.path.split("/")[-1]]
            self.send_response(200 if self.headers["Authorization"] == f"Bearer {token}" else 401)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download():
    asked = ["tokenize", "-hf", "owner/model", "-p", "Hello"]
    token = "a&b|%PATH%^"
    whole = {"model-Q4_K_M.gguf": Path(MODEL).read_bytes()}
    to_convert = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()}
    for number, files in enumerate((whole, to_convert)):
        cache = FOLDER / f"cache {number}"
        with site(files, token) as address:
            setting = {"HF_ENDPOINT": address, "INFER_CACHE": windows_path(cache)}
            setting |= {"HF_TOKEN": token, "HF_HUB_OFFLINE": "0"}
            if files is whole:
                assert "need curl" in refusal(*asked, **setting)
            ids = output(
                INFER, *asked, WINEPATH=windows_path(os.environ["WINDOWS_CURL"]), **setting
            )
        (model,) = (cache / "owner/model").glob("*.gguf")
        assert ids == output(LINUX, "tokenize", "-m", model, "-p", "Hello")
        assert ids == output(INFER, *asked, **setting)  # with no site and no curl
        assert files is not whole or model.read_bytes() == Path(MODEL).read_bytes()
        assert not (cache / "owner/model/.source").exists()


def test_refusals():
    assert "only on Linux" in refusal("serve", "--models-dir", "models", "--port", 0)


def test_console():
    """Keys reach the editor as UTF-8, and Ctrl-C stops a reply but not the chat."""
    expected = attempt(LINUX, "chat", "-m", MODEL, *GREEDY, stdin="é漢 and 😀\n".encode()).stderr
    n_tokens = re.search(rb"\[prompt: (\d+)", expected)[1]
    command = [INFER, "chat", "-m", MODEL, "-t", "1", "--ignore-eos", "-c", "1000000"]
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(INFER, command)
    screen = bytearray()

    def shows(pattern):
        def look():
            if select.select([terminal], [], [], 0)[0]:
                screen.extend(os.read(terminal, 1 << 16))
            return re.search(pattern, re.sub(rb"\x1b\[[0-9;?]*[A-Za-z]|\s", b"", screen))

        eventually(look)
        screen.clear()

    try:
        shows(b">")
        os.write(terminal, "é漢x\x7f and 😀\r".encode())
        shows(rb"[a-z]{20}")
        os.write(terminal, b"\x03")
        shows(rb"(?s)\[prompt:" + n_tokens + rb"\D.*>")
        os.write(terminal, b"\x04")
        assert os.waitpid(pid, 0)[1] == 0
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        print(bytes(screen[-2000:]))
        raise


if __name__ == "__main__":
    run(globals())
