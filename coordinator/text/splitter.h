// The pre-tokenizer: cuts text into the pieces within which bytes may merge.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"

struct pcre2_real_code_8;

namespace yoke {

// Any number of threads may use one.
class Splitter {
 public:
  using Sink = std::function<void(std::string_view)>;

  // See Vocabulary::split_patterns.
  static absl::StatusOr<Splitter> Create(const std::vector<std::string>& patterns);

  // `text` must be valid UTF-8. The pieces that `take` is given cover it in order.
  absl::Status Split(std::string_view text, const Sink& take) const;

 private:
  std::vector<std::shared_ptr<pcre2_real_code_8>> patterns_;
};

}  // namespace yoke
