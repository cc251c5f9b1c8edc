#include "coordinator/service/prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/base/op_limits.h"
#include "coordinator/service/conversation.h"
#include "coordinator/service/fill_in_middle.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/service/random_id.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxKwargsBytes = 64 << 10;

bool SwitchesReasoning(const std::string& key, const Json& value) {
  return key == "thinking" || key == "enable_thinking" ||
         (key == "reasoning_effort" && value == "none");
}

// The reasoning switch has several names, and a request's overrides the default under all of them.
absl::Status AddDefaultVariables(const std::string& defaults, Json& variables) {
  if (defaults.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Json given, ParseJsonObject(defaults, "--chat-template-kwargs"));
  bool has_switch = false;
  for (const auto& [key, value] : variables.items()) has_switch |= SwitchesReasoning(key, value);
  for (const auto& [key, value] : given.items()) {
    if (!has_switch || !SwitchesReasoning(key, value)) variables.emplace(key, Json(value));
  }
  return absl::OkStatus();
}

// Settings such as "high" are left unguarded, since the template compares them with its own words.
absl::StatusOr<Json> ReadVariables(const std::string& kwargs, const RequestDefaults& defaults,
                                   const TemplateTraits& traits, const MarkerGuard& guard) {
  if (kwargs.size() > kMaxKwargsBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "chat_template_kwargs has %d bytes, but the limit is %d", kwargs.size(), kMaxKwargsBytes));
  }
  ASSIGN_OR_RETURN(Json variables,
                   ParseJsonObject(kwargs.empty() ? "{}" : kwargs, "chat_template_kwargs"));
  RETURN_IF_ERROR(AddDefaultVariables(defaults.chat_template_kwargs, variables));
  for (Json& value : variables) {
    const auto* text = value.get_ptr<const std::string*>();
    if (text == nullptr || !std::ranges::all_of(*text, absl::ascii_isalnum)) {
      value = guard.Guard(value);
    }
  }
  if (MemberOf(variables, "enable_thinking") == "false") variables["enable_thinking"] = false;
  if (MemberOf(variables, "reasoning_effort") == "none")
    variables.emplace("enable_thinking", false);
  // Templates disagree on the name of the switch.
  for (const auto& [given, other] :
       {std::pair{"thinking", "enable_thinking"}, std::pair{"enable_thinking", "thinking"}}) {
    const Json value = MemberOf(variables, given);
    if (value.is_boolean() && !variables.contains(other)) variables[other] = value;
  }
  for (const auto& [lacking, nearest] : traits.nearest_efforts) {
    if (MemberOf(variables, "reasoning_effort") == lacking) variables["reasoning_effort"] = nearest;
  }
  return variables;
}

bool MayBeConstrained(const v1::TokenizeRequest& /*request*/) { return false; }

bool MayBeConstrained(const v1::GenerateRequest& request) {
  return !request.json_schema().empty() || request.require_tool_call() ||
         !request.required_tool().empty() || request.forbid_tool_calls() ||
         !request.allowed_tools().empty() ||
         std::ranges::any_of(request.tools(), &v1::Tool::strict);
}

// Also closes reasoning that the template opens although the request wants none.
Opening FindOpening(const TemplateTraits& traits, bool may_reason, bool may_be_constrained,
                    std::string& text) {
  const ReasoningMarkers& markers = traits.dialect->reasoning;
  // Such a model has no switch, and a grammar starts only where a message does.
  const bool is_in_header = !traits.dialect->message_start.empty();
  if (is_in_header && (!may_reason || may_be_constrained)) text += markers.open;
  const std::string_view solid = WithoutFinalSpaces(text);
  if (solid.ends_with(std::string(markers.open).append(markers.label))) {
    if (may_reason) return Opening::kInReasoning;
    text += markers.ending;
    return Opening::kAnswer;
  }
  const bool is_free = may_reason && traits.reasons && !solid.ends_with(markers.close);
  return is_free ? Opening::kMayReason : Opening::kAnswer;
}

// Renders up to the end of the last message's content, or without any of its reasoning, by cutting
// at a mark that is put there.
absl::StatusOr<std::string> RenderUnfinished(const ChatTemplate& chat_template, Json& variables) {
  Json& last = variables["messages"].back();
  if (last["role"] != "assistant" || last.contains("tool_calls")) {
    return absl::InvalidArgumentError(
        "continue_last_message needs the last message to be an assistant's, without calls");
  }
  const std::string mark = RandomId("mark");
  const bool is_reasoning = last["content"] == "" && last.contains("reasoning_content");
  last[is_reasoning ? "reasoning_content" : "content"].get_ref<std::string&>() += mark;
  variables["add_generation_prompt"] = false;
  ASSIGN_OR_RETURN(const std::string text, chat_template.Render(variables));
  const size_t end = text.find(mark);
  if (end != std::string::npos) return text.substr(0, end);
  return absl::InvalidArgumentError("the chat template drops the message that is to be continued");
}

