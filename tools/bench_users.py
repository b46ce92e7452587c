"""Compares the decode rate of several requests at once with that of one, on one server.

    python3 tools/bench_users.py build/infer MODEL [USERS [ROUNDS]]

Speculation is off. A rate counts the tokens from when the last request has its first token until
the first has its last, so that prompts and stragglers stay out of it.
"""

import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

N_TOKENS = 48


def generate(url: str, user: int) -> tuple[str, list[float]]:
    """Returns a reply's text, and when each token of it came."""
    fields = {"prompt": [300 + user] * 4, "max_tokens": N_TOKENS, "ignore_eos": True}
    body = json.dumps({**fields, "stream": True, "temperature": 1, "seed": user}).encode()
    text, times = "", []
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as response:
        for line in response:
            if line.startswith(b"data: {") and (part := json.loads(line[6:])["choices"][0]["text"]):
                text += part
                times.append(time.monotonic())
    return text, times


def rate(replies: list[tuple[str, list[float]]]) -> float:
    start, end = max(t[0] for _, t in replies), min(t[-1] for _, t in replies)
    step = (end - start) / N_TOKENS  # the tokens of one step come a moment apart
    count = sum(start + step / 2 < t <= end + step / 2 for _, times in replies for t in times)
    return count / (end - start)


def measure(url: str, n_users: int, n_rounds: int) -> None:
    alone = [generate(url, user)[0] for user in range(n_users)]
    ratios = []
    for _ in range(n_rounds):
        one = rate([generate(url, 0)])
        with ThreadPoolExecutor(n_users) as pool:
            replies = list(pool.map(generate, [url] * n_users, range(n_users)))
        if [text for text, _ in replies] != alone:
            sys.exit("a text differs from the one that its request gets alone")
        ratios.append(rate(replies) / one)
        print(f"one: {one:.1f} tokens/s; {n_users}: {rate(replies):.1f}")
    print(f"median ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main(infer: str, model: str, users: str = "4", rounds: str = "7") -> None:
    flags = ["--port", "0", "-np", users, "-c", "1024", "--spec-type", "none"]
    command = [infer, "serve", "-m", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or []:
                print(line, end="")
                if found := re.match(r"listening on (\S+)", line):
                    measure(found[1] + "/v1/completions", int(users), int(rounds))
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
