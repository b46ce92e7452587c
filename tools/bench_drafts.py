"""Measures what speculation gains on a real chat model, for an edit, for new code and for prose.

    python3 tools/bench_drafts.py build/infer MODEL [FLAG...]

The flags, such as -md SMALL.gguf, go to the run that speculates. Runs alternate, and are greedy.
"""

import re
import statistics
import subprocess
import sys

N_ROUNDS = 3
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


def run(command: list[str], prompt: str, limit: int) -> tuple[str, float, str]:
    """Returns the text, its tokens a second and the line of figures."""
    flags = ["--temp", "0", "-c", "4096", "-n", str(limit), "-p", prompt]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    found = re.search(r"reply: \d+ tokens, ([\d.]+)/s[^;]*", result.stderr)
    if not found:
        sys.exit(result.stderr)
    return result.stdout, float(found[1]), found[0]


def main(infer: str, model: str, *flags: str) -> None:
    command = [infer, "run", "-m", model]
    for name, task in TASKS.items():
        ratios = []
        for _ in range(N_ROUNDS):
            plain = run([*command, "--spec-type", "none"], *task)
            drafted = run([*command, *flags], *task)
            if plain[0] != drafted[0]:
                sys.exit(f"{name}: the texts differ")
            ratios.append(drafted[1] / plain[1])
        print(
            f"{name}: {statistics.median(ratios):.2f} times ({min(ratios):.2f} to "
            f"{max(ratios):.2f}); {len(plain[0].splitlines())} lines; "
            f"plain {plain[1]}/s; {drafted[2]}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
