// A model's Jinja chat template, rendered as Transformers' apply_chat_template renders it.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "common/base/status.h"

namespace yoke {

// Immutable, cheap to copy, and safe to use from any number of threads.
class ChatTemplate {
 public:
  struct Source {
    std::string text;
    std::string tool_use_text;  // If not empty, renders the chats that come with tools.
    std::map<std::string, std::string> special_tokens;  // "bos_token", "eos_token" and the like.
  };

  // Fails with InvalidArgument, naming the line, if the template does not parse.
  static absl::StatusOr<ChatTemplate> Create(const Source& source);

  // `variables` is an object, whose keys keep their order:
  //   "messages"               [{"role": "user", "content": "Hi"}, ...]
  //   "add_generation_prompt"  true unless given
  //   "tools", "documents"     null unless given
  // and any other that the template reads, such as "enable_thinking". Encode the result without
  // add_bos. Time and memory are bounded whatever the template does. Every failure is
  // InvalidArgument with the reason, such as the message of the template's raise_exception().
  absl::StatusOr<std::string> Render(const nlohmann::ordered_json& variables) const;

  // Whether the template's source contains `text`.
  bool Mentions(std::string_view text) const;

 private:
  struct Parsed;
  explicit ChatTemplate(std::shared_ptr<const Parsed> parsed) : parsed_(std::move(parsed)) {}

  std::shared_ptr<const Parsed> parsed_;
};

}  // namespace yoke
