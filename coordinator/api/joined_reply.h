// One choice's responses, joined for a reply that is not streamed.
#pragma once

#include <cstdint>
#include <ranges>
#include <string>
#include <vector>

#include "proto/inference.pb.h"

namespace yoke {

// Log-probabilities are kept serialized, which takes a sixth of the memory of their messages.
class JoinedReply {
  static v1::Logprobs Parse(const std::string& serialized);

 public:
  void Add(v1::GenerateResponse news);

  // Everything but the log-probabilities.
  const v1::GenerateResponse& response() const { return response_; }
  // Ranges of v1::Logprobs.
  auto prompt_logprobs() const { return prompt_logprobs_ | std::views::transform(&Parse); }
  auto logprobs() const { return logprobs_ | std::views::transform(&Parse); }

  bool finished() const { return response_.has_usage(); }
  // About what it takes in memory.
  int64_t bytes() const { return bytes_; }

 private:
  v1::GenerateResponse response_;
  std::vector<std::string> prompt_logprobs_;
  std::vector<std::string> logprobs_;
  int64_t bytes_ = 0;
};

}  // namespace yoke
