"""The keys and tensors of published GGUF files, at full depth or with fewer layers.

Shapes are in GGUF's order, with a matrix's input first. Each preset has one published file's types,
except that where a few layers of that file have wider experts, the preset has the usual ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

Tensors = dict[str, tuple[str, tuple[int, ...]]]  # the name of a type, and a shape
SIGMOID, SQRT_SOFTPLUS = 2, 4  # as expert_gating_func


class Wide(list[int]):
    """An array of u64."""


@dataclass(frozen=True)
class Size:
    layers: int | None = None  # None: all, and the MTP layer if the published file has one
    ngram_rows: int | None = None


@dataclass
class Model:
    architecture: str
    pre_tokenizer: str
    n_tokens: int
    keys: dict[str, Any]
    tensors: Tensors
    layers: list[Tensors] = field(default_factory=list)


def of_type(kind: str, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    return {name: (kind, shape) for name, shape in shapes.items()}


def vectors(length: int, *names: str) -> Tensors:
    return of_type("F32", dict.fromkeys(names, (length,)))


def swiglu(suffix: str, width: int, inner: int, up: str, down: str, *experts: int) -> Tensors:
    return {
        f"ffn_gate{suffix}": (up, (width, inner, *experts)),
        f"ffn_up{suffix}": (up, (width, inner, *experts)),
        f"ffn_down{suffix}": (down, (inner, width, *experts)),
    }


def mixture(width: int, inner: int, experts: int, up: str, down: str) -> Tensors:
    """A router, its experts and a shared one."""
    return (
        {"ffn_gate_inp": ("F32", (width, experts))}
        | swiglu("_exps", width, inner, up, down, experts)
        | swiglu("_shexp", width, inner, "Q8_0", "Q8_0")
    )


def grouped_attention(kind: str, width: int, queries: int, keys: int, values: int) -> Tensors:
    inputs = {"attn_q": (width, queries), "attn_k": (width, keys), "attn_v": (width, keys)}
    return of_type(kind, inputs | {"attn_output": (values, width)})


def mtp_parts(width: int) -> Tensors:
    norms = vectors(width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return norms | {"nextn.eh_proj": ("Q8_0", (2 * width, width))}


def ends(width: int, rows: int, embedding: str = "Q8_0", head: str = "Q8_0") -> Tensors:
    return {"token_embd": (embedding, (width, rows)), "output": (head, (width, rows))}


def under(prefix: str, **keys: Any) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def basic_keys(
    context: int, width: int, heads: Any, kv_heads: Any, head_size: int, epsilon: float
) -> dict[str, Any]:
    return {"context_length": context, "embedding_length": width} | under(
        "attention",
        head_count=heads,
        head_count_kv=kv_heads,
        key_length=head_size,
        value_length=head_size,
        layer_norm_rms_epsilon=epsilon,
    )


def expert_keys(count: int, used: int, inner: int, **extra: Any) -> dict[str, Any]:
    keys = {"count": count, "used_count": used, "feed_forward_length": inner} | extra
    return {f"expert_{key}": value for key, value in keys.items()}


# ---- Qwen3.8-Flash-Next

FLASH_WIDTH, FLASH_STREAMS, FLASH_TOKENS = 2560, 4 * 2560, 248320
NGRAM_HEADS, NGRAM_ROWS = 16, 320_000_000


def primes_from(start: int, count: int) -> list[int]:
    primes: list[int] = []
    while len(primes) < count:
        if all(start % divisor for divisor in range(2, int(start**0.5) + 1)):
            primes.append(start)
        start += 1
    return primes


def stream_mixer(name: str) -> Tensors:
    shapes = {f"{name}_down": (FLASH_STREAMS, 320), f"{name}_up": (320, FLASH_STREAMS)}
    return vectors(FLASH_STREAMS, f"{name}_norm") | of_type("Q8_0", {**shapes})


def flash_layer(has_attention: bool, up: str, down: str) -> Tensors:
    width = FLASH_WIDTH
    layer = mixture(width, 640, 512, up, down) | vectors(width, "ffn_gate_inp_shexp")
    for name in ("hc_attn", "hc_ffn"):
        layer |= stream_mixer(name) | {f"{name}_inject": ("F32", (FLASH_STREAMS, 4))}
    if has_attention:
        layer |= grouped_attention("Q8_0", width, 12288, 512, 6144)
        layer |= vectors(256, "attn_q_norm", "attn_k_norm")
        layer |= of_type("BF16", {"indexer.q_proj": (width, 512), "indexer.k_proj": (width, 128)})
        return layer | vectors(128, "indexer.q_norm", "indexer.k_norm")
    layer |= of_type(
        "Q8_0", {"attn_qkv": (width, 10240), "attn_gate": (width, 6144), "ssm_out": (6144, width)}
    )
    layer |= of_type(
        "F32", {"ssm_alpha": (width, 48), "ssm_beta": (width, 48), "ssm_conv1d": (4, 10240)}
    )
    return layer | vectors(48, "ssm_a", "ssm_dt.bias") | vectors(128, "ssm_norm")


def flash_keys(ratios: list[int]) -> dict[str, Any]:
    return (
        basic_keys(262144, FLASH_WIDTH, 24, 2, 256, 1e-6)
        | expert_keys(512, 10, 640, shared_feed_forward_length=640)
        | under("rope", freq_base=1e7, dimension_count=64, dimension_sections=[11, 11, 10, 0])
        | under("ssm", conv_kernel=4, state_size=128, group_count=16)
        | under("ssm", time_step_rank=48, inner_size=6144)
        | under("hyper_connection", count=4, low_rank=320)
        | under("attention.indexer", head_count=4, key_length=128, top_k=2048)
        | {"full_attention_interval": 4, "attention.compress_ratios": ratios}
    )


def flash_ratios(size: Size) -> list[int]:
    return [4 if i % 4 == 3 else 0 for i in range(size.layers or 48)]


def flash(size: Size) -> Model:
    """Qwen3.8-Flash-Next, as Unsloth's UD-Q4_K_XL."""
    ratios = flash_ratios(size)
    layers = [flash_layer(ratio > 0, "Q4_K", "Q5_1") for ratio in ratios]
    ngram_layer = min(1, len(layers) - 1)
    layers[ngram_layer] |= (
        {"ple_key": ("Q8_0", (FLASH_WIDTH, FLASH_STREAMS))}
        | {"ple_value": ("Q8_0", (FLASH_WIDTH, FLASH_WIDTH))}
        | {"ple_conv1d": ("F32", (4, FLASH_STREAMS))}
        | vectors(FLASH_STREAMS, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
    )
    counts = primes_from(max((size.ngram_rows or NGRAM_ROWS) // NGRAM_HEADS, 2), NGRAM_HEADS)
    *offsets, rows = accumulate(counts, initial=0)
    keys = flash_keys(ratios) | {"embedding_length_per_layer_input": 160}
    keys |= under(
        "ple",
        layers=[ngram_layer],
        ngram_size=3,
        heads_per_ngram=NGRAM_HEADS // 2,
        conv_kernel=4,
        eos_token_id=248044,
        layer_multipliers=Wide([23703573157769, 20109073645365, 8052911324071]),
        head_offsets=Wide(offsets),
        head_vocab_sizes=Wide(counts),
    )
    tensors = ends(FLASH_WIDTH, FLASH_TOKENS) | stream_mixer("output_hc")
    tensors["per_layer_token_embd"] = "IQ4_NL", (160, rows + -rows % 128)
    return Model("qwen4exp", "qwen35", FLASH_TOKENS, keys, tensors, layers)


def flash_mtp(size: Size) -> Model:
    """Its MTP file, as Unsloth's shared-Q8_0, which has dense attention."""
    ratios = flash_ratios(size)
    head = flash_layer(True, "Q8_0", "Q8_0") | stream_mixer("nextn.hc_head")
    head |= mtp_parts(FLASH_WIDTH) | vectors(FLASH_STREAMS, "nextn.hnorm")
    head |= of_type("Q8_0", dict.fromkeys(["hc_attn_inject", "hc_ffn_inject"], (FLASH_STREAMS, 4)))
    del head["nextn.shared_head_norm"]
    keys = flash_keys([*ratios, 0])
    keys |= {"nextn_predict_layers": 1, "nextn_shared_target_tensors": True}
    return Model("qwen4exp", "qwen35", FLASH_TOKENS, keys, {}, [*({} for _ in ratios), head])


# ---- DeepSeek V4 Flash and GLM-5.3-Flash, which both have a width of 4096


def sinkhorn_mixer(name: str, kind: str, outputs: int = 24, scales: int = 3) -> Tensors:
    function: Tensors = {f"{name}_fn": (kind, (4 * 4096, outputs))}
    return function | vectors(outputs, f"{name}_base") | vectors(scales, f"{name}_scale")


def sinkhorn_keys(n_layers: int) -> dict[str, Any]:
    keys = under("hyper_connection", count=4, sinkhorn_iterations=20, epsilon=1e-6)
    return keys | dict.fromkeys(["swiglu_clamp_exp", "swiglu_clamp_shexp"], [10.0] * n_layers)


def compressor(name: str, ratio: int, head_size: int) -> Tensors:
    wide = 2 * head_size if ratio == 4 else head_size
    shapes = {"kv": (4096, wide), "gate": (4096, wide), "ape": (wide, ratio)}
    tensors = of_type("F16", {f"{name}_compressor_{part}": s for part, s in shapes.items()})
    return tensors | vectors(head_size, f"{name}_compressor_norm")


def deepseek4_layer(ratio: int, is_hashed: bool) -> Tensors:
    layer = sinkhorn_mixer("hc_attn", "F16") | sinkhorn_mixer("hc_ffn", "F16")
    layer |= vectors(4096, "attn_norm", "ffn_norm") | vectors(64, "attn_sinks")
    layer |= vectors(1024, "attn_q_a_norm") | vectors(512, "attn_kv_a_norm")
    layer |= of_type("Q8_0", {"attn_q_a": (4096, 1024), "attn_q_b": (1024, 32768)})
    layer |= of_type("Q8_0", {"attn_kv": (4096, 512)})
    layer |= of_type("Q8_0", {"attn_output_a": (4096, 8192), "attn_output_b": (8192, 4096)})
    if ratio:
        layer |= compressor("attn", ratio, 512)
    if ratio == 4:
        layer |= compressor("indexer", ratio, 128)
        layer |= of_type("F16", {"indexer.attn_q_b": (1024, 8192), "indexer.proj": (4096, 64)})
    layer |= mixture(4096, 2048, 256, "Q4_K", "Q4_K") | {"ffn_gate_inp": ("F16", (4096, 256))}
    table: Tensors = {"ffn_gate_tid2eid": ("I32", (6, 129280))}
    return layer | (table if is_hashed else vectors(256, "exp_probs_b.bias"))


def deepseek4(size: Size) -> Model:
    """DeepSeek V4 Flash, with the types of antirez's Q4. Fewer layers start from the second."""
    indices = range(1, 1 + size.layers) if size.layers else range(43)
    ratios = [0 if i < 2 else 128 if i % 2 else 4 for i in indices]
    hashed = [i < 3 for i in indices]
    keys = (
        basic_keys(1 << 20, 4096, 64, 1, 512, 1e-6)
        | expert_keys(256, 6, 2048, shared_count=1, weights_scale=1.5, weights_norm=True)
        | {"expert_gating_func": SQRT_SOFTPLUS, "hash_layer_count": sum(hashed)}
        | {"vocab_size": 129280}
        | sinkhorn_keys(len(ratios))
        | under("rope", freq_base=1e4, dimension_count=64)
        | under("rope.scaling", type="yarn", factor=16.0, original_context_length=65536)
        | under("rope.scaling", yarn_beta_fast=32.0, yarn_beta_slow=1.0)
        | under("attention", q_lora_rank=1024, output_group_count=8, output_lora_rank=1024)
        | under("attention", compress_ratios=[*ratios, 0], compress_rope_freq_base=16e4)
        | under("attention", sliding_window=128)
        | under("attention.indexer", head_count=64, key_length=128, top_k=512)
    )
    if not size.layers:
        keys["nextn_predict_layers"] = 1  # as published, although the file has no such layer
    tensors = ends(4096, 129280, embedding="F16") | vectors(4096, "output_norm")
    tensors |= sinkhorn_mixer("output_hc", "F16", outputs=4, scales=1)
    layers = list(map(deepseek4_layer, ratios, hashed))
    return Model("deepseek4", "joyai-llm", 129280, keys, tensors, layers)


def glm5_delta_net() -> Tensors:
    layer = grouped_attention("Q8_0", 4096, 8192, 8192, 8192) | {"ssm_beta": ("Q8_0", (4096, 64))}
    for x in "fg":
        layer |= of_type("Q8_0", {f"ssm_{x}_a": (4096, 128), f"ssm_{x}_b": (128, 8192)})
    layer |= of_type("F32", {f"ssm_conv1d_{x}": (4, 1, 8192) for x in "qkv"})
    return layer | vectors(64, "ssm_a") | vectors(8192, "ssm_dt.bias") | vectors(128, "ssm_norm")


def glm5_attention() -> Tensors:
    shapes: dict[str, tuple[int, ...]] = {
        "attn_q_a": (4096, 1536),
        "attn_q_b": (1536, 16384),
        "attn_kv_a_mqa": (4096, 512),
        "attn_k_b": (256, 512, 64),
        "attn_v_b": (512, 256, 64),
        "attn_output": (16384, 4096),
        "indexer.attn_q_b": (1536, 4096),
        "indexer.attn_k": (4096, 128),
        "indexer_compressor_gate": (4096, 128),
    }
    return (
        of_type("Q8_0", shapes)
        | of_type("F32", {"indexer.proj": (4096, 32), "indexer_compressor_ape": (128, 4)})
        | vectors(1536, "attn_q_a_norm")
        | vectors(512, "attn_kv_a_norm")
        | vectors(128, "indexer.k_norm", "indexer.k_norm.bias")
    )


def glm5(size: Size) -> Model:
    """GLM-5.3-Flash, as Unsloth's UD-Q4_K_XL. Fewer layers start from the last dense one."""
    indices = range(2, 2 + size.layers) if size.layers else range(46)
    layers = []
    for i in indices:
        is_mtp = i == 45 and not size.layers
        layer = glm5_attention() if i % 4 == 3 or is_mtp else glm5_delta_net()
        layer |= vectors(4096, "attn_norm", "ffn_norm")
        if i < 3:
            layer |= swiglu("", 4096, 12288, "Q8_0", "Q8_0")
        else:
            layer |= mixture(4096, 2048, 288, "Q4_K", "Q5_K") | vectors(288, "exp_probs_b.bias")
        mixers = sinkhorn_mixer("hc_attn", "Q8_0") | sinkhorn_mixer("hc_ffn", "Q8_0")
        layers.append(layer | (mtp_parts(4096) if is_mtp else mixers))
    keys = (
        basic_keys(1 << 20, 4096, 64, [int("attn_q_a" in layer) for layer in layers], 512, 1e-5)
        | expert_keys(288, 8, 2048, shared_count=1, weights_scale=2.5, weights_norm=True)
        | {"expert_gating_func": SIGMOID, "expert_group_count": 1, "expert_group_used_count": 1}
        | {"feed_forward_length": 12288, "leading_dense_block_count": sum(i < 3 for i in indices)}
        | {"vocab_size": 154880, "rope.dimension_count": 0, "ssm.conv_kernel": 4}
        | ({} if size.layers else {"nextn_predict_layers": 1})
        | sinkhorn_keys(len(layers))
        | under("kda", head_dim=128, gate_lower_bound=-5.0)
        | under("attention", q_lora_rank=1536, kv_lora_rank=512, layer_norm_epsilon=1e-6)
        | under("attention", key_length_mla=256, value_length_mla=256)
        | under("attention.indexer", head_count=32, key_length=128, top_k=2048, kpool=4)
    )
    tensors = ends(4096, 154880) | vectors(4096, "output_norm")
    return Model("glm5-next", "glm4", 154880, keys, tensors, layers)


# ---- Inkling 2 Mini

INKLING_WIDTH = 2304


def inkling_layer(has_window: bool, is_looped: bool, experts: str) -> Tensors:
    width = INKLING_WIDTH
    layer = grouped_attention("Q8_0", width, 3072, 1024, 3072)
    for name, rows in (("attn_gate", 3072), ("attn_rel", 384), ("attn_sink_proj", 24)):
        layer[name] = "Q8_0", (width, rows)
    layer |= of_type("F32", {"attn_q_clip": (128, 24), "attn_rel_clip": (16, 24)})
    layer |= of_type("F32", {"attn_rel_bias": (16, 1024), "ffn_gate_inp": (width, 128)})
    layer |= of_type("F32", {"attn_k_conv": (4, 1024), "attn_v_conv": (4, 1024)})
    layer |= of_type("F32", {"attn_post_conv": (4, width), "ffn_post_conv": (4, width)})
    layer |= vectors(width, "ffn_norm", "ffn_res_query") | vectors(128, "exp_probs_b.bias")
    layer |= {"ffn_gate_up_exps": (experts, (width, 2 * 1152, 128))}
    layer |= {"ffn_down_exps": (experts, (1152, width, 128))}
    if has_window:
        layer |= vectors(width, "attn_norm", "attn_res_query")
    else:
        layer |= vectors(width, *(f"attn_{x}_inp_norm" for x in "qkv"))
        layer |= of_type("Q8_0", {f"attn_{x}_conv_proj": (width, 32) for x in "kv"})
        layer["attn_res_query"] = "F32", (width, 3)
    if is_looped:
        layer["loop_msg_query"] = "F32", (width, 4)
        shapes = {"down": (2 * width, 64), "gain": (64, width), "forget": (64, width)}
        for x in ("q", "k", "v", "ffn"):
            layer |= of_type("F32", {f"loop_{x}_ctrl_{part}": s for part, s in shapes.items()})
    return layer


def inkling(size: Size) -> Model:
    """Inkling 2 Mini in IQ4_NL. It has four blocks of layers, and loops over the middle two."""
    count = size.layers or 24
    if count % 4:
        raise ValueError("this preset's layers must be a multiple of 4")
    block = count // 4
    windowed = [(i + 1) % block != 0 for i in range(count)]
    layers = [
        inkling_layer(has_window, block <= i < 3 * block, "IQ4_NL" if i < 20 else "Q8_0")
        for i, has_window in enumerate(windowed)
    ]
    del layers[0]["attn_res_query"]
    keys = (
        basic_keys(1 << 20, INKLING_WIDTH, [24] * count, [8] * count, 128, 1e-6)
        | expert_keys(128, 8, 1152, weights_scale=8.0)
        | {"feed_forward_length": 1152, "vocab_size": 201024, "vocab_size_unpadded": 200058}
        | {"rope.dimension_count": 0, "shortconv.l_cache": 4, "attn_res.block_size": block}
        | {"final_logit_softcapping": 30.0}
        | under("attention", sliding_window=1024, sliding_window_pattern=windowed)
        | under("attention", key_length_swa=128, value_length_swa=128)
        | under("attention", relative_length=16, relative_extent=1024, relative_clip=8.0)
        | under("attention", qk_clip=512**0.5, log_scale_floor=8192, log_scale_alpha=0.1)
        | under("activation", situ_beta=4.0, situ_linear_beta=25.0)
        | under("loop", start=block, end=3 * block, count=3, gate_rank=64, varying=False)
    )
    tensors = ends(INKLING_WIDTH, 201024)
    tensors |= vectors(INKLING_WIDTH, "token_embd_norm", "output_norm", "output_res_query")
    return Model("inkling2_loop", "inkling2", 200058, keys, tensors, layers)


# ---- GLM-4.5-Air


def air(size: Size) -> Model:
    """GLM-4.5-Air, with Q4_K where rows are a multiple of 256, as in a Q4_K_M file."""
    attention = grouped_attention("Q4_K", 4096, 12288, 1024, 12288)
    attention |= vectors(12288, "attn_q.bias") | vectors(1024, "attn_k.bias", "attn_v.bias")
    attention |= vectors(4096, "attn_norm", "post_attention_norm")
    routed = mixture(4096, 1408, 128, "Q4_K", "Q5_0") | vectors(128, "exp_probs_b.bias")
    layers = [attention | swiglu("", 4096, 10944, "Q4_K", "Q8_0")]
    layers += [attention | routed] * ((size.layers or 46) - 1)
    keys = (
        basic_keys(131072, 4096, 96, 8, 128, 1e-5)
        | expert_keys(128, 8, 1408, shared_count=1, weights_scale=1.0, weights_norm=True)
        | {"expert_gating_func": SIGMOID, "leading_dense_block_count": 1}
        | {"feed_forward_length": 10944}
        | under("rope", freq_base=1e6, dimension_count=64)
    )
    if not size.layers:
        copies = dict.fromkeys(["nextn.embed_tokens", "nextn.shared_head_head"], (4096, 151552))
        layers.append(attention | routed | mtp_parts(4096) | of_type("Q4_K", {**copies}))
        keys["nextn_predict_layers"] = 1
    tensors = ends(4096, 151552, "Q4_K", "Q6_K") | vectors(4096, "output_norm")
    return Model("glm4moe", "glm4", 151552, keys, tensors, layers)


# ---- Gemma 4 E2B


def e2b_layer(has_window: bool, shares_cache: bool) -> Tensors:
    head = 256 if has_window else 512
    layer = grouped_attention("Q8_0", 1536, 8 * head, head, 8 * head)
    layer |= vectors(head, "attn_q_norm", "attn_k_norm") | vectors(1, "layer_output_scale")
    layer |= vectors(1536, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    layer |= swiglu("", 1536, 12288 if shares_cache else 6144, "Q8_0", "Q8_0")
    layer |= of_type("Q8_0", {"inp_gate": (1536, 256), "proj": (256, 1536)})
    return layer | vectors(1536, "post_norm")


def e2b(size: Size) -> Model:
    """Gemma 4 E2B in Q8_0, from its configuration. Layers after the 15th share KV caches."""
    count = size.layers or 35
    if count < 15:
        raise ValueError("this preset needs at least 15 layers")
    windowed = [(i + 1) % 5 != 0 for i in range(count)]
    layers = [e2b_layer(has_window, i >= 15) for i, has_window in enumerate(windowed)]
    keys = (
        basic_keys(131072, 1536, 8, [1] * count, 512, 1e-6)
        | {"feed_forward_length": [layer["ffn_up"][1][1] for layer in layers]}
        | {"embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
        | under("attention", sliding_window=512, sliding_window_pattern=windowed)
        | under("attention", key_length_swa=256, value_length_swa=256, shared_kv_layers=count - 15)
        | under("rope", freq_base=1e6, dimension_count=512)
        | under("rope", freq_base_swa=1e4, dimension_count_swa=256)
    )
    tables = {"token_embd": (1536, 262144), "per_layer_token_embd": (256 * count, 262144)}
    tensors = of_type("Q8_0", tables | {"per_layer_model_proj": (1536, 256 * count)})
    tensors |= vectors(1536, "output_norm") | vectors(256, "per_layer_proj_norm", "rope_freqs")
    return Model("gemma4", "gpt-2", 262144, keys, tensors, layers)


PRESETS: dict[str, Callable[[Size], Model]] = {
    "flash-q4": flash,
    "flash-mtp": flash_mtp,
    "ds4-q4": deepseek4,
    "glm5-q4": glm5,
    "inkling-q4": inkling,
    "air-q4": air,
    "e2b-q8": e2b,
}
