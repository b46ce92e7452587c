"""Checks infer against Hugging Face's libraries on a real model, which it downloads once.

If llama.cpp was built with BLAS, as conda-forge's is, LLAMA_LOGITS must use batches of under 32
tokens. Larger ones bypass the Q8_0 kernels, which are what we compare with, and multiply in f32.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import numpy as np
import serving
import torch
import transformers
from tokenizers import Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 560  # the most tokens of each of the three samples
MAX_BF16_KL = 0.001
MAX_Q8_KL_RATIO = 1.2  # to llama.cpp's, on the same file
LLAMA_CPP_BF16_LENGTH = 24  # tokens of each sample: its BF16 is slow in a build without AVX
MAX_TIE = 0.1  # between the logits of two tokens that rounding may put in either order
MAX_LOGPROB_ERROR = 0.05  # the mean, with BF16 weights
TIMEOUT_SECONDS = 600
EXIT_SKIPPED = 77  # the model could not be downloaded, so nothing was checked

LAVAPIPE = Path(__file__).parent / "lavapipe.sh"
PROSE = (Path(__file__).parent.parent / "fixtures" / "heldout.txt").read_text()
CODE = '''\
def merge_ranges(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins the ranges that touch or overlap."""
    merged = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


static size_t count_lines(const char *text, size_t size) {
\tsize_t lines = 0;
\tfor (size_t i = 0; i < size; i++) {
\t\tif (text[i] == '\\n') lines++;
\t}
\treturn lines + (size > 0 && text[size - 1] != '\\n');
}

