// The reference models in other layouts and architectures. Each computes the same function as the
// model that it is made from.
#pragma once

#include "tests/common/models/test_model.h"

namespace yoke::testing {

// qwen3moe with attn_qkv and ffn_gate_up_exps.
TestModel FusedQwen3Moe();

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

}  // namespace yoke::testing
