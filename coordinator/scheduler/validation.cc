#include "coordinator/scheduler/validation.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "common/base/op_limits.h"
#include "common/base/status.h"

namespace yoke {
namespace {

absl::Status CheckRange(const std::string& name, double value, double low, double high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %.7g, but must be from %g to %g", name, value, low, high));
}

absl::Status CheckNotNegative(const char* name, double value) {
  if (value >= 0 && std::isfinite(value)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %.7g, but must be a finite number, 0 or more", name, value));
}

absl::Status CheckTokens(const char* where, const std::vector<int32_t>& tokens, int vocabulary) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] >= 0 && tokens[i] < vocabulary) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "token id %d at index %d of the %s is out of range: the vocabulary has ids 0 to %d",
        tokens[i], i, where, vocabulary - 1));
  }
  return absl::OkStatus();
}

absl::Status CheckLength(const TokenRequest& request, int context) {
  const int64_t length = std::ssize(request.prompt);
  if (length == 0) return absl::InvalidArgumentError("the prompt is empty");
  const int longest = request.max_tokens == 0 ? context : context - 1;  // A reply needs a token.
  if (length <= longest) return absl::OkStatus();
  // Coding agents and client libraries recognise an overflow by these two phrases.
  return absl::OutOfRangeError(
      absl::StrFormat("prompt is too long: %d tokens > %d maximum; this model's maximum context "
                      "length is %d tokens",
                      length, length > context ? context : longest, context));
}

absl::Status CheckLogitBias(const std::map<int32_t, float>& biases, int vocabulary) {
  if (biases.size() > kMaxLogitBiases) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "logit_bias has %d tokens, but may have at most %d", biases.size(), kMaxLogitBiases));
  }
  for (const auto& [token, bias] : biases) {
    if (token < 0 || token >= vocabulary) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "token id %d in logit_bias is out of range: the vocabulary has ids 0 to %d", token,
          vocabulary - 1));
    }
    RETURN_IF_ERROR(CheckRange(absl::StrFormat("logit_bias of token %d", token), bias, -100, 100));
  }
  return absl::OkStatus();
}

absl::Status CheckSampling(const SamplingOptions& sampling) {
  // Beyond these bounds a penalised logit could overflow.
  RETURN_IF_ERROR(CheckRange("repetition_penalty", sampling.repetition_penalty, 0.01F, 100));
  RETURN_IF_ERROR(CheckRange("presence_penalty", sampling.presence_penalty, -2, 2));
  RETURN_IF_ERROR(CheckRange("frequency_penalty", sampling.frequency_penalty, -2, 2));
  RETURN_IF_ERROR(CheckNotNegative("temperature", sampling.temperature));
  RETURN_IF_ERROR(CheckNotNegative("top_k", sampling.top_k));
  RETURN_IF_ERROR(CheckRange("top_p", sampling.top_p, 0, 1));
  return CheckRange("min_p", sampling.min_p, 0, 1);
}

}  // namespace

absl::Status ValidateRequest(const TokenRequest& request, int vocabulary, int context) {
  RETURN_IF_ERROR(CheckNotNegative("max_tokens", request.max_tokens.value_or(0)));
  RETURN_IF_ERROR(CheckLength(request, context));
  RETURN_IF_ERROR(CheckTokens("prompt", request.prompt, vocabulary));
  RETURN_IF_ERROR(CheckTokens("stop tokens", request.stop_tokens, vocabulary));
  RETURN_IF_ERROR(CheckRange("top_logprobs", request.top_logprobs, 0, kMaxTopLogprobs));
  RETURN_IF_ERROR(CheckLogitBias(request.sampling.logit_bias, vocabulary));
  return CheckSampling(request.sampling);
}

}  // namespace yoke
