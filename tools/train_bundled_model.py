"""Trains models/bundled.gguf on books in plain text. models/README.md lists the ones we used."""

import argparse
import functools
import itertools
import random
import re
import sys
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.qwen3_5 import modeling_qwen3_5

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "fixtures"))
import bundled
import vocabulary

STEP_TOKENS = bundled.CONTEXT
# Short rows teach fastest; an occasional long one teaches the far positions.
ROW_LENGTHS = (128, 256, 128, 256, 128, 256, 128, bundled.CONTEXT)
CHAT_SHARE = 0.3
SYSTEM_PROMPTS = ("You are a helpful assistant.", "You tell stories.", "Answer briefly.")
STORY_REQUESTS = (
    "Tell me a story.",
    "Tell me a short story.",
    "Write a fairy tale.",
    "Can you tell me another one?",
    "Hello!",
    "hi",
)
FOLLOW_UPS = ("Go on.", "What happened next?", "And then?", "Why?", "tell me more")


def read_paragraphs(path: Path) -> list[str]:
    """Returns the prose, unwrapped, without Project Gutenberg's frame, titles, verse or notes."""
    text = path.read_text(encoding="utf-8-sig")
    text = re.split(r"\*\*\* ?START OF.*", text)[-1]
    text = re.split(r"\*\*\* ?END OF|End of (?:the )?Project Gutenberg", text)[0]
    text = text.translate(str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "_"))
    text = re.sub(r"(?<![A-Za-z])'|'(?![A-Za-z])", '"', text)  # one style of quotation mark
    blocks = [block for block in re.split(r"\n\n+", text) if not block.startswith(" ")]
    paragraphs = [" ".join(re.sub(r"\(\d+\)", "", block).split()) for block in blocks]
    return [p for p in paragraphs if re.fullmatch(r'["A-Z].*[a-z].* .*[.!?:"]', p)]


def first_sentences(paragraph: str, count: int) -> str:
    """Up to `count` sentences: fewer if they would make a long reply."""
    sentences = re.split(r'(?:(?<=[.!?])|(?<=[.!?]")) (?=["A-Z])', paragraph)[:count]
    while len(sentences) > 1 and sum(map(len, sentences)) > 300:
        sentences.pop()
    return " ".join(sentences)


