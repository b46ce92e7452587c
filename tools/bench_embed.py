"""Compares the texts a second of infer, llama.cpp and ONNX Runtime, on 256 texts of mixed lengths.

    python3 tools/bench_embed.py build/infer MODEL.gguf --llama-server PATH \\
        --tokenizer tokenizer.json --onnx model.onnx model_quantized.onnx

Each peer first tries several settings and keeps its fastest. Then all take turns, round by round.
infer and llama.cpp get one request over loopback, and ONNX Runtime runs in this process; every time
includes tokenizing and pooling. The ONNX files must be of a BERT with mean pooling, and need
`pip install onnxruntime`.
"""

import argparse
import base64
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

N_TEXTS, FEWEST_WORDS, MOST_WORDS = 256, 4, 160
STORIES = Path(__file__).parent.parent / "tests/fixtures/heldout.txt"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Embedder = Callable[[list[str]], np.ndarray]
Setting = Callable[[], AbstractContextManager[Embedder]]


def make_texts() -> list[str]:
    """From queries to passages: the lengths are spread evenly on a logarithmic scale."""
    words, chance = STORIES.read_text(encoding="utf-8").split(), random.Random(1)
    texts = []
    for _ in range(N_TEXTS):
        length = round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** chance.random())
        start = chance.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def ask(url: str, texts: list[str]) -> np.ndarray:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with DIRECT.open(request) as response:
        items = sorted(json.load(response)["data"], key=lambda item: item["index"])
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


@contextlib.contextmanager
def server(command: list[str]) -> Iterator[Embedder]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    DIRECT.open(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.05)
            else:
                sys.exit("this did not start: " + " ".join(command))
            yield partial(ask, f"http://127.0.0.1:{port}/v1/embeddings")
        finally:
            process.terminate()


def llama_settings(program: str, model: str, threads: str) -> dict[str, Setting]:
    """Its attention spans a whole batch, so the largest batch need not be the fastest."""
    common = [program, "-m", model, "--embedding", "-t", threads, "-dev", "none", "--log-disable"]
    settings: dict[str, Setting] = {}
    for batch, slots in [(512, 1), (256, 8), (512, 16), (2048, 64)]:
        for flash in ("on", "off"):
            flags = f"-b {batch} -ub {batch} -np {slots} -c {512 * slots} -fa {flash}"
            settings[flags] = partial(server, [*common, "--cache-ram", "0", *flags.split()])
    return settings


def run_onnx(session: Any, tokenizer: Any, batch: int, texts: list[str]) -> np.ndarray:
    """Texts are sorted by length, so that a batch has little padding."""
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([len(row) for row in ids])
    pooled = []
    for start in range(0, len(ids), batch):
        rows = [ids[i] for i in order[start : start + batch]]
        tokens: np.ndarray = np.zeros((len(rows), len(rows[-1])), np.int64)
        mask, types = np.zeros_like(tokens), np.zeros_like(tokens)
        for i, row in enumerate(rows):
            tokens[i, : len(row)], mask[i, : len(row)] = row, 1
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types}
        hidden = session.run(None, inputs)[0]
        pooled.append((mask[:, None].astype(np.float32) @ hidden)[:, 0])
    sums = np.concatenate(pooled)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def onnx_settings(model: str, tokenizer_path: str, threads: str) -> dict[str, Setting]:
    os.environ["RAYON_NUM_THREADS"] = threads  # the tokenizer's
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def setting(batch: int) -> AbstractContextManager[Embedder]:
        return contextlib.nullcontext(partial(run_onnx, session, tokenizer, batch))

    return {f"sorted, in batches of {n}": partial(setting, n) for n in (1, 4, 8, 16, 32, 128)}


def rate(embed: Embedder, texts: list[str]) -> float:
    time.sleep(0.2)  # until the last engine's threads have stopped spinning
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def fastest(name: str, settings: dict[str, Setting], texts: list[str], n_trials: int) -> Setting:
    rates = {}
    for label, setting in settings.items() if n_trials else []:
        with setting() as embed:
            rates[label] = max(rate(embed, texts) for _ in range(n_trials))
        print(f"{name}, {label}: {rates[label]:.1f}", flush=True)
    best = max(settings, key=lambda label: rates.get(label, 0))
    print(f"{name} keeps {best}\n")
    return settings[best]


def compare(engines: dict[str, Embedder], texts: list[str], n_rounds: int) -> None:
    results = {name: embed(texts) for name, embed in engines.items()}  # this also warms them up
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(n_rounds):
        for name, embed in engines.items():
            rates[name].append(rate(embed, texts))
    print("| engine | texts/s | infer's ratio (least to most) | least cosine with infer |")
    print("|---|---|---|---|")
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["infer"], own, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cosine = (results[name] * results["infer"]).sum(axis=1).min()
        print(f"| {name} | {statistics.median(own):.1f} | {ratio} | {cosine:.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument("model", help="a GGUF file, for infer and llama.cpp")
    parser.add_argument("--llama-server", help="llama.cpp's program, built for this CPU")
    parser.add_argument("--onnx", nargs="+", default=[], help="ONNX files of the same model")
    parser.add_argument("--tokenizer", help="their tokenizer.json")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--trials", type=int, default=3, help="of each setting; 0 takes the first")
    parser.add_argument("--rounds", type=int, default=7)
    o = parser.parse_args()
    if o.onnx and not o.tokenizer:
        parser.error("--onnx needs --tokenizer")
    texts = make_texts()
    n_words = sum(len(text.split()) for text in texts)
    print(f"{len(texts)} texts, {n_words} words, {o.threads} threads; rates are texts a second\n")
    peers = {}
    if o.llama_server:
        peers["llama.cpp"] = llama_settings(o.llama_server, o.model, o.threads)
    for path in o.onnx:
        peers[f"ONNX Runtime, {Path(path).name}"] = onnx_settings(path, o.tokenizer, o.threads)
    ours = [o.infer, "serve", "-m", o.model, "-t", o.threads, "--device", "cpu"]
    chosen: dict[str, Setting] = {"infer": partial(server, ours)}
    chosen |= {name: fastest(name, peer, texts, o.trials) for name, peer in peers.items()}
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(setting()) for name, setting in chosen.items()}
        compare(engines, texts, o.rounds)


if __name__ == "__main__":
    main()
