// Byte-pair encoding of one piece of text.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <queue>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "coordinator/text/vocabulary.h"

namespace yoke {

// A vocabulary's merges, indexed. Any number of threads may read one.
class MergeTable {
 public:
  static constexpr TokenId kNoToken = -1;

  // `vocabulary` must outlive this. A merge of, or into, something that is no token is left out.
  explicit MergeTable(const Vocabulary& vocabulary);

 private:
  friend class PairEncoder;

  TokenId Find(std::string_view bytes) const;

  bool ignore_merges_;
  bool merges_characters_;
  absl::flat_hash_map<std::string_view, TokenId> ids_;
  std::array<TokenId, 256> byte_ids_{};
  absl::flat_hash_map<std::pair<TokenId, TokenId>, int32_t> ranks_;
  struct Merge {
    TokenId left;
    TokenId right;
    TokenId result;
  };
  std::vector<Merge> merges_;  // By rank.
};

// Applies the merge of lowest rank, leftmost first, until none is left. It keeps its working memory
// from piece to piece, and serves one thread.
class PairEncoder {
 public:
  // Others may append to `ids` too, but must change nothing in it.
  PairEncoder(const MergeTable& table, std::vector<TokenId>& ids) : table_(table), ids_(ids) {}

  // Appends to `ids`. As in Tokenizers, a byte that has no token is dropped. A piece is under 2
  // GiB.
  void Encode(std::string_view piece);

 private:
  template <typename T>
  using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

  // Of a doubly linked list. An absorbed symbol has no token.
  struct Symbol {
    TokenId id;
    int32_t previous;
    int32_t next;
  };

  void EncodeAnew(std::string_view piece);
  bool EncodeInWindows(std::string_view piece);
  // Leaves the tokens of `bytes` in `symbols_`.
  void Merge(std::string_view bytes);
  void JoinCharacters(std::string_view bytes);
  void Propose(int32_t left);
  void TryMerge(int32_t rank, int32_t left);
  void DrainUrgent();
  void SweepLowestRank();

  const MergeTable& table_;
  std::vector<TokenId>& ids_;
  // Most of a text's pieces recur. This has where the tokens of each begin and end in `ids_`.
  absl::flat_hash_map<std::string, std::pair<size_t, size_t>> seen_;
  std::vector<Symbol> symbols_;
  // One heap of all candidates would miss the cache on a long piece. So they wait by rank, and each
  // rank is swept from left to right; only those that outrank the sweep go through a heap.
  int32_t sweep_rank_ = 0;
  MinHeap<std::pair<int32_t, int32_t>> urgent_;  // Rank and left symbol.
  MinHeap<int32_t> waiting_ranks_;
  std::unordered_map<int32_t, std::vector<int32_t>> waiting_;
};

}  // namespace yoke
