#include "coordinator/grammar/token_masks.h"

#include <algorithm>
#include <map>

#include "common/arithmetic.h"
#include "coordinator/grammar/matcher.h"

namespace yoke {
namespace {

// A position takes a kilobyte, and a mask a bit for each token.
constexpr int kMostPositions = 8192;
constexpr size_t kMostMasks = 256;

void Set(TokenId token, bool allowed, std::vector<uint32_t>& mask) {
  const uint32_t bit = 1U << token % 32;
  allowed ? mask[token / 32] |= bit : mask[token / 32] &= ~bit;
}

}  // namespace

// The tokens in the order of their bytes, so that a common start is followed only once.
struct TokenMasks::Index {
  struct Entry {
    std::string_view bytes;
    TokenId token;
    int common;  // Bytes that it shares with the entry before.
  };

  Tokenizer tokenizer;
  std::vector<Entry> entries;
  std::vector<TokenId> controls;
  std::optional<TokenId> think;
};

class TokenMasks::Constraint final : public TokenConstraint {
 public:
  Constraint(std::shared_ptr<const Index> index, ReplyGrammar grammar, Opening opening,
             std::vector<TokenId> forbidden)
      : index_(std::move(index)),
        matcher_(std::move(grammar.grammar)),
        reasoning_(grammar.reasoning),
        position_(matcher_.Start(opening == Opening::kInReasoning ? reasoning_ : grammar.answer)),
        think_(opening == Opening::kMayReason ? index_->think : std::nullopt),
        forbidden_(std::move(forbidden)) {
    Allowed();  // On the request's thread, where a large grammar delays nobody else.
  }

  const std::vector<uint32_t>& Allowed() override {
    if (masks_.size() > kMostMasks || matcher_.positions() > kMostPositions) {
      masks_.clear();
      position_ = matcher_.KeepOnly(position_);
    }
    const auto [mask, is_new] = masks_.try_emplace(position_);
    if (is_new) mask->second = FindMask();
    return mask->second;
  }

  bool Advance(int32_t token) override {
    const std::vector<uint32_t>& mask = Allowed();
    if (token / 32 >= std::ssize(mask) || (mask[token / 32] >> token % 32 & 1) == 0) return false;
    if (token == think_) {
      position_ = matcher_.Start(reasoning_);
    } else {
      for (const char byte : index_->tokenizer.Bytes(token))
        position_ = matcher_.Next(position_, byte);
    }
    if (std::exchange(think_, std::nullopt)) masks_.clear();
    return true;
  }

 private:
  std::vector<uint32_t> FindMask() {
    std::vector<uint32_t> mask(DivideUp(index_->tokenizer.size(), 32));
    std::vector<Matcher::Position> path = {position_};  // After each byte of the last entry.
    for (const auto& [bytes, token, common] : index_->entries) {
      if (common >= std::ssize(path)) continue;  // It has the byte at which an earlier one failed.
      path.resize(common + 1);
      while (path.size() <= bytes.size()) {
        const Matcher::Position next = matcher_.Next(path.back(), bytes[path.size() - 1]);
        if (next == Matcher::kDead) break;
        path.push_back(next);
      }
      if (path.size() > bytes.size()) Set(token, true, mask);
    }
    for (const TokenId token : forbidden_) Set(token, false, mask);
    for (const TokenId token : index_->tokenizer.end_ids())
      Set(token, matcher_.MayEnd(position_), mask);
    if (think_) Set(*think_, true, mask);
    return mask;
  }

  const std::shared_ptr<const Index> index_;
  Matcher matcher_;
  const Grammar::State reasoning_;
  Matcher::Position position_;
  std::optional<TokenId> think_;  // While it may still open the reasoning.
  const std::vector<TokenId> forbidden_;
  std::map<Matcher::Position, std::vector<uint32_t>> masks_;
};

TokenMasks::TokenMasks(const Tokenizer& tokenizer) {
  auto index = std::make_shared<Index>(Index{tokenizer});
  for (TokenId token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.Bytes(token);
    if (!bytes.empty()) index->entries.push_back({bytes, token, 0});
    if (tokenizer.IsSpecial(token)) index->controls.push_back(token);
    if (bytes == "<think>") index->think = token;
  }
  std::ranges::sort(index->entries, {}, &Index::Entry::bytes);
  for (std::string_view before; Index::Entry & entry : index->entries) {
    entry.common =
        static_cast<int>(std::ranges::mismatch(before, entry.bytes).in1 - before.begin());
    before = entry.bytes;
  }
  index_ = std::move(index);
}

std::shared_ptr<TokenConstraint> TokenMasks::Constrain(
    ReplyGrammar grammar, Opening opening,
    const std::function<bool(std::string_view)>& is_text) const {
  std::vector<TokenId> forbidden = index_->controls;
  std::erase_if(forbidden, [&](TokenId token) { return is_text(index_->tokenizer.Bytes(token)); });
  return std::make_shared<Constraint>(index_, std::move(grammar), opening, std::move(forbidden));
}

}  // namespace yoke
