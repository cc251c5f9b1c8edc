// /tokenize, /detokenize and /apply-template, for clients of both llama.cpp's server and vLLM.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/service/service.h"

namespace yoke {

// Each takes a request's body, and gives that of its reply.
absl::StatusOr<std::string> AnswerTokenize(const Service& service, std::string_view body);
absl::StatusOr<std::string> AnswerDetokenize(const Service& service, std::string_view body);
absl::StatusOr<std::string> AnswerApplyTemplate(const Service& service, std::string_view body);

}  // namespace yoke
