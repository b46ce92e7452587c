"""Writes a GGUF file with the layer shapes of Llama 3 8B and seeded random weights."""

import argparse
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "fixtures"))
from formats import random_blocks  # noqa: E402

N_EMBD, N_FF, N_HEADS, N_KV_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128
DISTINCT_ROWS = 509  # rows repeat, for speed; a prime keeps a wrong offset from going unnoticed
LAYER_MATRICES = {
    "attn_q": (N_HEADS * HEAD_DIM, N_EMBD),
    "attn_k": (N_KV_HEADS * HEAD_DIM, N_EMBD),
    "attn_v": (N_KV_HEADS * HEAD_DIM, N_EMBD),
    "attn_output": (N_EMBD, N_HEADS * HEAD_DIM),
    "ffn_gate": (N_FF, N_EMBD),
    "ffn_up": (N_FF, N_EMBD),
    "ffn_down": (N_EMBD, N_FF),
}


def random_matrix(rng: np.random.Generator, kind: Type, n_rows: int, n_columns: int) -> np.ndarray:
    shape, deviation = (DISTINCT_ROWS, n_columns), n_columns**-0.5
    if kind == Type.F16:
        rows = rng.normal(0, deviation, shape).astype("<f2").view(np.uint8)
    else:
        rows = random_blocks(rng, kind, shape, deviation)
    return rows[np.arange(n_rows) % DISTINCT_ROWS]


def add_keys(writer: gguf.GGUFWriter, n_layers: int, n_vocab: int) -> None:
    writer.add_block_count(n_layers)
    writer.add_context_length(256)
    writer.add_embedding_length(N_EMBD)
    writer.add_feed_forward_length(N_FF)
    writer.add_head_count(N_HEADS)
    writer.add_head_count_kv(N_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000.0)
    writer.add_tokenizer_model("llama")
    n_words = n_vocab - 256
    writer.add_token_list([f"<0x{b:02X}>" for b in range(256)] + [f"w{i}" for i in range(n_words)])
    writer.add_token_types([gguf.TokenType.BYTE] * 256 + [gguf.TokenType.NORMAL] * n_words)
    writer.add_token_scores([0.0] * n_vocab)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--type", choices=["q4_0", "f16"], default="q4_0")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--vocabulary", type=int, default=128256)
    arguments = parser.parse_args()
    kind = Type[arguments.type.upper()]
    rng = np.random.default_rng(1)

    matrices = {name: (arguments.vocabulary, N_EMBD) for name in ("token_embd", "output")}
    norms = ["output_norm"]
    for layer in range(arguments.layers):
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in LAYER_MATRICES.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]

    writer = gguf.GGUFWriter(arguments.output, "llama")
    add_keys(writer, arguments.layers, arguments.vocabulary)
    for name in norms:
        writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, N_EMBD).astype("<f4"))
    for name, shape in matrices.items():
        writer.add_tensor(f"{name}.weight", random_matrix(rng, kind, *shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
