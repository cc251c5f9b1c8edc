// What a request demands of the form of its reply.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "common/base/status.h"
#include "coordinator/grammar/reply_compiler.h"
#include "coordinator/service/prompt.h"

namespace yoke {

// Compiled once for a request, and shared by its samples. Immutable; any thread may call it.
class ReplyConstraint {
 public:
  struct Parts;
  explicit ReplyConstraint(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  // The token masks for one sample, at the start of its reply. The result may outlive this.
  std::shared_ptr<TokenConstraint> NewSample() const;

  // A grammar cannot enforce every keyword, so these validate what a sample has finished: the text
  // of a reply that ended by itself and has no calls, and each whole call. They fail with Aborted,
  // naming the keyword and the path. What the request does not constrain passes.
  absl::Status CheckAnswer(std::string_view text) const;
  absl::Status CheckCall(std::string_view name, std::string_view arguments_json) const;

 private:
  std::shared_ptr<const Parts> parts_;
};

// One for each model. Copies share their cache, and any thread may call them.
class ConstraintCompiler {
 public:
  explicit ConstraintCompiler(const Tokenizer& tokenizer) : compiler_(tokenizer) {}

  // Null if the request demands nothing. A failure is worded for the client. Blocks while it
  // compiles, but returns Cancelled soon after `is_abandoned`, if given, returns true.
  absl::StatusOr<std::shared_ptr<const ReplyConstraint>> Compile(
      const v1::GenerateRequest& request, const Prompt& prompt, const TextModel& model,
      const std::function<bool()>& is_abandoned = {}) const;

 private:
  ReplyCompiler compiler_;
};

}  // namespace yoke
