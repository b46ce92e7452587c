"""What `infer serve` does with long histories, and with templates that print the date."""

import os
import tempfile
import threading
import unittest.mock

from serving import CHAT, MESSAGES, Server, cached, evaluated, run, story, user

TURNS = "{% for m in messages %}{{ m.role[0] + m.content }}{% endfor %}"
# For each message it counts the earlier ones, which no shortcut avoids.
QUADRATIC = (
    "{% set n = namespace(sum=0) %}{% for m in messages %}{% for k in range(loop.index) %}"
    "{% set n.sum = n.sum + k %}{% endfor %}{% endfor %}" + TURNS
)


def serving(template, *flags):
    return Server("--chat-template", template, *flags, template=None)


def in_zone(zone):
    return unittest.mock.patch.dict(os.environ, TZ=zone)


def history(n_turns):
    return [user("a"), {"role": "assistant", "content": "b"}] * n_turns + [user("a")]


def test_a_long_history():
    with serving(QUADRATIC, "-c", 8192) as server:
        assert server.chat(history(1000), max_tokens=1)["usage"]["prompt_tokens"] > 2000
        status, reply = server.ask(CHAT, {"messages": history(20000)})
        assert status == 400 and reply["error"]["code"] == "context_length_exceeded", reply
    with serving(TURNS, "-c", 64) as server:
        status, reply = server.ask(MESSAGES + "/count_tokens", {"messages": history(1000)})
        assert status == 200 and reply["input_tokens"] > 2000, reply


def test_short_requests_pass_a_long_one():
    """The long one takes all 200 million steps, and is then refused for its length."""
    with serving(QUADRATIC) as server:
        refusals = []
        body = {"messages": history(15000)}
        long = threading.Thread(target=lambda: refusals.append(server.ask(CHAT, body)))
        long.start()
        n_passed = 0
        while long.is_alive() and n_passed < 100:
            assert server.ask(MESSAGES + "/count_tokens", {"messages": [user("Hi")]})[0] == 200
            n_passed += 1
        assert long.is_alive(), f"only {n_passed} were answered meanwhile"
        long.join()
        assert refusals[0][1]["error"]["code"] == "context_length_exceeded", refusals


def test_a_restart_on_the_next_day():
    """The two time zones are a day apart. The template refuses with the date if asked to."""
    template = (
        "{% set day = strftime_now('%d %B') %}{{ raise_exception(day) if tell }}{{ day }}" + TURNS
    )

    def date_of(server, messages):
        body = {"messages": messages, "chat_template_kwargs": {"tell": True}}
        return server.ask(CHAT, body)[1]["error"]["message"]

    messages = [user(story(0, 3000))]
    with tempfile.TemporaryDirectory() as folder:
        with in_zone("XXX+12"), serving(template, "--cache-dir", folder) as server:
            first_day = date_of(server, messages)
            messages += [server.chat(messages)["choices"][0]["message"], user("Go on.")]
        with in_zone("XXX-12"), serving(template, "--cache-dir", folder) as server:
            reply = server.chat(messages)
            assert cached(reply) > 500 and evaluated(reply) < 100, reply
            assert date_of(server, messages) == first_day
            assert date_of(server, [user("Hi")]) != first_day


run(globals())
