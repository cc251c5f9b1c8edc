#include "coordinator/api/foreign_fields.h"

namespace yoke {
namespace {

constexpr Unsupported kForeignFields[] = {
    // vLLM's.
    {"allowed_token_ids"},
    {"bad_words"},
    {"chat_template"},
    {"documents"},
    {"guided_choice"},
    {"guided_grammar"},
    {"guided_json"},
    {"guided_regex"},
    {"include_stop_str_in_output", "[false]"},
    {"length_penalty", "[1]"},
    {"logits_processors"},
    {"lora_request"},
    {"min_tokens", "[0]"},
    {"mm_processor_kwargs"},
    {"prompt_embeds"},
    {"prompt_logprobs"},
    {"repetition_detection"},
    {"skip_special_tokens", "[true]"},
    {"stop_token_ids"},
    {"structural_tag"},
    {"structured_outputs"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "[false]"},
    // SGLang's.
    {"custom_logit_processor"},
    {"custom_params"},
    {"ebnf"},
    {"lora_path"},
    {"no_stop_trim", "[false]"},
    {"regex"},
    {"sampling_params"},
    {"separate_reasoning", "[true]"},
    {"stop_regex"},
    // llama.cpp's. Those that only tune one of these, such as dry_base, change nothing alone.
    {"adaptive_target", "[-1]"},
    {"dry_multiplier", "[0]"},
    {"dynatemp_range", "[0]"},
    {"grammar"},
    {"json_schema"},
    {"lora"},
    {"min_keep", "[0, 1]"},
    {"mirostat", "[0]"},
    {"n_cmpl", "[1]"},
    {"n_indent", "[0]"},
    {"n_probs", "[0]"},
    {"parse_tool_calls", "[true]"},
    {"post_sampling_probs", "[false]"},
    {"reasoning_budget_message"},
    {"reasoning_format", R"(["auto", "deepseek"])"},
    {"samplers"},
    {"t_max_predict_ms", "[-1, 0]"},
    {"top_n_sigma", "[-1, 0]"},
    {"typical_p", "[1]"},
    {"xtc_probability", "[0]"},
    // Ollama's.
    {"format"},
    {"options"},
    // Those of TabbyAPI, KoboldCpp and Transformers.
    {"banned_strings"},
    {"banned_tokens"},
    {"chat_template_args"},
    {"do_sample", "[true]"},
    {"dynamic_temperature", "[false]"},
    {"epsilon_cutoff", "[0]"},
    {"eta_cutoff", "[0]"},
    {"grammar_string"},
    {"min_new_tokens", "[0]"},
    {"mirostat_mode", "[0]"},
    {"no_repeat_ngram_size", "[0]"},
    {"nsigma", "[0]"},
    {"num_beams", "[1]"},
    {"rep_pen", "[1]"},
    {"sampler_order"},
    {"smoothing_factor", "[0]"},
    {"temperature_last", "[false]"},
    {"tfs", "[1]"},
    {"tfs_z", "[1]"},
    {"top_a", "[0]"},
    {"top_nsigma", "[-1, 0]"},
    {"typical", "[1]"},
};

// Yoke's penalties cover all earlier tokens.
constexpr Unsupported kPenaltyRanges[] = {
    {"penalty_range", "[-1]"}, {"repeat_last_n", "[-1]"}, {"repetition_penalty_range", "[0, -1]"}};

}  // namespace

void RefuseForeignFields(const JsonFields& fields) {
  fields.Refuse(kForeignFields);
  const auto differs = [&](const char* name, float neutral) {
    return fields.Number(name).value_or(neutral) != neutral;
  };
  if (differs("repeat_penalty", 1) || differs("repetition_penalty", 1) ||
      differs("presence_penalty", 0) || differs("frequency_penalty", 0)) {
    fields.Refuse(kPenaltyRanges);
  }
}

}  // namespace yoke
