"""Drives `infer chat` in tmux, on a socket of its own.

The template looks the last message up in a list, and cues a scripted model to say its place there.
So a reply shows that the message arrived byte for byte.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from scripted import say, write_model
from serving import INFER, eventually, run

WIDTH, HEIGHT = 40, 12
PASTE = "/clear\n\tdef f(x):  # 漢字\n\nreturn x \\"
LONG = "".join(f"{number:04d} " for number in range(4000))
FILE = '<file name="a b.txt">\none\ntwo\n</file>'
EDITS = [
    ("hello world", ["wrld", "Left", "Left", "Left", "o", "Home", "hello ", "End"]),
    ("ac", ["abcd", "BSpace", "C-b", "C-b", "DC", "C-e", "x", "C-h"]),
    ("three one two ", ["one two three", "C-w", "C-a", "C-y", "Space"]),
    ("b c, a", ["a b c", "M-BSpace", "M-BSpace", "C-a", "C-y", ", ", "M-f", "C-k"]),
    ("the end", ["x teh", "C-t", " big end", "C-Left", "M-b", "M-d", "C-d", "C-a", "DC", "DC"]),
    ("kept", ["gone kept", "M-b", "C-u", "F5", "PageUp"]),
    ("é漢😀", ["é字漢e\u0301😀", "Left", "BSpace", "Left", "BSpace"]),
    ("one!\ntwo", ["one", "M-Enter", "two", "Up", "!"]),
]
MESSAGES = [text for text, _ in EDITS] + [PASTE, LONG, LONG[:-1] + "!", "/exit", "one\ntwo"]
MESSAGES += ["/think", FILE, f"{FILE}\n\n{FILE}\n\nkept", "kept too", "why"]
REPLIES = ["Unknown."] + [f"Got {place}." for place in range(len(MESSAGES) - 1)]
REPLIES += [say("Because.", "Let me see.")]
TEMPLATE = """
{%- set found = namespace(cue=0) %}
{%- for text in known %}
    {%- if text == messages[-1].content %}{% set found.cue = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages if message.role == 'assistant' %}{{ message.content }}{% endfor %}
{{- '<cue%d>' % found.cue }}
"""
SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)
COMMAND = [str(Path(INFER).resolve()), "chat", "-m", "model.gguf", "-t", "1", "--temp", "0"]
COMMAND += ["-c", "4096", "--device", "cpu", "--chat-template-file", "template.jinja"]


def receipt(message):
    return REPLIES[1 + MESSAGES.index(message)]


def make_files():
    known = "{%- set known = " + json.dumps(MESSAGES, ensure_ascii=False) + " %}"
    (FOLDER / "template.jinja").write_text(known + TEMPLATE, encoding="utf-8")
    write_model(FOLDER / "model.gguf", REPLIES, FOLDER / "template.jinja")
    (FOLDER / "a b.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    (FOLDER / "chat").write_text(f"echo $$ >pid; exec {shlex.join(COMMAND)}")


class Terminal:
    """A window with a shell that, unlike bash, leaves the terminal's settings as it finds them."""

    def __init__(self, folder):
        self.socket, self.log = Path(folder, "socket"), Path(folder, "log")
        size = ["-x", str(WIDTH), "-y", str(HEIGHT)]
        self.tmux("new-session", "-d", *size, "-c", str(FOLDER), "env", "PS1=$ ", "sh", "-i")
        self.tmux("pipe-pane", f"cat >{shlex.quote(str(self.log))}")
        self.shows("$")
        self.original = self.settings()

    def tmux(self, *arguments, text=""):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self.socket, *arguments]
        environment = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}
        return subprocess.check_output(command, input=text.encode(), env=environment).decode()

    def ask(self, question):
        return self.tmux("display-message", "-p", question).strip()

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def paste(self, text, is_bracketed=True):
        self.tmux("load-buffer", "-", text=text)
        self.tmux("paste-buffer", *(["-p"] if is_bracketed else []))

    def rows(self):
        return self.tmux("capture-pane", "-p").rstrip().split("\n")

    def transcript(self, *flags):
        return self.tmux("capture-pane", "-p", "-J", "-S", "-", *flags)

    def shows(self, *rows):
        eventually(lambda: self.rows()[-len(rows) :] == list(rows))

    def start(self, before="", after=""):
        self.press(f"{before} sh chat {after}", "Enter")
        self.shows(">")

    def reply_to(self, action):
        """Returns the last line of the reply, and the tokens of the conversation."""
        pattern = r"(?m)^(.*)\n\[prompt: .*context: (\d+) of"
        n_before = len(re.findall(pattern, self.transcript()))
        action()
        replies = eventually(lambda: re.findall(pattern, self.transcript())[n_before:])
        self.shows(">")
        return replies[0][0].rstrip(), int(replies[0][1])

    def sends(self, message, *keys):
        reply, n_tokens = self.reply_to(lambda: self.press(*keys, "Enter"))
        assert reply == receipt(message), (message[:80], reply)
        return n_tokens

    def settings(self):
        return subprocess.check_output(["stty", "-g", "-F", self.ask("#{pane_tty}")])

    def is_restored(self):
        modes = re.findall(rb"\[\?2004(.)", self.log.read_bytes())
        return self.settings() == self.original and modes[-1:] == [b"l"]


