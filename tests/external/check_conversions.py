"""Has llama.cpp run what `infer convert` makes of each folder in fixtures/hf."""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent.parent / "fixtures"
# Bounds on the NMSE from transformers. The weights are exact in F16 and BF16, but llama.cpp rounds
# activations to their type; the last two bounds are three times the most that rounding gave.
TOLERANCES = {"f16": 1e-5, "bf16": 4.6e-4, "q8_0": 1.7e-2}


def llama_cpp_error(infer: str, llama_logits: str, row: dict[str, str], kind: str) -> float:
    stem = FIXTURES / row["logits"]
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model.gguf"), Path(scratch, "logits.f32")
        for command in (
            (infer, "convert", FIXTURES / row["hf"], "-o", model, "--type", kind),
            (llama_logits, model, f"{stem}.tokens", out),
        ):
            subprocess.run(command, capture_output=True, check=True, timeout=60)
        expected = np.fromfile(f"{stem}.f32", "<f4")
        actual = np.fromfile(out, "<f4")[-len(expected) :]
    return float(np.square(actual - expected).sum() / np.square(expected).sum())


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

    results = []
    for row in (row for row in manifest if row["hf"] != "-"):
        for kind, tolerance in TOLERANCES.items():
            try:
                error = llama_cpp_error(arguments.infer, arguments.llama_logits, row, kind)
                passed, detail = error <= tolerance, f"NMSE {error:.2e}; limit {tolerance:g}"
            except subprocess.CalledProcessError as failure:
                passed, detail = False, f"{failure} {failure.stderr.decode(errors='replace')}"
            results.append(passed)
            print(f"{'passed' if passed else 'failed':8}{row['name']} {kind}: {detail}", flush=True)
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
