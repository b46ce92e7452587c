"""What the server evaluates as a conversation goes on, on a hybrid model."""

import re
import tempfile
from pathlib import Path

from serving import (
    CHAT,
    FORCED,
    IS_FULL,
    Server,
    cached,
    evaluated,
    events,
    eventually,
    run,
    said,
    story,
    user,
    worker,
)

SYSTEM = {"role": "system", "content": story(900, 1500)}


class Loop:
    """An agent's tool loop, whose every turn is held against a run from nothing."""

    def __init__(self, cold):
        self.cold, self.messages, self.last_size = cold, [SYSTEM, user("Find the king.")], None

    def turn(self, server):
        fields = {**FORCED, "max_tokens": 200, "temperature": 1, "seed": len(self.messages)}
        reply = server.chat(self.messages, **fields)
        size = reply["usage"]["prompt_tokens"]
        assert not self.last_size or evaluated(reply) <= size - self.last_size + 16, reply
        self.last_size = size

        # A forced call has few choices, so free text shows more of the state.
        free = {"tools": FORCED["tools"], "tool_choice": "none", "temperature": 1, "seed": 5}
        self.cold.ask("/v1/completions", {"prompt": "Once", "max_tokens": 1})
        expected = self.cold.chat(self.messages, **free)
        assert cached(expected) == 0 and said(server.chat(self.messages, **free)) == said(expected)
        assert said(self.cold.chat(self.messages, **fields)) == said(reply)

        message = reply["choices"][0]["message"]
        result = story(77 * len(self.messages), 120)
        self.messages += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result},
        ]
        return evaluated(reply)


def test_tool_loop():
    with tempfile.TemporaryDirectory() as folder, Server("--cache-ram", 0) as cold:
        loop = Loop(cold)
        with Server("--cache-dir", folder) as server:
            for _ in range(30):
                loop.turn(server)
            for start in (3000, 5000):
                server.chat([user(story(start, 2000))])
            loop.turn(server)
        with Server("--cache-dir", folder) as server:
            loop.turn(server)

        with Server("--cache-dir", folder, model="tests/fixtures/models/qwen35.gguf") as server:
            assert cached(server.chat([user("Hi")])) == 0 and "another model" in server.log()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                path.write_bytes(path.read_bytes()[:-9] + b"scratched")
        with Server("--cache-dir", folder) as server:
            loop.last_size = None
            loop.turn(server)
            assert "damaged" in server.log()


def test_other_conversations_by_default():
    for flags in ((), ("-np", 2)):
        with Server(*flags) as server:
            first = [SYSTEM, user(story(0, 3000))]
            reply = server.chat(first)
            agent = server.chat([SYSTEM, user("Look about.")])
            assert evaluated(agent) < 40, "a sub-agent has the same system text"
            server.chat([user(story(5000, 2000))])
            later = server.chat([*first, reply["choices"][0]["message"], user("Go on.")])
            assert cached(later) >= reply["usage"]["prompt_tokens"] - 16


def restarts_with(*flags):
    """Reuse survives another conversation and a restart."""
    first = [user(story(0, 300))]
    with tempfile.TemporaryDirectory() as folder:
        with Server("-c", 1024, "--cache-dir", folder, *flags) as server:
            reply = server.chat(first, max_tokens=4)
            server.chat([user(story(900, 100))], max_tokens=1)
        with Server("-c", 1024, "--cache-dir", folder, *flags) as server:
            later = server.chat([*first, reply["choices"][0]["message"], user("On.")], max_tokens=4)
            assert cached(later) >= reply["usage"]["prompt_tokens"] - 16
            return server.log()


def test_across_machines():
    with worker() as second:
        assert second.address in restarts_with("--rpc", second.address, "-ts", "1,1")


def on_vulkan():  # check_vulkan.sh names it
    assert "vulkan0" in restarts_with("--device", "vulkan")


def test_changes():
    """Each changed message is a tool's, so that no mark helps."""
    interval, count = (8192, 150) if IS_FULL else (2048, 60)
    with Server("--snapshot-interval", interval, "-c", 65536) as server:
        messages = [user("Read.")] + [
            {"role": "tool", "content": story(311 * i, 600)} for i in range(count)
        ]
        assert server.chat(messages)["usage"]["prompt_tokens"] > 2 * interval + 5120
        for index, slack in ((count - 3, 1024), (count // 3 + 5, interval)):
            messages[index] = {"role": "tool", "content": "(erased)"}
            reply = server.chat(messages)
            pattern = rf"at token (\d+) of \d+, in or after messages\[{index}\]"
            found = eventually(lambda pattern=pattern: re.search(pattern, server.log()))
            assert 0 < cached(reply) <= int(found[1]) <= cached(reply) + slack


def test_edited_user_message():
    with Server() as server:
        past = [SYSTEM, user("Hello."), {"role": "assistant", "content": story(0, 900)}]
        start = server.chat([*past, user("")])["usage"]["prompt_tokens"] - 30
        asked, work = "Find the king. " + story(40, 300), []
        for i in range(12):
            server.chat([*past, user("<plan mode> " + asked), *work])
            work += [{"role": "tool", "content": story(500 * i, 2000)}]
        assert cached(server.chat([*past, user(asked), *work, user("<plan mode> Go on.")])) >= start


def test_a_side_request_beside_a_conversation_larger_than_the_cache():
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--cache-ram", 1, variables={"TMPDIR": folder}) as server,
    ):
        asked = [user(story(0, 30000))]
        server.chat(asked, max_tokens=1)
        server.chat([{"role": "system", "content": "A title?"}], max_tokens=1)
        assert evaluated(server.chat(asked, max_tokens=1)) <= 16, server.log()
        assert not list(Path(folder).iterdir())


def test_disconnect_keeps_the_work():
    with Server("--keep-alive", 0.002, "-b", 32) as server:
        asked = {"messages": [user(story(0, 45000))], "stream": True}
        with server.open(CHAT, asked) as response:
            for count, event in enumerate(events(response)):
                assert not event["choices"][0]["delta"].get("content")
                assert server.ask("/health")[0] == 200
                if count == 10:
                    break
        eventually(lambda: "the client left" in server.log())
        reply = server.chat(asked["messages"])
        assert cached(reply) > 0 and evaluated(reply) > cached(reply), reply


run(globals())
