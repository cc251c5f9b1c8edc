"""GLM-5.3-Flash."""

from collections.abc import Iterator

from gguf_writer import BF16, F32, Q4_K, Q8_0, Tensor, Value
from synthetic_weights import embedding_and_head, matrix, router, vector

from shapes.common import (
    Options,
    Shape,
    draft_head,
    experts,
    hyper_connection,
    shared_expert,
    usual_settings,
)

HIDDEN, HEADS, EXPERTS, DENSE_LAYERS, DENSE_WIDTH = 4096, 64, 288, 3, 12288


def glm_settings(options: Options) -> dict[str, Value]:
    settings = usual_settings(HIDDEN, (HEADS, 1, 512), (8, min(options.experts, EXPERTS), 2048))
    del settings["rope.freq_base"]
    return settings | {
        "context_length": 1048576,
        "feed_forward_length": DENSE_WIDTH,
        "leading_dense_block_count": DENSE_LAYERS,
        "rope.dimension_count": 0,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 128,
        "kda.gate_lower_bound": -5.0,
        "attention.head_count_kv": [int(options.attends(i)) for i in range(options.blocks())],
        "attention.layer_norm_epsilon": 1e-6,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.indexer.head_count": 32,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.indexer.kpool": 4,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_scale": 2.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": [10.0] * options.blocks(),
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }


def delta_attention(block: str, loud: bool) -> Iterator[Tensor]:
    inner = HEADS * 128
    for part in "qkv":
        yield matrix(f"{block}attn_{part}", (HIDDEN, inner), Q8_0)
        yield matrix(f"{block}ssm_conv1d_{part}", (4, 1, inner), F32)
    for part in "fg":
        yield matrix(f"{block}ssm_{part}_a", (HIDDEN, 128), BF16)
        yield matrix(f"{block}ssm_{part}_b", (128, inner), BF16)
    yield matrix(block + "ssm_beta", (HIDDEN, HEADS), BF16)
    yield vector(block + "ssm_a", HEADS, -1, "")
    yield vector(block + "ssm_dt", inner, -5, ".bias")
    yield vector(block + "ssm_norm", 128)
    yield matrix(block + "attn_output", (inner, HIDDEN), Q8_0, 0.5 if loud else 0.064)


def latent_attention(block: str, loud: bool) -> Iterator[Tensor]:
    yield matrix(block + "attn_q_a", (HIDDEN, 1536), Q8_0)
    yield vector(block + "attn_q_a_norm", 1536)
    yield matrix(block + "attn_q_b", (1536, HEADS * 256), Q8_0)
    yield matrix(block + "attn_kv_a_mqa", (HIDDEN, 512), BF16)
    yield vector(block + "attn_kv_a_norm", 512)
    yield matrix(block + "attn_k_b", (256, 512, HEADS), BF16, 0.5**0.5)
    yield matrix(block + "attn_v_b", (512, 256, HEADS), BF16)
    yield matrix(block + "attn_output", (HEADS * 256, HIDDEN), Q8_0, 4 if loud else 0.064)
    yield matrix(block + "indexer.attn_q_b", (1536, 32 * 128), BF16)
    yield matrix(block + "indexer.attn_k", (HIDDEN, 128), BF16)
    yield vector(block + "indexer.k_norm", 128)
    yield vector(block + "indexer.k_norm", 128, 0, ".bias")
    yield matrix(block + "indexer.proj", (HIDDEN, 32), F32)
    yield matrix(block + "indexer_compressor_gate", (HIDDEN, 128), F32)
    yield matrix(block + "indexer_compressor_ape", (128, 4), F32, 128**0.5)


def glm_tensors(options: Options) -> Iterator[Tensor]:
    count = min(options.experts, EXPERTS)
    yield from embedding_and_head(HIDDEN, options.vocabulary, Q8_0, options.loud)
    yield vector("output_norm", HIDDEN)
    for layer in range(options.blocks()):
        block = f"blk.{layer}."
        for part in ("attn", "ffn"):
            yield vector(f"{block}{part}_norm", HIDDEN)
            if layer < options.layers:
                yield from hyper_connection(f"{block}hc_{part}_", HIDDEN)
        mixer = latent_attention if options.attends(layer) else delta_attention
        yield from mixer(block, options.loud)
        if layer < DENSE_LAYERS:
            yield matrix(block + "ffn_gate", (HIDDEN, DENSE_WIDTH), Q4_K)
            yield matrix(block + "ffn_up", (HIDDEN, DENSE_WIDTH), Q4_K)
            yield matrix(block + "ffn_down", (DENSE_WIDTH, HIDDEN), Q8_0, 0.064)
            continue
        yield router(block + "ffn_gate_inp", HIDDEN, count)
        yield vector(block + "exp_probs_b", count, 0, ".bias")
        yield from experts(block, HIDDEN, 2048, count, Q4_K, Q4_K)
        yield from shared_expert(block, HIDDEN, 2048, Q8_0)
    yield from draft_head(options, HIDDEN)


GLM53_FLASH = Shape("glm5-next", "glm4", 45, 154880, glm_settings, glm_tensors, True)
