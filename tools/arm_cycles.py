"""Prints the table in docs/arm.md: llvm-mca's cycles for the hot loops of the Arm tiers.

    python tools/arm_cycles.py [--cc 'clang --target=aarch64-linux-gnu'] [--mca llvm-mca-19]

It needs LLVM 19 or later, since earlier versions lack models of some of these cores. A star marks a
loop that keeps a vector on the stack.
"""

import argparse
import re
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ITERATIONS = 100
# The byte multiply-adds of each instruction.
PRODUCTS = {"smull": 8, "smull2": 8, "smlal": 8, "smlal2": 8, "sdot": 16, "smmla": 32}
# For each tier: its cores, the tier whose code runs one token, and a loop of nothing but products.
TIERS = {
    "neon": (["cortex-a72"], "neon", "smlal v{}.8h, v30.8b, v31.8b"),
    "dotprod": (["neoverse-n1"], "dotprod", "sdot v{}.4s, v30.16b, v31.4b[0]"),
    "i8mm": (
        ["neoverse-n2", "neoverse-v1", "neoverse-v2", "ampere1"],
        "dotprod",
        "smmla v{}.4s, v30.16b, v31.16b",
    ),
}


def run(command: list[str], given: str = "") -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT
    ).stdout


def count_products(loop: list[str]) -> int:
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop if ".8h" in line or ".4s" in line)


def hot_loop(assembly: str, function: str) -> list[str]:
    """Returns the loop without inner labels that multiplies most and, of those, loads least."""
    body = assembly.split(f"\n{function}:")[1].split(".cfi_endproc")[0]
    loops = []
    for label, text in re.findall(r"^(\.L\w+):(.*?)(?=^\.L\w+:|\Z)", body, re.M | re.S):
        lines = [line.split("//")[0].strip() for line in text.splitlines()]
        lines = [line for line in lines if line and not line.startswith((".", "#"))]
        ends = [i for i, line in enumerate(lines) if line.endswith(label)]
        loops += [lines[: end + 1] for end in ends]
    return max(loops, key=lambda lines: (count_products(lines), -len(lines)))


def uses_stack(loop: list[str]) -> bool:
    return any(re.search(r"\b[qds]\d+, \[sp", line) for line in loop)


def cycles(mca: str, core: str, loop: list[str]) -> float:
    """Returns the cycles for 1,024 multiply-adds: a group of a panel, for one token."""
    flags = ["-mtriple=aarch64", f"-mcpu={core}", "-mattr=+i8mm", f"-iterations={ITERATIONS}"]
    report = run([mca, *flags], "\n".join(loop))
    total = int(report.split("Total Cycles:")[1].split()[0])
    return total / ITERATIONS * 1024 / count_products(loop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cc", default="aarch64-linux-gnu-gcc")
    parser.add_argument("--mca", default="llvm-mca-19")
    args = parser.parse_args()
    flags = ["-std=c11", "-O2", "-I.", "-Isrc", "-S", "-o", "-", "src/cpu/arm.c"]
    assembly = run([*shlex.split(args.cc), *flags])
    print("| Core | Tier | Peak | Q4_K prefill | Q8_0 prefill | Q4_K decode | Q8_0 decode |")
    print("|---|---|---|---|---|---|---|")
    for tier, (cores, one, product) in TIERS.items():
        names = [f"{tier}_tile_min", f"{tier}_tile", f"{one}_one_Q4_K", f"{one}_one_Q8_0"]
        for core in cores:
            peak = cycles(args.mca, core, [product.format(i) for i in range(24)] * 8)
            cells = [core, tier, f"{peak:.0f}"]
            for loop in (hot_loop(assembly, name) for name in names):
                taken = cycles(args.mca, core, loop)
                cells.append(f"{taken:.0f} ({peak / taken:.0%})" + "*" * uses_stack(loop))
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
