"""Measures what speculation gains on a real chat model, for an edit, for new code and for prose.

    python3 tools/bench_drafts.py build/infer MODEL [--temps 0,1] [--tasks code,prose] [FLAG...]

Other flags, such as -md SMALL.gguf, go to the run that speculates. Runs alternate. Above
temperature 0 no filter is on, and each round has a seed of its own.
"""

import argparse
import re
import statistics
import subprocess
import sys
from typing import NamedTuple

NOUNS = ["user", "order", "invoice", "ticket", "report"]
VERBS = ["load", "save", "delete", "archive", "restore"]
# 25 functions of four lines.
FILE = "".join(
    f'def {verb}_{noun}(store, key):\n    log("{verb} {noun}", key)\n'
    f'    return store.{verb}("{noun}s", key, timeout={7 * i + 3 * j + 5})\n\n'
    for i, noun in enumerate(NOUNS)
    for j, verb in enumerate(VERBS)
)
TASKS = {
    "edit": (
        f"```python\n{FILE}```\nRename the function load_user to fetch_user, and write out the "
        "whole file with every other line unchanged.",
        1200,
    ),
    "code": ("Write a Python class for an LRU cache, with get, put and unit tests.", 300),
    "prose": ("Explain in a few paragraphs why the seasons change.", 300),
}


class Reply(NamedTuple):
    text: str
    rate: float  # tokens a second
    n_accepted: int
    n_drafted: int


def run(command: list[str]) -> Reply:
    result = subprocess.run(command, capture_output=True, check=False)
    log = result.stderr.decode(errors="replace")
    found = re.search(r"reply: \d+ tokens, ([\d.]+)/s(?:, accepted (\d+) of (\d+))?", log)
    if result.returncode or not found:
        sys.exit(log)
    text = result.stdout.decode(errors="surrogateescape")
    return Reply(text, float(found[1]), int(found[2] or 0), int(found[3] or 0))


def measure(name: str, command: list[str], flags: list[str], n_rounds: int) -> None:
    """Prints a row of the table."""
    plain, drafted = [], []
    for seed in range(n_rounds):
        plain.append(run([*command, "-s", str(seed), "--spec-type", "none"]))
        drafted.append(run([*command, "-s", str(seed), *flags]))
        if plain[-1].text != drafted[-1].text:
            sys.exit(f"{name}: the texts differ")
    gains = [b.rate / a.rate for a, b in zip(plain, drafted, strict=True)]
    print(
        f"| {name} | {statistics.median(r.rate for r in plain):.1f} "
        f"| {statistics.median(gains):.2f} | {min(gains):.2f} to {max(gains):.2f} "
        f"| {sum(r.n_accepted for r in drafted):,} of {sum(r.n_drafted for r in drafted):,} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("infer")
    parser.add_argument("model")
    parser.add_argument("--temps", default="0", help="temperatures, separated by commas")
    parser.add_argument("--tasks", default=",".join(TASKS), help="of: %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, help="the most in a reply")
    args, flags = parser.parse_known_args()
    tasks = args.tasks.split(",")
    if not set(tasks) <= set(TASKS):
        parser.error(f"the tasks are {', '.join(TASKS)}")

    command = [args.infer, "run", "-m", args.model, "-c", "4096"]
    command += ["--top-k", "0", "--top-p", "1", "--min-p", "0"]
    print("| Task | Temperature | Tokens a second without | Gain | Range | Drafts accepted |")
    print("|---|---|---|---|---|---|")
    for task in tasks:
        prompt, limit = TASKS[task]
        for temperature in args.temps.split(","):
            reply = ["--temp", temperature, "-n", str(args.tokens or limit), "-p", prompt]
            measure(f"{task} | {temperature}", [*command, *reply], flags, args.rounds)


if __name__ == "__main__":
    main()
