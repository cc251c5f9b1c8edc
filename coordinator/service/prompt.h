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

struct Prompt {
  std::string text;  // Valid UTF-8. For token ids it is only filled in if the request has `echo`.
  std::vector<int32_t> tokens;
  std::optional<ReplyFormat> reply;  // For messages.
  std::vector<PromptImage> images;
  bool continues_turn = false;  // Whether the template got a tool's result last.
};

// These two decode no image.
absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::GenerateRequest& request,
                                  const ImageInput& images = {});
absl::StatusOr<Prompt> ReadPrompt(const TextModel& model, const v1::TokenizeRequest& request,
                                  const ImageInput& images = {});

// Fills in the defaults, and checks what the engine does not: that checks the length, the token ids
// and the ranges of the sampling options.
absl::StatusOr<TokenRequest> MakeTokenRequest(const v1::GenerateRequest& request,
                                              const Prompt& prompt, const TextModel& model);

}  // namespace yoke
