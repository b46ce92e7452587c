"""Writes a GGUF file with the keys, names, shapes and types of a published model.

By default the file is only a header, and its weights are a hole that takes no disk space. That is
enough for `infer info`. With --layers it has that many layers and random weights, for benchmarks.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from presets import PRESETS, Model, Size, Tensors, Wide, primes_from

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/fixtures"))
from formats import random_blocks  # noqa: E402

PATTERN_WEIGHTS = 1 << 20  # a tensor repeats about this many, for speed
ALIGNMENT = 32
# Tokens must stay distinct through the layers, or the routers would send them all to few experts.
# So embeddings are large, and what a block adds to the residual stream is small.
EMBEDDINGS = ("token_embd", "embed_tokens")
BLOCK_OUTPUTS = ("attn_output", "ssm_out", "ffn_down")


def all_tensors(model: Model) -> Tensors:
    tensors = dict(model.tensors)
    for index, layer in enumerate(model.layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return {
        name if name.endswith((".bias", ".ssm_a")) else f"{name}.weight": tensor
        for name, tensor in tensors.items()
    }


def size_in_bytes(kind: Type, shape: tuple[int, ...]) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return int(math.prod(shape) // block_weights * block_bytes)


def add_keys(writer: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    scalars = {
        bool: ValueType.BOOL,
        int: ValueType.UINT32,
        float: ValueType.FLOAT32,
        str: ValueType.STRING,
    }
    for key, value in keys.items():
        kind = scalars.get(type(value), ValueType.ARRAY)
        item_kind = ValueType.UINT64 if isinstance(value, Wide) else None
        writer.add_key_value(f"{writer.arch}.{key}", value, kind, item_kind)


def add_vocabulary(writer: gguf.GGUFWriter, model: Model) -> None:
    """A stand-in: the bytes as GPT-2 spells them, one merge, and numbered tokens."""
    tokens = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))] + ["ab"]
    tokens += [f"t{index}" for index in range(len(tokens), model.n_tokens)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(model.pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(model.n_tokens - 2)
    writer.add_eos_token_id(model.n_tokens - 1)


def random_pattern(
    rng: np.random.Generator, name: str, kind: Type, shape: tuple[int, ...]
) -> np.ndarray:
    """Returns the start of a tensor. A prime number of blocks keeps most rows distinct."""
    block_weights = gguf.GGML_QUANT_SIZES[kind][0]
    [blocks] = primes_from(PATTERN_WEIGHTS // block_weights, 1)
    count = min(blocks * block_weights, math.prod(shape))
    deviation = shape[0] ** -0.5
    if any(part in name for part in EMBEDDINGS):
        deviation = 1
    elif any(part in name for part in BLOCK_OUTPUTS):
        deviation /= 4
    if block_weights > 1:
        return np.asarray(random_blocks(rng, kind, (count,), deviation))
    if name.endswith(".bias"):
        values = rng.normal(0, 0.01, count)
    elif name.endswith("ssm_a"):
        values = -np.exp(rng.uniform(-4, 0, count))
    elif any(part in name for part in ("norm", "_clip", "_scale", "rope_freqs")):
        values = rng.uniform(0.9, 1.1, count)
    else:
        values = rng.normal(0, deviation, count)
    return np.asarray(gguf.quantize(values.astype(np.float32), kind))


def random_experts(rng: np.random.Generator, n_experts: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns different experts for each token. An odd step meets all of a power of two."""
    used, n_tokens = shape
    first, step = rng.integers(n_experts, size=(2, n_tokens, 1))
    return np.asarray((first + (step | 1) * np.arange(used)) % n_experts, dtype="<i4")


def write_weights(file: BinaryIO, model: Model) -> None:
    rng = np.random.default_rng(1)
    for name, (type_name, shape) in all_tensors(model).items():
        kind = Type[type_name]
        if kind == Type.I32:
            pattern = random_experts(rng, model.keys["expert_count"], shape).tobytes()
        else:
            pattern = random_pattern(rng, name, kind, shape).tobytes()
        size = size_in_bytes(kind, shape)
        for done in range(0, size, len(pattern)):
            file.write(pattern[: size - done])
        file.write(bytes(-size % ALIGNMENT))


def write(path: Path, name: str, model: Model, has_weights: bool) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_name(name)
    add_keys(writer, {"block_count": len(model.layers)} | model.keys)
    add_vocabulary(writer, model)
    total = 0
    for tensor, (type_name, shape) in all_tensors(model).items():
        size = size_in_bytes(Type[type_name], shape)
        writer.add_tensor_info(tensor, shape[::-1], np.dtype("f4"), size, Type[type_name])
        total += size + -size % ALIGNMENT
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % ALIGNMENT))
        if has_weights:
            write_weights(file, model)
        else:
            file.truncate(file.tell() + total)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=positive, metavar="N", help="write N layers, with weights")
    parser.add_argument(
        "--ngram-rows",
        type=positive,
        metavar="N",
        help="shrink flash-q4's n-gram table from 320 million rows of 90 bytes",
    )
    arguments = parser.parse_args()
    try:
        model = PRESETS[arguments.preset](Size(arguments.layers, arguments.ngram_rows))
        write(arguments.output, arguments.preset, model, has_weights=bool(arguments.layers))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    shapes = [shape for _, shape in all_tensors(model).values()]
    print(f"{len(shapes)} tensors, {sum(map(math.prod, shapes))} parameters")


if __name__ == "__main__":
    main()
