"""Compares the logits that RoPE's flags give with those that they give in llama.cpp."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from compare_logits import FIXTURES, nmse

TOLERANCE = 1e-5  # as for an F16 file in check_conversions.py
YARN = {"rope-scaling": "yarn", "rope-freq-scale": 0.25}
CASES = [
    ("llama", YARN),
    ("llama", YARN | {"yarn-orig-ctx": 64}),
    ("llama", YARN | {"yarn-orig-ctx": 64, "yarn-beta-fast": 4, "yarn-beta-slow": 2}),
    ("llama", YARN | {"yarn-orig-ctx": 64, "yarn-attn-factor": 1.5}),
    ("llama", YARN | {"yarn-ext-factor": 0}),
    ("llama", {"rope-freq-scale": 0.5, "yarn-attn-factor": 1.5}),
    ("llama", {"rope-freq-base": 300}),
    ("llama-linear-rope", {"rope-scaling": "none"}),
    ("llama-linear-rope", {"rope-scaling": "yarn"}),
    ("gemma4-dense", YARN | {"yarn-orig-ctx": 64}),
    ("glm4moe", YARN | {"yarn-orig-ctx": 64}),
    ("qwen3", YARN | {"yarn-orig-ctx": 64}),
    ("qwen3moe", YARN | {"yarn-orig-ctx": 64}),
    ("qwen35", YARN | {"yarn-orig-ctx": 64}),
]


def compare(infer: str, llama_logits: str, name: str, flags: dict[str, object]) -> bool:
    model, tokens = FIXTURES / f"models/{name}.gguf", FIXTURES / f"logits/{name}.tokens"
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    variables = {flag.upper().replace("-", "_"): str(value) for flag, value in flags.items()}
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        for command in (
            [infer, "logits", "-m", model, "--tokens", tokens, "-o", ours, "-dev", "cpu", *words],
            [llama_logits, model, tokens, theirs],
        ):
            environment = os.environ | variables
            subprocess.run(command, env=environment, capture_output=True, check=True, timeout=60)
        error, effect = nmse(ours, theirs), nmse(ours, FIXTURES / f"logits/{name}.f32")
    print(f"{name} {' '.join(words)}: NMSE {error:.1e}; from the plain model, {effect:.1e}")
    return error < TOLERANCE and effect > 10 * TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument("llama_logits", metavar="LLAMA_LOGITS")
    arguments = parser.parse_args()
    results = [compare(arguments.infer, arguments.llama_logits, *case) for case in CASES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
