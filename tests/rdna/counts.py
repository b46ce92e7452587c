"""Sums a file that the emulator wrote to RDNA_COUNTS, step by step.

A step is what the GPU does between two waits of the host, such as one token.
"""

import argparse
import csv
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

COUNTED = (
    "barriers",
    "instructions",
    "vector",
    "matrix",
    "loads",
    "shared",
    "bytes_loaded",
    "bytes_stored",
    "workgroup_barriers",
)
KINDS = ("weights", "state", "activations")


@dataclass
class Traffic:
    """The distinct bytes of one buffer that one dispatch read and wrote."""

    buffer: int
    is_mapped: bool
    size: int
    read: int
    written: int


@dataclass
class Dispatch:
    name: str
    grid: list[int]
    counts: Counter[str]  # COUNTED, and the distinct bytes of each of KINDS
    traffic: list[Traffic]

    @property
    def shader(self) -> str:
        return self.name.split()[0]


def parse_traffic(text: str) -> Traffic:
    buffer, place, size, read, written = text.split(":")
    return Traffic(int(buffer), place == "mapped", int(size), int(read), int(written))


def classify(dispatches: list[Dispatch]) -> dict[int, str]:
    """On unified memory the host maps weights and sessions' state, and only state is written.

    The rest holds activations and the KV cache's pages.
    """
    traffic = [t for d in dispatches for t in d.traffic]
    written = {t.buffer for t in traffic if t.written}
    mapped = {t.buffer: "state" if t.buffer in written else "weights" for t in traffic}
    return {t.buffer: mapped[t.buffer] if t.is_mapped else "activations" for t in traffic}


def read_steps(path: Path) -> list[list[Dispatch]]:
    """Returns the shaders' dispatches in each step that has any.

    Copies are left out, and so is the barrier between them and a step's first dispatch.
    """
    steps = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        if row["shader"] != "copy":
            counts = Counter({column: int(row[column]) for column in COUNTED}, dispatches=1)
            grid = [int(n) for n in row["grid"].split("x")]
            traffic = [parse_traffic(text) for text in row["buffers"].split()]
            steps[row["step"]].append(Dispatch(row["shader"], grid, counts, traffic))
    kinds = classify([d for step in steps.values() for d in step])
    for step in steps.values():
        step[0].counts["barriers"] = 0
        for d in step:
            for t in d.traffic:
                d.counts[kinds[t.buffer]] += t.read + t.written
    return list(steps.values())


def total(dispatches: list[Dispatch]) -> Counter[str]:
    return sum((d.counts for d in dispatches), Counter())


def print_shaders(dispatches: list[Dispatch], by_pipeline: bool = False) -> None:
    groups = defaultdict(list)
    for d in dispatches:
        groups[d.name if by_pipeline else d.shader].append(d)
    groups["all"] = dispatches
    columns = ("dispatches", *COUNTED, *KINDS)
    widths = {column: max(len(column), 11) for column in columns}
    print(*(column.rjust(width) for column, width in widths.items()), " shader")
    for name, group in groups.items():
        counts = total(group)
        print(*(f"{counts[column]:{width}}" for column, width in widths.items()), f" {name}")


def print_buffers(dispatches: list[Dispatch]) -> None:
    kinds = classify(dispatches)
    buffers = defaultdict(list)
    for d in dispatches:
        for t in d.traffic:
            buffers[t.buffer].append(t)
    print(f"{'buffer':>11} {'size':>11} {'read':>11} {'written':>11}  kind")
    for number, traffic in sorted(buffers.items()):
        read, written = sum(t.read for t in traffic), sum(t.written for t in traffic)
        print(f"{number:11} {traffic[0].size:11} {read:11} {written:11}  {kinds[number]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--pipelines", action="store_true", help="a line for each pipeline")
    parser.add_argument("--buffers", action="store_true", help="distinct bytes by buffer too")
    arguments = parser.parse_args()
    for number, step in enumerate(read_steps(arguments.file), 1):
        print(f"\nstep {number}")
        print_shaders(step, arguments.pipelines)
        if arguments.buffers:
            print_buffers(step)


if __name__ == "__main__":
    main()
