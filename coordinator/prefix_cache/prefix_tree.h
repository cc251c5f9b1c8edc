// The radix tree of the prefix cache: which prefixes are known, and where their memory lies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "coordinator/prefix_cache/content_hash.h"

namespace yoke {

// The start of a sequence. Prefixes with unlike salts share nothing.
struct SaltedPrefix {
  ContentHash salt;
  TokenSpan tokens;
  const ImageHashes& images;
};

enum class Place : uint8_t { kVram, kRam };

struct Location {
  Place place = Place::kVram;
  int index = 0;  // Of the page or the checkpoint, among those in that place.
};

// A salt's root, a KV page, or a checkpoint of the recurrent state. A page has kPageTokens tokens,
// or fewer if it is a leaf. A checkpoint is a leaf under the last full page before it, with the
// tokens from there on.
struct PrefixNode {
  enum class Kind : uint8_t { kRoot, kPage, kCheckpoint };
  struct TokenOrder {
    bool operator()(TokenSpan a, TokenSpan b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };
  using Children = std::map<TokenSpan, std::unique_ptr<PrefixNode>, TokenOrder>;

  Kind kind = Kind::kRoot;
  PrefixNode* parent = nullptr;
  std::vector<int32_t> tokens;
  int end = 0;  // The length of the prefix that ends with `tokens`.
  ContentHash hash;
  Children pages, checkpoints;

  Location location;
  int references = 0;                          // By sequences, to a root or a page.
  std::list<PrefixNode*>::iterator lru_entry;  // Of a page without references.
};

// Owns the nodes, and knows nothing of eviction. A node stays at its address until it is removed.
class PrefixTree {
 public:
  // The longest known start of a prefix.
  struct Path {
    std::vector<PrefixNode*> full_pages;
    PrefixNode* partial_page = nullptr;  // Whose first tokens match, but not a whole page of them.
    int rows = 0;
    PrefixNode* checkpoint = nullptr;  // The last within `rows`.
  };

  struct Child {
    PrefixNode* page = nullptr;
    int common_tokens = 0;
  };

  PrefixTree() = default;
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;
  ~PrefixTree();

  Path Find(SaltedPrefix prefix) const;
  // A full page or a checkpoint, or else null.
  const PrefixNode* WithHash(ContentHash hash) const;

  // A root lives while it has references or children.
  PrefixNode& AcquireRoot(ContentHash salt);
  void ReleaseRoot(PrefixNode& root);

  // `parent` must have no child of this kind with the same tokens.
  PrefixNode& Insert(PrefixNode& parent, PrefixNode::Kind kind, TokenSpan tokens,
                     const ImageHashes& images, Location location);
  void Remove(PrefixNode& leaf);

  // The page under `parent` whose start has the most in common with `tokens`.
  static Child BestChild(const PrefixNode& parent, TokenSpan tokens);
  // Those of the prefix that ends with `tail` after `parent`, and of all its starts.
  static std::vector<PrefixNode*> CheckpointsUpTo(const PrefixNode& parent, TokenSpan tail);

 private:
  void RemoveIfUnusedRoot(const PrefixNode& node);

  std::map<ContentHash, std::unique_ptr<PrefixNode>> roots_;
  std::map<ContentHash, const PrefixNode*> by_hash_;
};

// The tokens of page `index`, which may be fewer than a page holds, or none.
TokenSpan PageOf(TokenSpan tokens, size_t index);

int CommonLength(TokenSpan a, TokenSpan b);

}  // namespace yoke
