"""Tiny random models that take images, and their way through llama.cpp's converter."""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

SPECIAL_TOKENS = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad"]
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Like the published encoders, it has heads and an inner width that are no multiple of 32.
VISION = {
    "depth": 2,
    "hidden_size": 96,
    "num_heads": 4,
    "intermediate_size": 136,
    "num_position_embeddings": 36,
    "out_hidden_size": 64,
}
# Every token takes all experts, so that rounding cannot change which.
TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "eos_token_id": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,  # Low enough for every pair to matter.
        "partial_rotary_factor": 0.5,
        "mrope_section": [7, 5, 4],
        "mrope_interleaved": True,
    },
}
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen35moe": ("Qwen3_5Moe", {"layer_types": ["linear_attention", "full_attention"] * 2}),
    "qwen4exp": (
        "Qwen4Exp",
        {
            "output_gate_type": "sigmoid",
            "hc_lowrank": 16,
            "ple_layer_ids": [2],
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 100,
            "split_ngram_parts": 2,
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 64,
            "indexer_budget": 24,
            "indexer_compress_ratio": 4,
        },
    ),
}


def make_tokenizer() -> Any:
    """A token for each byte, one for a pair, and the special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"<|{name}|>" for name in SPECIAL_TOKENS), "an"]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("a", "n")])
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(words[len(alphabet) : -1])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def randomise(module: torch.nn.Module, seed: int) -> None:
    """Every weight is a multiple of 2^-10, which float16 holds exactly."""
    random = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        if weight.dim() == 1:
            weight.copy_(0.2 * noise + (weight == 1))  # Some norms start at 0, and add the 1 later.
        else:
            inputs = weight[0].numel() if "patch_embed" in name else weight.shape[-1]
            weight.copy_(noise * (0.5 if "embed" in name and weight.dim() == 2 else inputs**-0.5))
        weight.copy_((weight * 1024).round().clamp(-2048, 2048) / 1024)


def make_model(name: str, tokenizer: Any, seed: int) -> Any:
    """All models have the same encoder."""
    prefix, text = CONFIGS[name]
    config = getattr(transformers, prefix + "Config")(
        text_config=TEXT | text,
        vision_config=VISION,
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    torch.manual_seed(0)
    model = getattr(transformers, prefix + "ForConditionalGeneration")(config).eval()
    randomise(model, seed)
    for weight in model.model.visual.parameters():
        weight.zero_()
    for layer in model.model.visual.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.reset_parameters()
    randomise(model.model.visual, 0)
    return model


def convert(llama_cpp: Path, model: Any, tokenizer: Any, folder: Path, target: Path) -> None:
    """Writes `target`, and mmproj-F16.gguf beside it."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    colours = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.6, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(colours))

    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import gguf
    from conversion.base import TextModel

    # The converter knows only published tokenizers, and an older name for the sparse layers.
    TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    gguf.GGUFWriter.add_attention_compress_ratios = lambda writer, _: writer.add_array(
        "qwen4exp.attention.compress_ratios", [0, 0, 0, 4]
    )
    mmproj = target.with_name("mmproj-F16.gguf")
    for path, flag in [(target, "--no-mtp"), (mmproj, "--mmproj")]:
        options = ["--outtype", "f16", "--model-name", "Tiny", "--outfile", str(path), flag]
        sys.argv = ["convert", str(folder), *options]
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")