class Corpus:
    """Draws rows of tokens: passages as they stand, or paragraphs dressed as ChatML turns."""

    def __init__(self, paragraphs: list[str], tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.rng = random.Random(0)
        encoded = tokenizer([paragraph + "\n\n" for paragraph in paragraphs]).input_ids
        self.tokens = list(itertools.chain.from_iterable(encoded))
        self.starts = [0, *itertools.accumulate(map(len, encoded))]
        self.replies = [r for p in paragraphs if 60 <= len(r := first_sentences(p, 3)) <= 300]
        self.openings = [r for r in self.replies if re.match(r"(?i)once |there .{0,8}once", r)]

    def passage(self, length: int) -> list[int]:
        start = min(self.rng.choice(self.starts), len(self.tokens) - length)
        return self.tokens[start : start + length]

    def exchange(self) -> tuple[str, str]:
        kind, index = self.rng.random(), self.rng.randrange(1, len(self.replies))
        if kind < 0.2 and self.openings:
            return self.rng.choice(STORY_REQUESTS), self.rng.choice(self.openings)
        if kind < 0.4:
            return self.rng.choice(FOLLOW_UPS), self.replies[index]
        words = first_sentences(self.replies[index - 1], 1).replace('"', "").split()
        return " ".join(words[: self.rng.randint(3, 20)]), self.replies[index]

    def conversation(self, length: int) -> list[int]:
        def turn(role: str, content: str) -> list[int]:
            message = {"role": role, "content": content}
            return self.tokenizer.apply_chat_template([message], return_dict=False)

        row = turn("system", self.rng.choice(SYSTEM_PROMPTS)) if self.rng.random() < 0.2 else []
        while len(row) < length:
            request, reply = self.exchange()
            row += turn("user", request) + turn("assistant", reply)
        return row[:length]

    def batch(self, length: int) -> torch.Tensor:
        chats = [self.rng.random() < CHAT_SHARE for _ in range(STEP_TOKENS // length)]
        return torch.tensor(
            [self.conversation(length) if c else self.passage(length) for c in chats]
        )


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made orthogonal (Jordan and others, 2024).

    PyTorch's own version iterates in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, matrices: list[torch.Tensor], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]

    @staticmethod
    def orthogonalize(update: torch.Tensor) -> torch.Tensor:
        tall = update.shape[0] > update.shape[1]
        x = (update.T if tall else update) / (update.norm() + 1e-7)
        for _ in range(5):  # Newton-Schulz
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
        return x.T * (x.shape[1] / x.shape[0]) ** 0.5 if tall else x

    @torch.no_grad()
    def step(self) -> None:
        [group] = self.param_groups
        for matrix, momentum in zip(group["params"], self.momenta, strict=True):
            momentum.lerp_(matrix.grad, 0.1)
            matrix.mul_(1 - 0.05 * group["lr"])
            matrix.sub_(self.orthogonalize(matrix.grad.lerp(momentum, 0.9)), alpha=group["lr"])


def train(model: PreTrainedModel, corpus: Corpus, steps: int) -> None:
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):  # start with memories of a few to a few hundred tokens
            weight.data.copy_(torch.linspace(-7, -3, len(weight)))
        if name.endswith("conv1d.weight"):
            weight.data.uniform_(-0.5, 0.5)
        is_hidden = ".layers." in name and weight.ndim == 2 and min(weight.shape) >= 32
        (matrices if is_hidden else others).append(weight)
    optimizers = [
        Muon(matrices, 0.012),
        torch.optim.AdamW(others, 0.006, betas=(0.9, 0.98), weight_decay=0),
    ]

    def rate(step: int) -> float:
        return min((step + 1) / 20, 1, (1 - step / steps) / 0.7)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    for step in range(steps):
        rows = corpus.batch(ROW_LENGTHS[step % len(ROW_LENGTHS)])
        loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
        if step % 50 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def report(path: Path, held_out: list[str]) -> None:
    """Measures the file as written, so the figures include its quantization."""
    model, tokenizer = bundled.load(path)
    text = "\n\n".join(held_out)
    tokens = torch.tensor(tokenizer.encode(text))
    for length in (256, bundled.CONTEXT):
        rows = [row[None] for row in tokens.split(length) if len(row) > 1]
        losses = [model(row, labels=row, use_cache=False).loss * row.numel() for row in rows]
        print(f"held-out loss in rows of {length}: {sum(losses) / len(tokens):.3f} nats a token")
    print(f"{len(text) / len(tokens):.2f} characters a token; {path.stat().st_size} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", nargs="+", type=Path, metavar="BOOK", help="a UTF-8 text file")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=800, help=f"of {STEP_TOKENS} tokens each")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    torch.set_flush_denormal(True)  # decayed states would otherwise be slow to multiply
    modeling_qwen3_5.torch_chunk_gated_delta_rule = functools.partial(
        modeling_qwen3_5.torch_chunk_gated_delta_rule,
        chunk_size=32,  # the same result as the default of 64, sooner at this head size
    )

    training, held_out = [], []
    for book in arguments.books:
        paragraphs = read_paragraphs(book)
        cut = len(paragraphs) * 98 // 100
        training += paragraphs[:cut]
        held_out += paragraphs[cut:]
    if sum(map(len, training)) < 100_000:
        parser.error("the books hold under 100,000 characters of prose, too few to train on")
    words = [paragraph + "\n\n" for paragraph in training] + ["system\nuser\nassistant\n"] * 500
    tokenizer = vocabulary.train(words, bundled.VOCABULARY_SIZE, "qwen35")
    corpus = Corpus(training, tokenizer)
    print(f"{len(corpus.tokens)} tokens of text, {len(corpus.openings)} story openings")

    model = bundled.untrained()
    train(model, corpus, arguments.steps)
    bundled.save(arguments.output, model, tokenizer)
    report(arguments.output, held_out)


if __name__ == "__main__":
    main()