template <typename Request>
absl::StatusOr<Prompt> FromMessages(const TextModel& model, const Request& request,
                                    const ImageInput& input, const RequestDefaults& defaults) {
  RETURN_IF_ERROR(model.chat_template.status());
  const MarkerGuard guard(model.tokenizer, model.markers);
  ASSIGN_OR_RETURN(Json variables,
                   ReadVariables(request.chat_template_kwargs(), defaults, model.traits, guard));
  ReplyFormat reply{.dialect = model.traits.dialect, .opening = Opening::kAnswer};
  if (!request.tools().empty()) {
    ASSIGN_OR_RETURN(Json tools, TemplateTools(request.tools(), model.traits));
    variables["tools"] = guard.Guard(tools);
    reply.calls.tools = Toolbox(std::move(tools));
  }
  MessageImages images(model.tokenizer, guard, input);
  ASSIGN_OR_RETURN(const Messages* messages, images.Mark(request.messages()));
  ASSIGN_OR_RETURN(variables["messages"], TemplateMessages(*messages, model, guard));
  const bool continues_turn = variables["messages"].back()["role"] == "tool";
  if (const auto adapt = model.traits.dialect->adapt_variables) adapt(variables);
  absl::StatusOr<std::string> text = request.continue_last_message()
                                         ? RenderUnfinished(*model.chat_template, variables)
                                         : model.chat_template->Render(variables);
  if (!text.ok()) {
    return absl::InvalidArgumentError(guard.Unguard(std::string(text.status().message())));
  }
  if (request.continue_last_message()) {
    const v1::Message& last = *request.messages().rbegin();
    reply.prefix = last.content();
    if (last.content().empty() && !last.reasoning().empty()) reply.opening = Opening::kInReasoning;
  } else {
    const bool may_reason = MemberOf(variables, "enable_thinking") != false;
    reply.opening = FindOpening(model.traits, may_reason, MayBeConstrained(request), *text);
  }
  variables = nullptr;  // A long conversation is in memory several times over by now.
  ASSIGN_OR_RETURN(std::vector<int32_t> tokens, images.Encode(*text));
  return Prompt{ToValidUtf8(guard.Unguard(*text)), std::move(tokens), std::move(reply),
                images.placed(), continues_turn};
}

// Where reasoning is a message of its own, the token that closes it also ends the user's messages.
std::optional<int32_t> MessageEnd(const TextModel& model) {
  const ChatDialect& dialect = *model.traits.dialect;
  if (dialect.message_start.empty()) return std::nullopt;
  const auto tokens = model.tokenizer.Encode(dialect.reasoning.close);
  if (!tokens.ok() || tokens->size() != 1) return std::nullopt;
  return tokens->front();
}

absl::StatusOr<Prompt> FromText(const Tokenizer& tokenizer, const std::string& text) {
  ASSIGN_OR_RETURN(std::vector<int32_t> tokens, tokenizer.Encode(text, {.add_bos = true}));
  return Prompt{text, std::move(tokens)};
}

Prompt FromTokens(const Tokenizer& tokenizer, const v1::GenerateRequest& request) {
  Prompt prompt{.tokens = {request.token_ids().begin(), request.token_ids().end()}};
  if (request.echo()) {
    for (const int32_t token : prompt.tokens) prompt.text += tokenizer.Bytes(token);
    prompt.text = ToValidUtf8(prompt.text);
  }
  return prompt;
}

template <typename Request>
absl::Status CheckChatFields(const Request& request) {
  if (!request.messages().empty()) return absl::OkStatus();
  if (request.tools().empty() && !request.continue_last_message()) return absl::OkStatus();
  return absl::InvalidArgumentError("tools and continue_last_message need messages");
}

template <typename Request>
absl::StatusOr<Prompt> FromMessagesOrText(const TextModel& model, const Request& request,
                                          const ImageInput& images,
                                          const RequestDefaults& defaults) {
  if (request.messages().empty()) return FromText(model.tokenizer, request.text());
  if (!request.text().empty()) return absl::InvalidArgumentError("give messages or text, not both");
  return FromMessages(model, request, images, defaults);
}

uint64_t NewSeed() {
  thread_local std::random_device source;
  return uint64_t{source()} << 32 | source();
}

