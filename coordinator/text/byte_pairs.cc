#include "coordinator/text/byte_pairs.h"

#include <algorithm>
#include <string>

#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr int32_t kNoSymbol = -1;
// Up to this length the heap alone is faster than sweeping.
constexpr size_t kShortPieceBytes = 256;
// A window's symbols stay in the cache. Its last tokens may depend on what follows.
constexpr size_t kWindowBytes = 32768;
constexpr int32_t kUnsureBytes = 1024;
// These keep the table of pieces that were seen to a few MB.
constexpr size_t kMostSeenBytes = 64;
constexpr size_t kMostSeenPieces = 28000;

}  // namespace

MergeTable::MergeTable(const Vocabulary& vocabulary)
    : ignore_merges_(vocabulary.ignore_merges), merges_characters_(vocabulary.merges_characters) {
  ids_.reserve(vocabulary.tokens.size());
  for (const bool takes_fallbacks : {false, true}) {
    for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
      const Token& token = vocabulary.tokens[id];
      if (token.kind != Token::Kind::kMerged || token.is_fallback != takes_fallbacks) continue;
      ids_.emplace(token.bytes, id);
    }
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

void PairEncoder::Encode(std::string_view piece) {
  if (piece.size() > kMostSeenBytes) return EncodeAnew(piece);
  if (const auto seen = seen_.find(absl::string_view(piece.data(), piece.size()));
      seen != seen_.end()) {
    for (size_t i = seen->second.first; i < seen->second.second; ++i) ids_.push_back(ids_[i]);
    return;
  }
  const size_t begin = ids_.size();
  EncodeAnew(piece);
  if (seen_.size() == kMostSeenPieces) seen_.clear();
  seen_.emplace(piece, std::pair(begin, ids_.size()));
}

void PairEncoder::EncodeAnew(std::string_view piece) {
  if (table_.ignore_merges_ || (table_.merges_characters_ && piece.starts_with('\n'))) {
    if (const TokenId id = table_.Find(piece); id != MergeTable::kNoToken)
      return ids_.push_back(id);
  }
  if (piece.size() > kWindowBytes && EncodeInWindows(piece)) return;
  Merge(piece);
  if (symbols_.empty()) return;
  for (int32_t i = 0; i != kNoSymbol; i = symbols_[i].next) ids_.push_back(symbols_[i].id);
}

// Tokens are their text's encoding if each two neighbours are that of theirs. So windows may be
// encoded apart, as long as no merge crosses a seam. If one does, this appends nothing and fails.
bool PairEncoder::EncodeInWindows(std::string_view piece) {
  std::string known(piece);
  std::erase_if(known, [&](char byte) {
    return table_.byte_ids_[static_cast<uint8_t>(byte)] == MergeTable::kNoToken;
  });
  const size_t earlier_ids = ids_.size();
  size_t last_token = 0;  // Where the one before the seam starts.
  for (size_t seam = 0; seam < known.size();) {
    const std::string_view window = std::string_view(known).substr(seam, kWindowBytes);
    Merge(window);
    const auto size = static_cast<int32_t>(window.size());
    const auto end_of = [&](int32_t i) {
      return symbols_[i].next == kNoSymbol ? size : symbols_[i].next;
    };
    const size_t left_bytes = seam - last_token;
    const std::string_view neighbours(&known[last_token], left_bytes + end_of(0));
    const int32_t sure_bytes = seam + size == known.size() ? size : size - kUnsureBytes;
    int32_t taken = 0;
    for (; taken < sure_bytes; taken = end_of(taken)) {
      ids_.push_back(symbols_[taken].id);
      last_token = seam + taken;
    }
    seam += taken;
    Merge(neighbours);
    if (symbols_[left_bytes].id == MergeTable::kNoToken) {
      ids_.resize(earlier_ids);
      return false;
    }
  }
  return true;
}

void PairEncoder::Merge(std::string_view bytes) {
  symbols_.clear();
  symbols_.reserve(bytes.size());
  for (const char byte : bytes) {
    const TokenId id = table_.byte_ids_[static_cast<uint8_t>(byte)];
    const auto index = static_cast<int32_t>(symbols_.size());
    if (id != MergeTable::kNoToken) symbols_.push_back({id, index - 1, index + 1});
  }
  if (symbols_.empty()) return;
  symbols_.back().next = kNoSymbol;
  if (table_.merges_characters_ && symbols_.size() == bytes.size()) JoinCharacters(bytes);

  sweep_rank_ = bytes.size() <= kShortPieceBytes ? INT32_MAX : -1;
  for (int32_t left = 0; left < std::ssize(symbols_); ++left) Propose(left);
  DrainUrgent();
  while (!waiting_ranks_.empty()) SweepLowestRank();
}

// Makes one symbol of the bytes of each character that has a token.
void PairEncoder::JoinCharacters(std::string_view bytes) {
  for (int32_t first = 0, size = 0; first < std::ssize(bytes); first += size) {
    size = static_cast<int32_t>(FirstCharacter(bytes.substr(first)).size);
    const TokenId id = size > 1 ? table_.Find(bytes.substr(first, size)) : MergeTable::kNoToken;
    if (id == MergeTable::kNoToken) continue;
    const int32_t next = symbols_[first + size - 1].next;
    symbols_[first] = {id, symbols_[first].previous, next};
    for (int32_t i = 1; i < size; ++i) symbols_[first + i].id = MergeTable::kNoToken;
    if (next != kNoSymbol) symbols_[next].previous = first;
  }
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
