"""Converts published embedding models and a reranker to Q8_0, and compares them with transformers.

With --full it takes more texts, and tokenizes every character with each setting of the normalizer.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from check_real_model import EXIT_SKIPPED, PROSE, tokenizer_texts
from tokenizers import Tokenizer, normalizers

EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FILES = ["*.json", "model.safetensors"]
MIN_COSINE = 0.999
MAX_SCORE_ERROR = 0.1  # of logits that span about 20
MAX_TIE = 0.03  # between the scores of two documents that rounding may put in either order

SAMPLES = list(tokenizer_texts().values())
QUERIES = ["Why does bread rise?", "how many people live in berlin", "What is a café crème?"]
DOCUMENTS = [
    "Yeast feeds on the sugars in the dough and gives off carbon dioxide, so the dough swells.",
    "Bread is a staple food that is baked from a dough of flour and water.",
    "The sun rises in the east because the Earth turns towards it.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Berlin is well known for its museums.",
    "About 8.8 million people live in London.",
    "A café crème is an espresso with hot cream or milk, as served in Paris.",
    "Crème brûlée is a custard under a layer of burnt sugar.",
]


def report(passed: bool, line: str) -> bool:
    print("passed" if passed else "FAILED", line)
    return passed


def tokenize(infer: str, model: Path, text: str, *flags: str) -> list[int]:
    path = model.with_suffix(".txt")
    path.write_bytes(text.encode())
    command = [infer, "tokenize", "-m", str(model), "-f", str(path), *flags]
    return [int(word) for word in subprocess.check_output(command).split()]


def load_tokenizer(folder: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_ids(infer: str, model: Path, tokenizer: Tokenizer, text: str, *flags: str) -> bool:
    expected = tokenizer.encode(text, add_special_tokens=False).ids
    is_same = tokenize(infer, model, text, *flags) == expected
    return report(is_same, f"{model.stem}: {len(expected)} ids {' '.join(flags)}".strip())


def check_every_character(infer: str, model: Path, tokenizer: Tokenizer) -> list[bool]:
    codes = [c for c in range(1, sys.maxunicode + 1) if c < 0x32000 or c % 97 == 0]
    text = " ".join(f"a{chr(c)}b {chr(c)}" for c in codes if not 0xD800 <= c < 0xE000)
    results = []
    for lowers, strips in [(True, True), (True, False), (False, True), (False, False)]:
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
        keys = {"lowercase": lowers, "strip_accents": strips}
        edits = [f"tokenizer.ggml.normalizer.{k}=bool:{str(v).lower()}" for k, v in keys.items()]
        results.append(check_ids(infer, model, tokenizer, text, "--override-kv", ",".join(edits)))
    return results


def embed(program: str, model: Path, texts: list[str], *query: str) -> Any:
    given = "".join(text + "\0" for text in texts).encode()
    output = subprocess.check_output([program, str(model), *query], input=given)
    return np.frombuffer(output, np.float32).reshape(len(texts), -1)


def varied_texts(n_passages: int) -> list[str]:
    """Short texts of all kinds, and passages of 1 to 170 words."""
    rng = random.Random(1)
    words = PROSE.split()
    texts = ["", *QUERIES, *DOCUMENTS]
    texts += [text[:200] for text in SAMPLES]
    for index in range(n_passages):
        length = round(170 ** (index / (n_passages - 1)))
        start = rng.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def check_cosines(program: str, model: Path, folder: str, texts: list[str]) -> bool:
    tokenizer, reference = load_tokenizer(folder), transformers.BertModel.from_pretrained(folder)
    cosines = []
    for text, ours in zip(texts, embed(program, model, texts), strict=True):
        mean = reference(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0].mean(0)
        cosines.append(float(ours @ (mean / mean.norm()).numpy()))
    line = f"{model.stem}: the least of {len(texts)} cosines is {min(cosines):.5f}"
    return report(min(cosines) >= MIN_COSINE, line)


def check_ranking(program: str, model: Path, query: str, tokenizer: Any, reference: Any) -> bool:
    inputs = tokenizer([query] * len(DOCUMENTS), DOCUMENTS, padding=True, return_tensors="pt")
    expected = reference(**inputs).logits[:, 0].numpy()
    ours = embed(program, model, DOCUMENTS, query)[:, 0]
    error = float(np.abs(ours - expected).max())
    in_our_order = expected[np.argsort(ours)]
    gap = float((np.maximum.accumulate(in_our_order) - in_our_order).max())
    order = f"documents {gap:.4f} apart change places" if gap else "the order is the same"
    line = f"{model.stem}: scores are within {error:.3f}, and {order}"
    return report(error <= MAX_SCORE_ERROR and gap <= MAX_TIE, line)


def check_model(arguments: argparse.Namespace, name: str, folder: str, model: Path) -> list[bool]:
    infer, program = arguments.infer, arguments.embed_texts
    command = [infer, "convert", folder, "-o", str(model), "--type", "q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    results = [check_ids(infer, model, load_tokenizer(folder), " ".join(SAMPLES))]
    if name == RERANKER:
        tokenizer = transformers.BertTokenizer.from_pretrained(folder)
        reference = transformers.BertForSequenceClassification.from_pretrained(folder)
        return results + [check_ranking(program, model, q, tokenizer, reference) for q in QUERIES]
    texts = varied_texts(256 if arguments.full else 8)
    results.append(check_cosines(program, model, folder, texts))
    if arguments.full and name == EMBEDDERS[0]:
        results += check_every_character(infer, model, load_tokenizer(folder))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer")
    parser.add_argument("embed_texts")
    parser.add_argument("--full", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    try:
        folders = {
            name: huggingface_hub.snapshot_download(name, allow_patterns=FILES)
            for name in [*EMBEDDERS, RERANKER]
        }
    except OSError as error:
        print(error)
        return EXIT_SKIPPED
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, folder in folders.items():
            model = Path(scratch) / f"{name.split('/')[1]}.gguf"
            results += check_model(arguments, name, folder, model)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
