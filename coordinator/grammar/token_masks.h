// Which tokens keep a reply within its grammar.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "coordinator/chat/reply_parser.h"
#include "coordinator/grammar/reply_grammar.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/text/tokenizer.h"

namespace yoke {

// Immutable and cheap to copy.
class TokenMasks {
 public:
  explicit TokenMasks(const Tokenizer& tokenizer);

  // `is_text` says whether a control token with that spelling counts as text. Others are forbidden,
  // but for end tokens where the grammar may end.
  std::shared_ptr<TokenConstraint> Constrain(
      ReplyGrammar grammar, Opening opening,
      const std::function<bool(std::string_view)>& is_text) const;

 private:
  struct Index;
  class Constraint;

  std::shared_ptr<const Index> index_;
};

}  // namespace yoke