SELECT name, COUNT(*) AS orders FROM customers JOIN sales USING (id)
WHERE total >= 19.99 GROUP BY name ORDER BY orders DESC LIMIT 10;
'''
CHAT = """\
<|im_start|>system
You are a helpful assistant. Keep your answers short.<|im_end|>
<|im_start|>user
Why does bread rise?<|im_end|>
<|im_start|>assistant
Yeast feeds on the sugars in the dough and gives off carbon dioxide. The gluten traps the gas in \
small bubbles, so the dough swells. In the oven the bubbles grow and the crumb sets.<|im_end|>
<|im_start|>user
I have 750 g of flour and want 68% hydration. How much water is that?<|im_end|>
<|im_start|>assistant
Multiply the flour by 0.68: 750 x 0.68 = 510, so use 510 g of water.<|im_end|>
<|im_start|>user
Thanks! List three reasons why a loaf might come out flat.<|im_end|>
<|im_start|>assistant
1. The yeast was old, or the water was hot enough to kill it.
2. The dough rose for too long and collapsed.
3. The flour had too little protein to hold the gas.<|im_end|>
"""


def long_text() -> str:
    """Our manual, which is longer than SmolLM2's context."""
    pages = sorted((Path(__file__).parent.parent.parent / "docs").glob("*.md"))
    return "".join(page.read_text() for page in pages)


def random_unicode(seed: int) -> str:
    """Draws evenly from the Unicode categories, with ASCII between to start and end the runs."""
    categories: dict[str, list[str]] = {}
    for character in map(chr, range(0x30000)):
        categories.setdefault(unicodedata.category(character), []).append(character)
    # The vocabulary lacks some control bytes, which Hugging Face silently drops.
    pools = [pool for name, pool in categories.items() if name not in ("Cc", "Cn", "Cs")]
    pools += [list(" \n\t\r"), list("  'sdtre"), list("0123456789.,-")] * 6
    rng = random.Random(seed)
    runs = (rng.choices(rng.choice(pools), k=rng.randint(1, 3)) for _ in range(10_000))
    return "".join(itertools.chain.from_iterable(runs))


def tokenizer_texts() -> dict[str, str]:
    return {
        "prose": PROSE,
        "code": CODE,
        "contractions": "I'm sure they'll say it's fine; WE'VE not, she'D, o'clock, ''s, don’t.",
        "numbers": "3.14159 1,000,000 -42 6.02e23 0x1F v2.10.3 a1b22  333 ½ x² Ⅻ ٣٤٥ １２３",
        "white space": "  a  b   c\t\td \n e\n\n\n  f\r\ng \r\n\r\n\u00a0h\u3000\u2003i\u2028  \n ",
        "CJK": "今天下雨，我们在家看书。明日は晴れるでしょう、カメラを持って。내일 다시 만나요!",
        "other scripts": "Ça va? Größe, cafe\u0301. Добрый день. Καλημέρα. صباح الخير नमस्ते สวัสดี",
        "emoji": "ok👍🏽 👩\u200d👩\u200d👧 🇳🇿🇯🇵 ❤\ufe0f 1\ufe0f\u20e3 🙂🙂🙂!",
        "control tokens as text": CHAT,
        "random Unicode": random_unicode(1),
    }


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=TIMEOUT_SECONDS,
        encoding="utf-8",
        errors="replace",
    ).stdout


class RealModel:
    """Each check_ method returns whether it passed, and what it found."""

    def __init__(
        self, infer: str, source: Path, scratch: Path, length: int = LENGTH, depth: int = 0
    ) -> None:
        """With a depth there is one sample, whose first `depth` positions are not compared."""
        self.infer, self.source, self.scratch = infer, source, scratch
        self.tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
        self.depth = depth
        texts = [long_text()] if depth else [PROSE, CODE, CHAT]
        self.samples = [self.tokenizer.encode(text).ids[: depth + length] for text in texts]
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.expected = [
            model(torch.tensor([ids]), logits_to_keep=len(ids) - depth).logits[0]
            for ids in self.samples
        ]

    def file(self, kind: str) -> Path:
        return self.scratch / f"{kind}.gguf"

    def mean_kl(self, write_logits: Callable[[Path, Path], object], length: int | None) -> float:
        """KL(transformers || other) in nats, over each sample's first `length` positions or all."""
        divergences = []
        tokens, out = self.scratch / "tokens.txt", self.scratch / "logits.f32"
        for ids, expected in zip(self.samples, self.expected, strict=True):
            tokens.write_text(" ".join(map(str, ids[:length])))
            out.unlink(missing_ok=True)
            write_logits(tokens, out)
            skipped_bytes = 4 * self.depth * expected.shape[1]
            written = np.fromfile(out, "<f4", offset=skipped_bytes)
            actual = torch.tensor(written.reshape(expected[:length].shape))
            for ours, theirs in zip(actual, expected[:length], strict=True):
                p, q = theirs.double().log_softmax(0), ours.double().log_softmax(0)
                divergences.append(float((p.exp() * (p - q)).sum()))
        return sum(divergences) / len(divergences)

    def infer_kl(self, kind: str) -> float:
        command = (self.infer, "logits", "-m", self.file(kind))
        return self.mean_kl(lambda ids, out: output_of(*command, "--tokens", ids, "-o", out), None)

    def llama_cpp_kl(self, program: str, kind: str, length: int | None = None) -> float:
        return self.mean_kl(lambda ids, out: output_of(program, self.file(kind), ids, out), length)

    def check_convert(self, kind: str) -> tuple[bool, str]:
        output_of(self.infer, "convert", self.source, "-o", self.file(kind), "--type", kind)
        size = self.file(kind).stat().st_size
        return size > 0, f"{size} bytes"

    def check_tokens(self, text: str, *flags: str) -> tuple[bool, str]:
        self.tokenizer.encode_special_tokens = "--special" not in flags  # true: as plain text
        expected = self.tokenizer.encode(text, add_special_tokens=False).ids
        path = self.scratch / "text.txt"
        path.write_bytes(text.encode())
        output = output_of(self.infer, "tokenize", "-m", self.file("q8_0"), "-f", path, *flags)
        actual = [int(word) for word in output.split()]
        for at, (ours, theirs) in enumerate(itertools.zip_longest(actual, expected)):
            if ours != theirs:
                near = self.tokenizer.decode(expected[max(at - 4, 0) : at + 4])
                return False, f"token {at} is {ours}, not {theirs}, near {near!a}"
        return True, f"{len(expected)} equal ids"

    def check_bf16(self) -> tuple[bool, str]:
        kl, positions = self.infer_kl("bf16"), sum(map(len, self.expected))
        return kl < MAX_BF16_KL, f"mean KL {kl:.2e} over {positions} positions; limit {MAX_BF16_KL}"

    def check_bf16_in_llama_cpp(self, llama_logits: str) -> tuple[bool, str]:
        kl = self.llama_cpp_kl(llama_logits, "bf16", LLAMA_CPP_BF16_LENGTH)
        return kl < MAX_BF16_KL, f"mean KL {kl:.2e}; limit {MAX_BF16_KL}"

    def check_q8(self, llama_logits: str) -> tuple[bool, str]:
        ours, theirs = self.infer_kl("q8_0"), self.llama_cpp_kl(llama_logits, "q8_0")
        found = f"mean KL {ours:.2e}, {ours / theirs:.2f} times llama.cpp's {theirs:.2e}"
        return ours <= MAX_Q8_KL_RATIO * theirs, f"{found}; limit {MAX_Q8_KL_RATIO}"

    def check_logprobs(self) -> tuple[bool, str]:
        """The server's ten likeliest tokens, at every tenth position of the chat's start."""
        serving.INFER = self.infer
        errors, flags = [], ("-c", 512, "--device", "cpu")
        with serving.Server(*flags, model=self.file("bf16"), template=None) as server:
            for size in range(10, 101, 10):
                body = {"prompt": self.samples[-1][:size], "max_tokens": 1, "logprobs": 10}
                (entry,) = server.ask(serving.TEXT, body)[1]["choices"][0]["logprobs"]["content"]
                row = self.expected[-1][size - 1].double().log_softmax(0)
                errors += [abs(t["logprob"] - float(row[t["id"]])) for t in entry["top_logprobs"]]
        mean = sum(errors) / len(errors)
        found = f"mean error {mean:.4f} over {len(errors)} tokens; limit {MAX_LOGPROB_ERROR}"
        return mean < MAX_LOGPROB_ERROR, found

    def check_answer(self, kind: str) -> tuple[bool, str]:
        flags = ("-p", "What is the capital of France?", "--temp", "0", "-n", "32")
        answer = output_of(self.infer, "run", "-m", self.file(kind), *flags)
        return "Paris" in answer, repr(answer.strip())

    def check_vulkan_text(self) -> tuple[bool, str]:
        prompt = "<|im_start|>user\nWhy does bread rise?<|im_end|>\n<|im_start|>assistant\n"
        model = ("-m", self.file("q8_0"))
        run = (self.infer, "run", *model, "--raw", "-p", prompt, "--temp", "0", "-n", "32")
        ours = output_of("sh", LAVAPIPE, *run, "--ignore-eos", "--device", "vulkan", "-ngl", "all")
        cpus = output_of(*run, "--ignore-eos", "--device", "cpu")
        if ours == cpus:
            return len(ours.split()) > 10, f"both write {ours.strip()!r}"
        self.tokenizer.encode_special_tokens = False
        actual, expected = (self.tokenizer.encode(prompt + text).ids for text in (ours, cpus))
        at = len(list(itertools.takewhile(bool, map(int.__eq__, actual, expected))))
        tokens, out = self.scratch / "tokens.txt", self.scratch / "logits.f32"
        tokens.write_text(" ".join(map(str, expected[:at])))
        output_of(self.infer, "logits", *model, "--device", "cpu", "--tokens", tokens, "-o", out)
        logits = np.fromfile(out, "<f4").reshape(at, -1)[-1]
        gap = float(logits.max() - logits[actual[at]])
        shared = self.tokenizer.decode(expected[:at])
        return gap < MAX_TIE, f"they part after {shared!r}, by {gap:.3f}; limit {MAX_TIE}"


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def run(self, name: str, check: Callable[..., tuple[bool, str]], *arguments: str) -> None:
        try:
            passed, detail = check(*arguments)
        except subprocess.CalledProcessError as error:
            passed, detail = False, f"{error} {error.stderr.strip()[-500:]}"
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            passed, detail = False, str(error)
        outcome = "passed" if passed else "failed"
        self.counts[outcome] += 1
        print(f"{outcome:8}{name}: {detail}", flush=True)


def run_checks(tally: Tally, model: RealModel, llama_logits: str) -> None:
    for kind in ("bf16", "q8_0"):
        tally.run(f"convert to {kind}", model.check_convert, kind)
    for name, text in tokenizer_texts().items():
        tally.run(f"tokenize {name}", model.check_tokens, text)
    tally.run("tokenize --special", model.check_tokens, CHAT, "--special")
    tally.run("bf16 logits", model.check_bf16)
    tally.run("the server's logprobs", model.check_logprobs)
    tally.run("bf16 in llama.cpp", model.check_bf16_in_llama_cpp, llama_logits)
    tally.run("q8_0 logits", model.check_q8, llama_logits)
    for kind in ("bf16", "q8_0"):
        tally.run(f"{kind} answer", model.check_answer, kind)
    if not os.environ.get("CHECK_FULL"):
        print("skipped greedy text on Vulkan: CHECK_FULL is not set")
    elif os.environ.get("LAVAPIPE_PREFIX"):
        tally.run("greedy text on Vulkan", model.check_vulkan_text)
    else:
        print("skipped greedy text on Vulkan: LAVAPIPE_PREFIX is not set")


def download(folder: str | None) -> Path | None:
    try:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            path = huggingface_hub.hf_hub_download(REPOSITORY, name, local_dir=folder)
    except Exception as error:  # the client's network errors share no narrower class
        print(f"skipped every check: cannot download {REPOSITORY}: {error}")
        return None
    return Path(path).parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("infer", metavar="INFER_BINARY")
    parser.add_argument(
        "llama_logits",
        metavar="LLAMA_LOGITS",
        help="LLAMA_LOGITS MODEL TOKENS OUT writes llama.cpp's logits as `infer logits` does ours",
    )
    parser.add_argument("--folder", help="keep the model here, not in Hugging Face's cache")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # a row of logits is too little work to share
    transformers.logging.disable_progress_bar()

    source = download(arguments.folder)
    if not source:
        return EXIT_SKIPPED

    tally = Tally()
    with tempfile.TemporaryDirectory() as scratch:
        model = RealModel(arguments.infer, source, Path(scratch))
        run_checks(tally, model, arguments.llama_logits)
    print(f"{tally.counts['passed']} passed, {tally.counts['failed']} failed")
    return 1 if tally.counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
