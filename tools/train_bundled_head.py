"""Trains models/bundled-mtp.gguf, a draft (MTP) head, on what the bundled model would say."""

import argparse
import copy
import random
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from train_bundled_model import Corpus, Muon, read_paragraphs
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "fixtures"))
import bundled
import gguf
import gguf_export

ROW_TOKENS, SEED_TOKENS = 128, 24  # a generated row starts with some of the training text
BATCH_ROWS, GROUP_ROWS = 8, 128  # of a training step, and of a pass through the model
# Of each group of rows. None stands for the training text itself.
TEMPERATURES = (None, None, 0.0, 0.0, 0.0, 0.0, 0.4, 0.4, 0.7, 0.7, 0.7, 1.0)
SHARPNESS = 2  # of the distribution that is taught: only a draft's best token counts
SECOND_STEP_WEIGHT = 0.5
PROMPTS = ("Tell me a story.", "What happened next?", "The king had a daughter")
REPORT_TOKENS = 128


class Chain:
    """Stands in for the layer's cache, so that a second step sees the keys of the first."""

    def __init__(self) -> None:
        self.steps: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> list[Tensor]:
        self.steps.append((keys, values))
        return [torch.cat(parts, dim=-2) for parts in zip(*self.steps, strict=True)]


class Head(nn.Module):
    """Its weights have the names that follow `mtp.` in a Qwen3.5 checkpoint."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        width, epsilon = model.config.hidden_size, model.config.rms_norm_eps
        self.pre_fc_norm_embedding = qwen.Qwen3_5RMSNorm(width, epsilon)
        self.pre_fc_norm_hidden = qwen.Qwen3_5RMSNorm(width, epsilon)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([copy.deepcopy(model.model.layers[-1])])
        self.norm = copy.deepcopy(model.model.norm)
        self.requires_grad_()

    def forward(self, model: PreTrainedModel, rows: Tensor, states: Tensor) -> list[Tensor]:
        """The logits after each token, as a first draft and as one chained to the draft before."""
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(rows))
        positions = torch.arange(rows.shape[1])
        angles = model.model.rotary_emb(embedded, positions[None, None])
        ages = positions[:, None] - positions
        chain, logits = Chain(), []
        for visible in (ages >= 0, torch.cat([ages > 0, ages == 0], dim=1)):
            previous = nn.functional.pad(states[:, :-1], (0, 0, 1, 0))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(previous)], dim=-1))
            mask = torch.where(visible, 0, -torch.inf)[None, None]
            states = self.norm(self.layers[0](x, angles, mask, cache=chain))
            logits.append(model.lm_head(states))
        return logits


@torch.no_grad()
def extend(
    model: PreTrainedModel, rows: Tensor, length: int, temperature: float
) -> tuple[Tensor, Tensor]:
    """Lets the model continue the rows. Returns them with its normalized states."""
    output = model.model(rows, use_cache=True)
    states = [output.last_hidden_state]
    while rows.shape[1] < length:
        logits = model.lm_head(states[-1][:, -1])
        if temperature:
            tokens = (logits / temperature).softmax(-1).multinomial(1)
        else:
            tokens = logits.argmax(-1, keepdim=True)
        rows = torch.cat([rows, tokens], dim=1)
        states.append(model.model(tokens, cache=output.cache, use_cache=True).last_hidden_state)
    return rows, torch.cat(states, dim=1)


def make_lessons(model: PreTrainedModel, corpus: Corpus) -> tuple[Tensor, Tensor]:
    groups = []
    for temperature in TEMPERATURES:
        length = ROW_TOKENS if temperature is None else SEED_TOKENS
        draws = random.choices([corpus.passage, corpus.conversation], k=GROUP_ROWS)
        rows = torch.tensor([draw(length) for draw in draws])
        groups.append(extend(model, rows, ROW_TOKENS, temperature or 0))
    rows, states = map(torch.cat, zip(*groups, strict=True))
    return rows, states


def train(head: Head, model: PreTrainedModel, rows: Tensor, states: Tensor, steps: int) -> None:
    optimizers = [
        Muon([weight for weight in head.parameters() if weight.ndim == 2], 0.012),
        torch.optim.AdamW([w for w in head.parameters() if w.ndim == 1], 0.006, weight_decay=0),
    ]

    def rate(step: int) -> float:
        return min((step + 1) / 20, 1, (1 - step / steps) / 0.7)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    for step in range(steps):
        # Joining rows now and then teaches the far positions.
        chosen, count = torch.randint(len(rows), (BATCH_ROWS,)), 1 if step % 8 == 7 else BATCH_ROWS
        batch = rows[chosen].view(count, -1)
        known = states[chosen].view(*batch.shape, -1)
        taught = model.lm_head(SHARPNESS * known).softmax(-1).flatten(end_dim=1)
        first, second = (
            nn.functional.cross_entropy(logits.flatten(end_dim=1), taught)
            for logits in head(model, batch, known)
        )
        (first + SECOND_STEP_WEIGHT * second).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        head.zero_grad()
        if step % 100 == 0:
            print(f"step {step} of {steps}: {first.item():.3f}, {second.item():.3f}", flush=True)


@torch.no_grad()
def save(
    path: Path, head: Head, source: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast
) -> None:
    """Also rounds the head's weights to those of the file."""
    layout, kind = gguf_export.Layout(), gguf.GGMLQuantizationType.Q8_0
    weights = {name: weight.detach() for name, weight in head.named_parameters("mtp")}
    encoded = gguf_export.encode(gguf_export.to_gguf(model.config, weights, layout), kind)
    shared = {
        tensor.name: (tensor.tensor_type, tensor.data)
        for tensor in gguf.GGUFReader(source).tensors
        if not tensor.name.startswith("blk.")
    }
    gguf_export.write(path, model.config, tokenizer, shared | encoded, layout)
    for weight in head.parameters():
        if weight.ndim == 2:
            blocks = gguf.quantize(weight.detach().numpy(), kind)
            weight.copy_(torch.tensor(gguf.dequantize(blocks, kind)))


@torch.no_grad()
def report(head: Head, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    """Drafts at every position of a greedy continuation."""
    for prompt in PROMPTS:
        turn = [{"role": "user", "content": prompt}]
        chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        for form, tokens in (("chat", chat), ("text", tokenizer.encode(prompt))):
            rows, states = extend(model, torch.tensor([tokens]), len(tokens) + REPORT_TOKENS, 0)
            truth = model.lm_head(states).argmax(-1)
            first, second = (
                (logits.argmax(-1) == truth)[0, len(tokens) :]
                for logits in head(model, rows, states)
            )
            chained = second[1:][first[:-1]].float().mean()
            print(
                f"{prompt} as {form}: first {first.float().mean():.0%}, then second {chained:.0%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", nargs="+", type=Path, metavar="BOOK", help="a UTF-8 text file")
    parser.add_argument("-m", "--model", type=Path, required=True, help="is only read")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1200)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    model, tokenizer = bundled.load(arguments.model)
    model.requires_grad_(False)
    corpus = Corpus([p for book in arguments.books for p in read_paragraphs(book)], tokenizer)
    head = Head(model)
    train(head, model, *make_lessons(model, corpus), arguments.steps)
    save(arguments.output, head, arguments.model, model, tokenizer)
    report(head, model, tokenizer)


if __name__ == "__main__":
    main()
