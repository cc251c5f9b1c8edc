// The way from a client's request to tokens. Every failure is worded for the client.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/chat/reply_parser.h"
#include "coordinator/chat/text_model.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/service/message_images.h"
#include "proto/inference.pb.h"

namespace yoke {

// What a server's operator has set for the requests that do not say.
struct RequestDefaults {
  v1::Sampling sampling;             // It wins over the model's own.
  std::string chat_template_kwargs;  // A JSON object, or empty.
};

struct Prompt {
  std::string text;  // Valid UTF-8. For token ids it is only filled in if the request has `echo`.
  std::vector<int32_t> tokens;
  std::optional<ReplyFormat> reply;  // For messages.
  std::vector<PromptImage> images;
  bool continues_turn = false;      // Whether the template got a tool's result last.
  std::vector<int32_t> end_tokens;  // These end the reply, as the model's own do.
};

// These two decode no image.
absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::GenerateRequest& request,
                                  const ImageInput& images = {},
                                  const RequestDefaults& defaults = {});
absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::TokenizeRequest& request,
                                  const ImageInput& images = {},
                                  const RequestDefaults& defaults = {});

// Fills in the defaults, and checks what the engine does not: that checks the length, the token ids
// and the ranges of the sampling options.
absl::StatusOr<TokenRequest> MakeTokenRequest(const v1::GenerateRequest& request,
                                              const Prompt& prompt, const TextModel& model,
                                              const RequestDefaults& defaults = {});

}  // namespace yoke
