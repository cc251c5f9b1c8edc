#include "coordinator/text/byte_pairs.h"

#include <algorithm>

namespace yoke {
namespace {

constexpr int32_t kNoSymbol = -1;
// Up to this length the heap alone is faster than sweeping.
constexpr size_t kShortPieceBytes = 256;

}  // namespace

MergeTable::MergeTable(const Vocabulary& vocabulary) : ignore_merges_(vocabulary.ignore_merges) {
  ids_.reserve(vocabulary.tokens.size());
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const Token& token = vocabulary.tokens[id];
    if (token.kind == Token::Kind::kMerged) ids_.emplace(token.bytes, id);
  }
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] = Find(std::string(1, static_cast<char>(byte)));
  }
  ranks_.reserve(vocabulary.merges.size());
  for (const auto& [left, right] : vocabulary.merges) {
    const Merge merge = {Find(left), Find(right), Find(left + right)};
    if (merge.left == kNoToken || merge.right == kNoToken || merge.result == kNoToken) continue;
    ranks_[{merge.left, merge.right}] = static_cast<int32_t>(merges_.size());
    merges_.push_back(merge);
  }
}

TokenId MergeTable::Find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found == ids_.end() ? kNoToken : found->second;
}

void PairEncoder::Encode(std::string_view piece, std::vector<TokenId>& ids) {
  if (table_.ignore_merges_) {
    if (const TokenId id = table_.Find(piece); id != MergeTable::kNoToken) return ids.push_back(id);
  }
  symbols_.clear();
  symbols_.reserve(piece.size());
  for (const char byte : piece) {
    const TokenId id = table_.byte_ids_[static_cast<uint8_t>(byte)];
    const auto index = static_cast<int32_t>(symbols_.size());
    if (id != MergeTable::kNoToken) symbols_.push_back({id, index - 1, index + 1});
  }
  if (symbols_.empty()) return;
  symbols_.back().next = kNoSymbol;

  sweep_rank_ = piece.size() <= kShortPieceBytes ? INT32_MAX : -1;
  for (int32_t left = 0; left < std::ssize(symbols_); ++left) Propose(left);
  DrainUrgent();
  while (!waiting_ranks_.empty()) SweepLowestRank();
  for (int32_t i = 0; i != kNoSymbol; i = symbols_[i].next) ids.push_back(symbols_[i].id);
}

void PairEncoder::Propose(int32_t left) {
  if (left == kNoSymbol || symbols_[left].next == kNoSymbol) return;
  const auto found = table_.ranks_.find({symbols_[left].id, symbols_[symbols_[left].next].id});
  if (found == table_.ranks_.end()) return;
  const int32_t rank = found->second;
  if (rank <= sweep_rank_) return urgent_.emplace(rank, left);
  std::vector<int32_t>& places = waiting_[rank];
  if (places.empty()) waiting_ranks_.push(rank);
  places.push_back(left);
}

void PairEncoder::TryMerge(int32_t rank, int32_t left) {
  const MergeTable::Merge& merge = table_.merges_[rank];
  Symbol& first = symbols_[left];
  if (first.id != merge.left || first.next == kNoSymbol) return;
  Symbol& second = symbols_[first.next];
  if (second.id != merge.right) return;
  first.id = merge.result;
  first.next = second.next;
  second.id = MergeTable::kNoToken;
  if (first.next != kNoSymbol) symbols_[first.next].previous = left;
  Propose(first.previous);
  Propose(left);
}

void PairEncoder::DrainUrgent() {
  while (!urgent_.empty()) {
    const auto [rank, left] = urgent_.top();
    urgent_.pop();
    TryMerge(rank, left);
  }
}

void PairEncoder::SweepLowestRank() {
  sweep_rank_ = waiting_ranks_.top();
  waiting_ranks_.pop();
  std::vector<int32_t> places = std::move(waiting_.extract(sweep_rank_).mapped());
  if (!std::ranges::is_sorted(places)) std::ranges::sort(places);
  for (const int32_t left : places) {
    TryMerge(sweep_rank_, left);
    DrainUrgent();
  }
}

}  // namespace yoke
