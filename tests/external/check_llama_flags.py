"""Gives infer every flag and variable in the help of llama.cpp's programs, and finds none unknown.

Each must be followed, accepted or refused with advice, and must take as many values as llama.cpp's.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# llama-cli holds a conversation, or with some flags gives one reply.
COMMANDS = {
    "llama-server": ["serve"],
    "llama-cli": ["chat", "run"],
    "llama-bench": ["bench"],
    "rpc-server": ["worker"],
}
NAME = r"--?[a-zA-Z][\w.-]*"


@dataclass
class Flag:
    names: list[str]
    takes_value: bool
    variable: str | None = None
    default: str | None = None


def flags_in_help(text: str) -> list[Flag]:
    flags = []
    for entry in re.split(r"\n(?= {0,2}--?[a-zA-Z])", "\n" + text)[1:]:
        head = re.match(rf" *({NAME}(?:(?:, *| ){NAME})*)( [^ \n])?", entry)
        assert head, entry
        variable = re.search(r"\(env: (LLAMA_\w+)\)", entry)
        default = re.search(r"\(default:\s+(-?[\d.]+|[a-z_]+(?:;\w+)+)[,)]", entry)
        flag = Flag(re.findall(NAME, head[1]), bool(head[2]))
        flag.variable = variable[1] if variable else None
        flag.default = default[1] if default and flag.takes_value else None
        flags.append(flag)
    return flags


def outcome(infer: str, command: str, words: list[str], variables: dict[str, str]) -> str:
    """--version ends the line, so nothing is loaded, and it shows unless it is taken as a value."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    line = [infer, command, *words, "--version"]
    run = subprocess.run(line, env=clean | variables, capture_output=True, text=True, timeout=60)
    if re.search("unknown flag|not a flag of|no flag's|unexpected argument|--version", run.stderr):
        return "wrong: " + run.stderr.splitlines()[0]
    if run.returncode == 0 and run.stdout:
        return "taken"
    if run.returncode == 2 and re.search(r"is not supported: .+; .+", run.stderr):
        return "refused"
    if run.returncode == 2 and re.search(r" takes .+, not '1'|cannot open 1: ", run.stderr):
        return "taken"  # it is followed, and 1 is no value of it
    return f"wrong: status {run.returncode}, {run.stderr.strip()}"


def outcomes(infer: str, command: str, flag: Flag) -> dict[str, str]:
    value = [flag.default or "1"] if flag.takes_value else []
    found = {name: outcome(infer, command, [name, *value], {}) for name in flag.names}
    if flag.default and "refused" in found.values():
        found[flag.names[0]] = f"wrong: its default, {flag.default}, is refused"
    if flag.variable:
        # A variable of another command is passed over, so its flag must also have been known.
        variables = {flag.variable: flag.default or "1"}
        found[flag.variable] = outcome(infer, command, [], variables)
        if found[flag.variable] != found[flag.names[0]]:
            found[flag.variable] = f"wrong: {found[flag.variable]}, unlike {flag.names[0]}"
    return found


def check(infer: str, program: str, flags: list[Flag]) -> bool:
    counts: Counter[str] = Counter()
    for flag in flags:
        for command in COMMANDS[program]:
            for name, result in outcomes(infer, command, flag).items():
                if result.startswith("wrong"):
                    print(f"{program} {name}, as infer {command}: {result}")
                if command == COMMANDS[program][0] or result.startswith("wrong"):
                    counts[result.split(":")[0]] += 1
    print(f"{program}: {counts.total()} names and variables, {dict(counts)}")
    return len(flags) > 5 and not counts["wrong"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    arguments = parser.parse_args()
    results = []
    for program in COMMANDS:
        if path := next(arguments.programs.glob(f"*{program}"), None):
            run = subprocess.run([path, "--help"], capture_output=True, text=True, timeout=60)
            flags = flags_in_help(run.stdout or run.stderr)
            results.append(check(arguments.infer, program, flags))
        else:
            print(f"skipped the help of {program}: this build of llama.cpp lacks it")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
