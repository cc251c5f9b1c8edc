#include "coordinator/service/prompt.h"

#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/op_limits.h"
#include "coordinator/service/client_json.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using Messages = google::protobuf::RepeatedPtrField<v1::Message>;

constexpr int kMaxMessages = 50'000;
constexpr int kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxKwargsBytes = 64 << 10;

absl::StatusOr<Json> ReadKwargs(const std::string& kwargs) {
  if (kwargs.size() > kMaxKwargsBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "chat_template_kwargs has %d bytes, but the limit is %d", kwargs.size(), kMaxKwargsBytes));
  }
  return ParseJsonObject<Json>(kwargs.empty() ? "{}" : kwargs, "chat_template_kwargs");
}

absl::StatusOr<Prompt> FromMessages(const TextModel& model, const Messages& messages,
                                    const std::string& kwargs) {
  RETURN_IF_ERROR(model.chat_template.status());
  if (messages.size() > kMaxMessages) {
    return absl::InvalidArgumentError(absl::StrFormat("there are %d messages, but the limit is %d",
                                                      messages.size(), kMaxMessages));
  }
  ASSIGN_OR_RETURN(Json variables, ReadKwargs(kwargs));
  Json& turns = variables["messages"] = Json::array();
  for (const v1::Message& message : messages) {
    if (message.role().empty()) {
      return absl::InvalidArgumentError(absl::StrFormat("messages[%d] has no role", turns.size()));
    }
    Json& turn = turns.emplace_back();
    turn["role"] = message.role() == "developer" ? "system" : message.role();
    turn["content"] = message.content();
    if (!message.name().empty()) turn["name"] = message.name();
  }
  ASSIGN_OR_RETURN(const std::string text, model.chat_template->Render(variables));
  ASSIGN_OR_RETURN(std::vector<int32_t> tokens, model.tokenizer.Encode(text));
  return Prompt{ToValidUtf8(text), std::move(tokens)};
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
absl::StatusOr<Prompt> FromMessagesOrText(const TextModel& model, const Request& request) {
  if (request.messages().empty()) return FromText(model.tokenizer, request.text());
  if (!request.text().empty()) return absl::InvalidArgumentError("give messages or text, not both");
  return FromMessages(model, request.messages(), request.chat_template_kwargs());
}

uint64_t NewSeed() {
  thread_local std::random_device source;
  return uint64_t{source()} << 32 | source();
}

SamplingOptions WithDefaults(const v1::Sampling& given) {
  SamplingOptions options;
  if (given.has_temperature()) options.temperature = given.temperature();
  if (given.has_top_k()) options.top_k = given.top_k();
  if (given.has_top_p()) options.top_p = given.top_p();
  if (given.has_min_p()) options.min_p = given.min_p();
  if (given.has_repetition_penalty()) options.repetition_penalty = given.repetition_penalty();
  if (given.has_presence_penalty()) options.presence_penalty = given.presence_penalty();
  if (given.has_frequency_penalty()) options.frequency_penalty = given.frequency_penalty();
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

absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::GenerateRequest& request) {
  if (request.token_ids().empty()) return FromMessagesOrText(model, request);
  if (!request.messages().empty() || !request.text().empty()) {
    return absl::InvalidArgumentError("give only one of messages, text and token_ids");
  }
  return FromTokens(model.tokenizer, request);
}

absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::TokenizeRequest& request) {
  return FromMessagesOrText(model, request);
}

absl::StatusOr<TokenRequest> MakeTokenRequest(const v1::GenerateRequest& request,
                                              const Prompt& prompt, const Tokenizer& tokenizer) {
  if (prompt.tokens.empty()) return absl::InvalidArgumentError("the prompt is empty");
  RETURN_IF_ERROR(CheckStops(request));
  if (request.logprobs() < 0 || request.logprobs() > kMaxTopLogprobs) {
    return absl::InvalidArgumentError(absl::StrFormat("logprobs must be from 0 to %d, but is %d",
                                                      kMaxTopLogprobs, request.logprobs()));
  }
  TokenRequest result{.prompt = prompt.tokens,
                      .sampling = WithDefaults(request.sampling()),
                      .top_logprobs = request.logprobs(),
                      .score_prompt = request.echo() && request.has_logprobs()};
  if (request.has_max_tokens()) result.max_tokens = request.max_tokens();
  if (!request.ignore_eos()) result.stop_tokens = tokenizer.end_ids();
  return result;
}

}  // namespace yoke
