"""Checks that quantized weights and KV caches cost us no more accuracy than they do llama.cpp.

LLAMA_LOGITS must read the GGUF id of its cache's type from the variable CACHE_TYPE.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from check_real_model import (
    EXIT_SKIPPED,
    LENGTH,
    MAX_Q8_KL_RATIO,
    RealModel,
    Tally,
    download,
    output_of,
)

# GGUF's ids. llama.cpp has no i16 cache, so that is compared with its f16.
CACHE_TYPES = {"i16": 1, "f16": 1, "q8_0": 8, "q4_0": 2}
CASES = [("q8_0", "i16"), ("q4_k_m", "i16"), ("q8_0", "f16"), ("q8_0", "q8_0"), ("q8_0", "q4_0")]


def compare(model: RealModel, llama_logits: str, kind: str, cache: str) -> tuple[bool, str]:
    command = (model.infer, "logits", "-m", model.file(kind), "-ctk", cache, "-ctv", cache)
    ours = model.mean_kl(lambda ids, out: output_of(*command, "--tokens", ids, "-o", out), None)
    os.environ["CACHE_TYPE"] = str(CACHE_TYPES[cache])
    theirs = model.llama_cpp_kl(llama_logits, kind)
    found = f"mean KL {ours:.2e}, {ours / theirs:.2f} times llama.cpp's {theirs:.2e}"
    return ours <= MAX_Q8_KL_RATIO * theirs, f"{found}; limit {MAX_Q8_KL_RATIO}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("infer", "llama_logits", "llama_quantize"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument("--model", type=Path, help="a checkpoint's folder, in place of SmolLM2")
    parser.add_argument("--length", type=int, default=LENGTH, help="tokens of each of 3 samples")
    parser.add_argument(
        "--quick", action="store_true", help="only BF16 and Q8_0, with the default cache"
    )
    parser.add_argument("--depth", type=int, default=0, help="compare after this many tokens")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    source = arguments.model or download(None)
    if not source:
        return EXIT_SKIPPED

    tally = Tally()
    with tempfile.TemporaryDirectory() as scratch:
        model = RealModel(arguments.infer, source, Path(scratch), arguments.length, arguments.depth)
        for kind in ("bf16", "q8_0"):
            model.check_convert(kind)
        tally.run("bf16 against its limit", model.check_bf16)
        if not arguments.quick:
            output_of(arguments.llama_quantize, model.file("bf16"), model.file("q4_k_m"), "Q4_K_M")
        for kind, cache in CASES[:1] if arguments.quick else CASES:
            name = f"{kind} with a cache of {cache}"
            tally.run(
                name, lambda *case: compare(model, *case), arguments.llama_logits, kind, cache
            )
    return 1 if tally.counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