@contextlib.contextmanager
def chat(before="", after=""):
    with tempfile.TemporaryDirectory() as folder:
        terminal = Terminal(folder)
        try:
            terminal.start(before, after)
            yield terminal
        except Exception:
            print("\n".join(terminal.rows()))
            raise
        finally:
            terminal.tmux("kill-server")


def test_editing():
    with chat() as t:
        for text, keys in EDITS:
            t.sends(text, *keys)
        t.press("one\\", "Enter")
        t.shows("> one")
        eventually(lambda: t.ask("#{cursor_x}") == "2")
        t.sends("one\ntwo", "two")


def test_history():
    with chat() as t:
        t.sends("kept", "kept")
        t.sends("one\ntwo", "one", "M-Enter", "two")
        t.sends("kept too", "Up", "Up", " too")
        t.sends("kept", "Up", "Up", "Up", "Up")
        t.sends("ac", "a", "Up", "Up", "Down", "Down", "c")
        t.sends("one\ntwo", "tw", "C-r")
        t.press("hello world")
        t.shows("> hello world")
        t.press("C-c")
        t.shows("[Ctrl-D or /exit leaves]", "", ">")
        t.sends("hello world", "Up")


def test_pastes():
    assert PASTE.count("\n") == 3 and len(LONG) == 20000
    with chat() as t:
        for text in (PASTE, LONG, "/exit"):
            t.paste(text)
            t.sends(text)
            t.sends(text, "Up")
        t.paste(LONG, is_bracketed=False)
        t.sends(LONG)
        reply, _ = t.reply_to(lambda: t.paste("one\ntwo\n", is_bracketed=False))
        assert reply == receipt("one\ntwo"), reply


def test_wrapping():
    with chat() as t:
        t.press("a" + "漢" * 20)
        t.shows("", "> a" + "漢" * 18, "  漢漢")
        eventually(lambda: t.ask("#{cursor_x}") == "6")
        t.tmux("resize-window", "-x", "20")
        t.shows("", "> a" + "漢" * 8, "  " + "漢" * 8, "  " + "漢" * 4)
        t.tmux("resize-window", "-x", "60")
        t.shows("", "> a" + "漢" * 20)


def test_taller_than_the_screen():
    with chat() as t:
        t.paste(LONG)
        eventually(lambda: t.rows()[-1].endswith("3999") and t.rows()[0].startswith("^ "))
        t.press("C-a")
        eventually(lambda: t.rows()[0].startswith("> 0000") and t.rows()[-1].startswith("v "))
        t.sends(LONG[:-1] + "!", "C-e", "BSpace", "!")
        assert t.transcript().count("3998") == 1, "drawing left rows in the scrollback"


def test_commands():
    with chat() as t:
        t.press("/help", "Enter")
        eventually(lambda: re.search(r"/read +FILE.*\n/regen", t.transcript()))
        t.shows(">")
        t.press("/read missing", "Enter")
        eventually(lambda: "cannot open missing" in t.transcript())
        t.shows(">")
        t.press("/read 'a b.txt'", "Enter")
        eventually(lambda: "next message]" in t.transcript())
        first = t.sends(FILE)
        second = t.sends("/think", "/think")
        assert first < second == t.sends("/think", "/regen")
        t.press("/clear", "Enter")
        t.shows("[a new conversation]", "", ">")
        assert t.sends("/think", "/think") < second


def test_reasoning():
    shown = r"\[thinking\] *\nLet me see. *\n\[end of thinking\] *\n *\nBecause."
    for before, is_dim in (("", True), ("NO_COLOR=1", False)):
        with chat(before) as t:
            t.reply_to(lambda: t.press("why", "Enter"))
            assert re.search(shown, t.transcript())
            assert ("\033[2m" in t.transcript("-e")) == is_dim


def test_pipes():
    def piped(text):
        return subprocess.run(COMMAND, input=text, cwd=FOLDER, capture_output=True, text=True)

    done = piped("why\n/read a b.txt\n/read a\\ b.txt\n\nkept\n/regen\n")
    both = receipt(f"{FILE}\n\n{FILE}\n\nkept") + "\n"
    assert (done.returncode, done.stdout) == (0, REPLIES[-1] + "\n" + 2 * both), done
    for text in ("/read missing\nkept\n", "/read a b.txt\n"):
        done = piped(text)
        assert (done.returncode, done.stdout) == (1, ""), done
    with chat(after=">replies 2>notes") as t:
        t.press("why", "Enter")
        eventually(lambda: (FOLDER / "replies").read_text() == REPLIES[-1] + "\n")


def test_the_terminal_is_restored():
    with chat() as t:
        t.press("hello")
        t.shows("> hello")
        assert not t.is_restored()
        t.press("C-z")
        eventually(t.is_restored)
        t.press("fg", "Enter")
        eventually(lambda: not t.is_restored())
        t.shows("> hello")
        t.sends("hello world", " world")
        for ending in (["C-d"], ["/exit", "Enter"], signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if isinstance(ending, list):
                t.press(*ending)
            else:
                os.kill(int((FOLDER / "pid").read_text()), ending)
            eventually(t.is_restored)
            t.shows("$")
            t.press("echo status $?", "Enter")
            t.shows(f"status {0 if isinstance(ending, list) else 128 + ending}", "$")
            t.start()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that tmux is ended too
    with SCRATCH:
        make_files()
        run(globals())
