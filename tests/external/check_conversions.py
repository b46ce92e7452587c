"""Has llama.cpp run what `infer convert` makes of each folder in fixtures/hf, and of a GGUF."""

import argparse
import csv
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent.parent / "fixtures"
# Bounds on the NMSE from transformers. The weights are exact in F16 and BF16, but llama.cpp rounds
# activations to their type; the last two bounds are three times the most that rounding gave.
TOLERANCES = {"f16": 1e-5, "bf16": 4.6e-4, "q8_0": 1.7e-2}

# This model's rows are long enough for K-quants. Both programs run the same quantized file, and
# differ in how they round activations. The bound is three times the most that this gave.
WIDE_MODEL = FIXTURES / "models" / "llama-mixed.gguf"
WIDE_TOKENS = FIXTURES / "logits" / "llama-mixed.tokens"
QUANTIZED_TYPES = ("q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q4_0")
QUANTIZED_TOLERANCE = 2.2e-3

NEWER_FAMILIES = ("qwen4exp", "lfm3")  # which conda-forge's llama.cpp may not know


def run_all(*commands: tuple[str | Path, ...]) -> None:
    for command in commands:
        subprocess.run(command, capture_output=True, check=True, timeout=60)


def logits_error(actual_path: Path, expected_path: Path) -> float:
    expected = np.fromfile(expected_path, "<f4")
    actual = np.fromfile(actual_path, "<f4")[-len(expected) :]
    return float(np.square(actual - expected).sum() / np.square(expected).sum())


def quantized_error(infer: str, llama_logits: str, kind: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        model, ours, theirs = (Path(scratch, name) for name in ("model.gguf", "ours", "theirs"))
        run_all(
            (infer, "convert", WIDE_MODEL, "-o", model, "--type", kind),
            (infer, "logits", "-m", model, "--tokens", WIDE_TOKENS, "-o", ours),
            (llama_logits, model, WIDE_TOKENS, theirs),
        )
        return logits_error(theirs, ours)


def llama_cpp_error(infer: str, llama_logits: str, row: dict[str, str], kind: str) -> float:
    stem = FIXTURES / row["logits"]
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model.gguf"), Path(scratch, "logits.f32")
        run_all(
            (infer, "convert", FIXTURES / row["hf"], "-o", model, "--type", kind),
            (llama_logits, model, f"{stem}.tokens", out),
        )
        return logits_error(out, Path(f"{stem}.f32"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument(
        "llama_logits",
        metavar="LLAMA_LOGITS",
        help="LLAMA_LOGITS MODEL TOKENS OUT writes llama.cpp's logits as `infer logits` does ours",
    )
    arguments = parser.parse_args()
    manifest = csv.DictReader((FIXTURES / "manifest.tsv").read_text().splitlines(), delimiter="\t")

    programs = (arguments.infer, arguments.llama_logits)
    cases = [
        (f"{row['name']} {kind}", partial(llama_cpp_error, *programs, row, kind), tolerance)
        for row in manifest
        if row["hf"] != "-"
        for kind, tolerance in TOLERANCES.items()
    ] + [
        (f"llama-mixed {kind}", partial(quantized_error, *programs, kind), QUANTIZED_TOLERANCE)
        for kind in QUANTIZED_TYPES
    ]
    results = []
    for name, measure, tolerance in cases:
        try:
            error = measure()
            passed, detail = error <= tolerance, f"NMSE {error:.2e}; limit {tolerance:g}"
        except subprocess.CalledProcessError as failure:
            family = name.split()[0].split("-")[0]
            if family in NEWER_FAMILIES and f"architecture: '{family}'".encode() in failure.stderr:
                print(f"skipped {name}: this llama.cpp is older than the architecture")
                continue
            passed, detail = False, f"{failure} {failure.stderr.decode(errors='replace')}"
        results.append(passed)
        print(f"{'passed' if passed else 'failed':8}{name}: {detail}", flush=True)
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
