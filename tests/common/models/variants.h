// The reference models in other layouts and architectures. Each computes the same function as the
// model that it is made from.
#pragma once

#include "tests/common/models/test_model.h"

namespace yoke::testing {

// qwen3moe with attn_qkv and ffn_gate_up_exps.
TestModel FusedQwen3Moe();

// `model` with larger weights in its float and MXFP4 projections, and `.scale` tensors to undo
// that.
TestModel WithScales(TestModel model);

// Hugging Face checkpoints.
TestModel HuggingFaceLlama();
TestModel HuggingFaceQwen3Moe(bool fused);

// llama as granitemoe: its dense block twice as two experts, and multipliers that the weights undo.
TestModel Granite();
TestModel HuggingFaceGranite();
TestModel DenseGranite();
TestModel HuggingFaceGranite4();

// qwen35moe with silent routed experts and a constant gate on the shared one, and the dense qwen35
// that equals it. Both have a draft head.
TestModel Qwen35MoeOfSharedExperts();
TestModel Qwen35();

// qwen3moe with every expert replaced by the first, and the dense qwen3 that equals it.
TestModel Qwen3MoeOfEqualExperts();
TestModel Qwen3();
TestModel HuggingFaceQwen3();

TestModel Qwen3VlMoe();

// qwen35moe with value heads grouped by key head. Old files have one `ssm_in`.
TestModel Qwen3Next(bool is_old);
// qwen35moe as Ollama writes it, with value heads in either order.
TestModel OllamaQwen35Moe(bool reorders_heads);

// llama as qwen2. Its biases are multiples of `bias`, so only with 0 does it equal llama.
TestModel Qwen2(float bias);
TestModel HuggingFaceQwen2(float bias);
TestModel GlmThatEqualsQwen2(float bias);

// Qwen2(bias) under llama's name, and with llama's order of rows.
TestModel LlamaWithBiases(float bias);
// llama with its dense block twice, as two experts.
TestModel LlamaWithExperts();

// qwen3moe whose second layer has each head and each column of its experts twice, so that its sizes
// are listed by layer.
TestModel UnevenQwen3Moe();

// qwen3moe with only the first half of each value head, or with zeros for the second.
TestModel Qwen3MoeOfHalfValues(bool is_padded);

// gemma4 with silent experts and a norm of ones after its dense block, and the model without
// experts that equals it, since another norm follows.
TestModel Gemma4OfSilentExperts();
TestModel DenseGemma4();

// glm5-next whose attention layer has no indexer, and follows a silent copy of itself that has one.
TestModel Glm5NextThatReusesAChoice();
// glm5-next under the name, and with the settings, of the first published files.
TestModel EarlyGlm5Next();

}  // namespace yoke::testing
