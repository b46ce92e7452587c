"""A hybrid model that says what it is told to, and a server for it.

The model has a delta net and an attention layer, so the server can reuse a prompt only as it can
with Qwen3.5. Both add nothing, and a token's embedding alone chooses the next. Each piece of a
reply is a token that no prompt has, and predicts the next piece. The template ends a prompt with a
cue that counts the past replies, and the cue predicts the first piece of that reply.
"""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
from serving import MODEL, TEMPLATE, Server, eventually

PIECE_SIZE, HEAD_SIZE = 12, 32
SLACK = 16  # tokens at a prompt's end that the next turn may read again
CUE = "{{- '<cue%d>' % (messages | selectattr('role', 'eq', 'assistant') | list | length) }}"


def call(name, thought="I need a tool.", **arguments):
    """A reply in Qwen's XML."""
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    members = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return say(f"<tool_call>\n<function={name}>\n{members}</function>\n</tool_call>", thought)


def say(text, thought="That is all."):
    return f"<think>\n{thought}\n</think>\n\n{text}"


def spelled(text):
    """Byte-level BPE spells the bytes that are not visible as code points from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(b) if b in hidden else b) for b in text.encode())


def make_vocabulary(replies, markers):
    """The bundled model's tokens and the new ones, with their types and what follows each.

    Each of the markers is a user-defined token. A reply may have one only as its end.
    """
    fields = gguf.GGUFReader(MODEL).fields
    tokens, types, merges, stop = (
        fields[f"tokenizer.ggml.{key}"].contents()
        for key in ("tokens", "token_type", "merges", "eos_token_id")
    )
    follower = {}
    tokens += markers
    types += [gguf.TokenType.USER_DEFINED] * len(markers)
    for number, reply in enumerate(replies):
        ending = next((marker for marker in markers if reply.endswith(marker)), "")
        text = reply.removesuffix(ending)
        pieces = [text[at : at + PIECE_SIZE] for at in range(0, len(text), PIECE_SIZE)]
        first = len(tokens)
        tokens += [f"<cue{number}>", *map(spelled, pieces)]
        types += [gguf.TokenType.USER_DEFINED] + [gguf.TokenType.NORMAL] * len(pieces)
        follower |= {token: token + 1 for token in range(first, len(tokens) - 1)}
        if ending:
            follower[len(tokens) - 1] = tokens.index(ending)
    return tokens, types, merges, stop, follower


def make_tensors(n_vocab, stop, follower):
    """A token with a follower has a dimension of its own. All others share one, and then stop."""
    width = (len(follower) // 64 + 1) * 64
    embedding, head = np.zeros((2, n_vocab, width))
    embedding[:, 0], head[stop, 0] = 1, 8
    for dimension, (token, next_token) in enumerate(follower.items(), 1):
        embedding[token, 0], embedding[token, dimension], head[next_token, dimension] = 0, 1, 8
    tensors = {"token_embd.weight": embedding, "output.weight": head}
    tensors["output_norm.weight"] = np.ones(width)
    size = HEAD_SIZE
    mixers = [
        {"attn_qkv.weight": (3 * size, width), "attn_gate.weight": (size, width)}
        | {"ssm_beta.weight": (1, width), "ssm_alpha.weight": (1, width), "ssm_dt.bias": 1}
        | {"ssm_a": 1, "ssm_conv1d.weight": (3 * size, 4), "ssm_norm.weight": size}
        | {"ssm_out.weight": (width, size)},
        {"attn_q.weight": (2 * size, width), "attn_output.weight": (width, size)}
        | {"attn_k.weight": (size, width), "attn_v.weight": (size, width)}
        | {"attn_q_norm.weight": size, "attn_k_norm.weight": size},
    ]
    rest = {"attn_norm.weight": width, "post_attention_norm.weight": width}
    rest |= {"ffn_gate.weight": (size, width), "ffn_up.weight": (size, width)}
    rest |= {"ffn_down.weight": (width, size)}
    for layer, mixer in enumerate(mixers):
        tensors |= {
            f"blk.{layer}.{name}": np.zeros(shape) for name, shape in (mixer | rest).items()
        }
    return tensors, width


def write_model(path, replies, template, markers=()):
    tokens, types, merges, stop, follower = make_vocabulary(replies, markers)
    tensors, width = make_tensors(len(tokens), stop, follower)
    writer = gguf.GGUFWriter(path, "qwen35")
    sizes = {"block_count": 2, "context_length": 1 << 17, "embedding_length": width}
    sizes |= {"attention.head_count": 1, "attention.head_count_kv": 1, "rope.dimension_count": 8}
    sizes |= {"ssm.conv_kernel": 4, "ssm.group_count": 1, "ssm.time_step_rank": 1}
    sizes |= {"full_attention_interval": 2, "feed_forward_length": HEAD_SIZE}
    sizes |= {"attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE}
    sizes |= {"ssm.state_size": HEAD_SIZE, "ssm.inner_size": HEAD_SIZE}
    for key, value in sizes.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    writer.add_rope_dimension_sections([2, 1, 1, 0])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges)
    writer.add_eos_token_id(stop)
    writer.add_add_bos_token(False)
    writer.add_chat_template(Path(template).read_text() + CUE)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def scripted_server(replies, *flags, template=TEMPLATE, markers=()):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scripted.gguf")
        write_model(path, replies, template, markers)
        with Server("-c", 100000, "--device", "cpu", *flags, model=path, template=None) as server:
            yield server


def check_only_news_is_read(server, n_turns):
    """The log must have this many answers and no refusal, each resuming where the last one's
    prompt ended."""
    eventually(lambda: server.log().count("written") >= n_turns)
    lines = [line for line in server.log().splitlines() if line.startswith("/")]
    turns = [re.search(r": (\d+) tokens reused, (\d+) read", line) for line in lines]
    assert len(turns) == n_turns and all(turns), lines
    # A turn is logged after it is sent, so the next may be logged first. Prompts only grow.
    counts = sorted(((int(turn[1]), int(turn[2])) for turn in turns), key=sum)
    print("reused and read:", counts)
    for (reused, read), (later_reused, _) in zip(counts, counts[1:], strict=False):
        assert later_reused >= reused + read - SLACK, counts