SamplingOptions WithDefaults(const v1::Sampling& given, const SamplingDefaults& model) {
  SamplingOptions options;
  if (model.temperature) options.temperature = static_cast<float>(*model.temperature);
  if (model.top_k) options.top_k = static_cast<int>(*model.top_k);
  if (model.top_p) options.top_p = static_cast<float>(*model.top_p);
  if (model.min_p) options.min_p = static_cast<float>(*model.min_p);
  if (model.repetition_penalty) {
    options.repetition_penalty = static_cast<float>(*model.repetition_penalty);
  }
  if (given.has_temperature()) options.temperature = given.temperature();
  if (given.has_top_k()) options.top_k = given.top_k();
  if (given.has_top_p()) options.top_p = given.top_p();
  if (given.has_min_p()) options.min_p = given.min_p();
  if (given.has_repetition_penalty()) options.repetition_penalty = given.repetition_penalty();
  if (given.has_presence_penalty()) options.presence_penalty = given.presence_penalty();
  if (given.has_frequency_penalty()) options.frequency_penalty = given.frequency_penalty();
  options.logit_bias = {given.logit_bias().begin(), given.logit_bias().end()};
  for (const int32_t token : model.suppressed) options.logit_bias[token] = -100;  // The API's ban.
  options.seed = given.has_seed() ? given.seed() : NewSeed();
  return options;
}

absl::Status CheckStops(const v1::GenerateRequest& request) {
  if (request.stop_size() > kMaxStops) {
    return absl::InvalidArgumentError(absl::StrFormat("stop has %d strings, but the limit is %d",
                                                      request.stop_size(), kMaxStops));
  }
  for (const std::string& stop : request.stop()) {
    if (stop.size() > kMaxStopBytes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "a stop string has %d bytes, but the limit is %d", stop.size(), kMaxStopBytes));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::GenerateRequest& request,
                                  const ImageInput& images, const RequestDefaults& defaults) {
  RETURN_IF_ERROR(CheckChatFields(request));
  if (!request.suffix().empty()) {
    if (!request.messages().empty() || !request.token_ids().empty()) {
      return ParameterError("suffix", "is not supported unless the prompt is text");
    }
    return FillInMiddle(model, request.text(), request.suffix());
  }
  if (request.token_ids().empty()) {
    ASSIGN_OR_RETURN(Prompt prompt, FromMessagesOrText(model, request, images, defaults));
    if (prompt.reply) {
      CallRules& calls = prompt.reply->calls;
      if (request.forbid_tool_calls()) calls.tools = {};
      calls.single_call = request.single_tool_call();
      calls.has_prose_or_calls = !request.json_schema().empty();
    }
    return prompt;
  }
  if (!request.messages().empty() || !request.text().empty()) {
    return absl::InvalidArgumentError("give only one of messages, text and token_ids");
  }
  return FromTokens(model.tokenizer, request);
}

absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::TokenizeRequest& request,
                                  const ImageInput& images, const RequestDefaults& defaults) {
  RETURN_IF_ERROR(CheckChatFields(request));
  return FromMessagesOrText(model, request, images, defaults);
}

absl::StatusOr<TokenRequest> MakeTokenRequest(const v1::GenerateRequest& request,
                                              const Prompt& prompt, const TextModel& model,
                                              const RequestDefaults& defaults) {
  if (prompt.tokens.empty()) return absl::InvalidArgumentError("the prompt is empty");
  RETURN_IF_ERROR(CheckStops(request));
  if (request.logprobs() < 0 || request.logprobs() > kMaxTopLogprobs) {
    return absl::InvalidArgumentError(absl::StrFormat("logprobs must be from 0 to %d, but is %d",
                                                      kMaxTopLogprobs, request.logprobs()));
  }
  v1::Sampling sampling = defaults.sampling;
  sampling.MergeFrom(request.sampling());
  TokenRequest result{.prompt = prompt.tokens,
                      .sampling = WithDefaults(sampling, model.sampling),
                      .top_logprobs = request.logprobs(),
                      .score_prompt = request.echo() && request.has_logprobs(),
                      .cache_salt = request.cache_salt()};
  if (request.has_max_tokens()) result.max_tokens = request.max_tokens();
  result.continues_turn = prompt.continues_turn;
  result.message_end = MessageEnd(model);
  if (request.ignore_eos()) return result;
  result.stop_tokens = model.tokenizer.end_ids();
  result.stop_tokens.insert(result.stop_tokens.end(), prompt.end_tokens.begin(),
                            prompt.end_tokens.end());
  return result;
}

}  // namespace yoke
