// Compiles the form of a reply away from the caller's thread, and remembers the results.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "coordinator/chat/call_layout.h"
#include "coordinator/grammar/token_masks.h"

namespace yoke {

class SchemaDocument;

// A ReplyShape with its schemas as text. An empty schema allows anything.
struct ReplyForm {
  struct Tool {
    auto operator<=>(const Tool&) const = default;

    std::string name, schema;
    bool is_strict = false;  // If not, a schema that cannot be used is ignored.
  };

  auto operator<=>(const ReplyForm&) const = default;

  std::string answer_schema;
  const CallLayout* layout = nullptr;  // Must have static storage.
  std::vector<Tool> tools;
  std::vector<std::string> ruled_out;
  bool shows_answer_names = false;
  bool needs_call = false;
  bool follows_reasoning = false;
};

struct CompiledForm {
  // These fail with Aborted, naming the keyword and the path.
  absl::Status CheckAnswer(std::string_view text) const;
  absl::Status CheckCall(std::string_view name, std::string_view arguments_json) const;

  TokenMasks masks;
  std::shared_ptr<const SchemaDocument> answer;  // May be null.
  // All that may be called. Only the strict ones have a schema.
  std::map<std::string, std::shared_ptr<const SchemaDocument>, std::less<>> tools;
};

// Copies share their cache, and any thread may call them. Making one costs nothing: the vocabulary
// is indexed for the first form.
class ReplyCompiler {
 public:
  explicit ReplyCompiler(const Tokenizer& tokenizer);

  // Forms are compiled one at a time, which bounds the memory. Waits for at most a minute, and
  // returns Cancelled soon after `is_abandoned`, if given, returns true.
  absl::StatusOr<std::shared_ptr<const CompiledForm>> Compile(
      const ReplyForm& form, const std::function<bool()>& is_abandoned = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace yoke
