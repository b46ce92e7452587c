"""Counts what Qwen3.6-35B-A3B costs on the emulated GPU, from a model with 4 of its 40 layers.

Three of every four layers are delta nets and the last has attention, so the whole model is the four
layers ten times, with one embedding and one LM head. Every workgroup that is counted is run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from counts import Dispatch, print_buffers, print_shaders, read_steps, total

REPEATS = 10
ATTENTION_BATCH = 512


def run(infer: str, model: str, counts: Path, flags: str, only: str = "") -> list[list[Dispatch]]:
    """Runs `infer bench` with no poison, so that leaving shaders out makes no NaN."""
    bench = [infer, "bench", "-m", model, "--device", "vulkan", "-r", "1", "--no-warmup", "-t", "1"]
    variables = {"RDNA_COUNTS": str(counts), "RDNA_POISON": "none", "RDNA_ONLY": only}
    result = subprocess.run(
        ["sh", Path(__file__).with_name("run.sh"), *bench, *flags.split()],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        sys.exit(result.stderr)
    return read_steps(counts)


def split_step(step: list[Dispatch]) -> tuple[list[Dispatch], list[Dispatch]]:
    """Returns the layers' dispatches, and the others.

    The embedding is the first. The LM head reads the most weights, and starts at a barrier.
    """
    head = max(range(len(step)), key=lambda i: step[i].counts["weights"])
    while not step[head].counts["barriers"]:
        head -= 1
    return step[1:head], step[:1] + step[head:]


def extend_token(step: list[Dispatch]) -> list[Dispatch]:
    layers, others = split_step(step)
    return REPEATS * layers + others


def extend_prompt(step: list[Dispatch]) -> list[Dispatch]:
    """The last layer's experts see only the last row, so the third's stand for them elsewhere.

    A block ends where it writes the residual, which is the buffer that the embedding wrote.
    """
    layers, others = split_step(step)
    residual = max(step[0].traffic, key=lambda t: t.written)
    written = [sum(t.written for t in d.traffic if t.buffer == residual.buffer) for d in layers]
    ends = [i + 1 for i, n in enumerate(written) if n > residual.written / 2]
    if len(ends) < 7 or len(ends) % 3 != 1:
        sys.exit(f"the residual is written {len(ends)} times, which does not fit 4 layers")
    experts = layers[ends[-1 - len(ends) // 3] : ends[-2]]
    return REPEATS * layers[: ends[-1]] + (REPEATS - 1) * experts + layers[ends[-1] :] + others


def report_token(step: list[Dispatch], is_verbose: bool) -> None:
    if is_verbose:
        print_shaders(extend_token(step), by_pipeline=True)
    for n_layers, dispatches in ((4, step), (40, extend_token(step))):
        counts = total(dispatches)
        print(
            f"a decoded token, {n_layers:2} layers: {counts['barriers']} barriers, "
            f"{counts['dispatches']} dispatches, {counts['instructions'] / 1e6:.2f} M instructions"
        )


def report_prompt(step: list[Dispatch], n_tokens: int, is_verbose: bool) -> None:
    if is_verbose:
        print_shaders(extend_prompt(step), by_pipeline=True)
        print_buffers(extend_prompt(step))
    for n_layers, dispatches in ((4, step), (40, extend_prompt(step))):
        counts = total(dispatches)
        print(
            f"a token of a prompt of {n_tokens}, {n_layers:2} layers: "
            f"{counts['activations'] / n_tokens / 1e6:.2f} MB of activations and KV, "
            f"{counts['instructions'] / n_tokens / 1e6:.2f} M instructions"
        )


def report_attention(steps: list[list[Dispatch]]) -> None:
    """The last two batches differ only in their depth. The grid's third axis splits the keys."""
    shallow, deep = steps[-2:]
    if [d.grid for d in shallow] != [d.grid for d in deep]:
        sys.exit("attention's grid changes with the depth, so its counts cannot be subtracted")
    n_tiles = sum(d.grid[0] * d.grid[1] for d in deep) * ATTENTION_BATCH / 64
    more = total(deep) - total(shallow)
    print(
        f"attention in a prompt, for a workgroup and 64 keys: "
        f"{more['workgroup_barriers'] / n_tiles:.1f} barriers, "
        f"{more['instructions'] / n_tiles:.0f} instructions, {more['matrix'] / n_tiles:.0f} WMMA"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument("model", help="a GGUF file of that shape, with 4 layers")
    parser.add_argument("--only", choices=("decode", "prompt", "attention"))
    parser.add_argument("-p", type=int, default=512, help="the prompt's tokens, in one batch")
    parser.add_argument("-v", action="store_true", help="show each pipeline, for 40 layers")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files of counts in")
    a = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = a.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if a.only in (None, "decode"):
            report_token(run(a.infer, a.model, folder / "decode.tsv", "-p 0 -n 1")[-1], a.v)
        if a.only in (None, "attention"):
            flags = f"-p {3 * ATTENTION_BATCH} -b {ATTENTION_BATCH} -n 0"
            report_attention(run(a.infer, a.model, folder / "attention.tsv", flags, "attend"))
        if a.only in (None, "prompt"):
            steps = run(a.infer, a.model, folder / "prompt.tsv", f"-p {a.p} -b {a.p} -n 0")
            report_prompt(steps[-1], a.p, a.v)


if __name__ == "__main__":
    main()
