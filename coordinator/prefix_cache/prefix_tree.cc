#include "coordinator/prefix_cache/prefix_tree.h"

#include <utility>

#include "common/base/op_limits.h"
#include "common/base/status.h"

namespace yoke {
namespace {

PrefixNode::Children& ChildrenOf(PrefixNode& parent, PrefixNode::Kind kind) {
  return kind == PrefixNode::Kind::kPage ? parent.pages : parent.checkpoints;
}

}  // namespace

TokenSpan PageOf(TokenSpan tokens, size_t index) {
  const size_t first = std::min(index * kPageTokens, tokens.size());
  return tokens.subspan(first, std::min<size_t>(kPageTokens, tokens.size() - first));
}

int CommonLength(TokenSpan a, TokenSpan b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

// A long conversation would otherwise be destroyed by a recursion as deep as it has pages.
PrefixTree::~PrefixTree() {
  std::vector<std::unique_ptr<PrefixNode>> nodes;
  nodes.reserve(roots_.size());
  for (auto& [salt, root] : roots_) nodes.push_back(std::move(root));
  while (!nodes.empty()) {
    const std::unique_ptr<PrefixNode> node = std::move(nodes.back());
    nodes.pop_back();
    for (auto& [tokens, child] : node->pages) nodes.push_back(std::move(child));
  }
}

PrefixTree::Path PrefixTree::Find(SaltedPrefix prefix) const {
  Path path;
  const auto root = roots_.find(prefix.salt);
  if (root == roots_.end()) return path;
  for (const PrefixNode* node = root->second.get();;) {
    const TokenSpan tokens = PageOf(prefix.tokens, path.full_pages.size());
    const auto [page, common] = BestChild(*node, tokens);
    if (common == kPageTokens) {
      node = path.full_pages.emplace_back(page);
      continue;
    }
    path.partial_page = page;
    path.rows = node->end + common;
    const std::vector<PrefixNode*> checkpoints = CheckpointsUpTo(*node, tokens.first(common));
    if (!checkpoints.empty()) path.checkpoint = std::ranges::max(checkpoints, {}, &PrefixNode::end);
    return path;
  }
}

const PrefixNode* PrefixTree::WithHash(ContentHash hash) const {
  const auto found = by_hash_.find(hash);
  return found == by_hash_.end() ? nullptr : found->second;
}

PrefixNode& PrefixTree::AcquireRoot(ContentHash salt) {
  std::unique_ptr<PrefixNode>& root = roots_[salt];
  if (root == nullptr) root = std::make_unique<PrefixNode>(PrefixNode{.hash = salt});
  ++root->references;
  return *root;
}

void PrefixTree::ReleaseRoot(PrefixNode& root) {
  --root.references;
  RemoveIfUnusedRoot(root);
}

void PrefixTree::RemoveIfUnusedRoot(const PrefixNode& node) {
  if (node.kind != PrefixNode::Kind::kRoot || node.references > 0) return;
  if (node.pages.empty() && node.checkpoints.empty()) roots_.erase(roots_.find(node.hash));
}

PrefixNode& PrefixTree::Insert(PrefixNode& parent, PrefixNode::Kind kind, TokenSpan tokens,
                               const ImageHashes& images, Location location) {
  auto node =
      std::make_unique<PrefixNode>(PrefixNode{.kind = kind,
                                              .parent = &parent,
                                              .tokens = {tokens.begin(), tokens.end()},
                                              .end = parent.end + static_cast<int>(tokens.size()),
                                              .hash = parent.hash.Then(tokens, images),
                                              .location = location});
  const TokenSpan key = node->tokens;
  const auto [entry, is_new] = ChildrenOf(parent, kind).try_emplace(key, std::move(node));
  YOKE_CHECK(is_new);
  PrefixNode& added = *entry->second;
  if (kind == PrefixNode::Kind::kCheckpoint || tokens.size() == kPageTokens) {
    by_hash_[added.hash] = &added;
  }
  return added;
}

void PrefixTree::Remove(PrefixNode& leaf) {
  YOKE_CHECK(leaf.pages.empty() && leaf.checkpoints.empty());
  if (WithHash(leaf.hash) == &leaf) by_hash_.erase(leaf.hash);
  PrefixNode& parent = *leaf.parent;
  PrefixNode::Children& siblings = ChildrenOf(parent, leaf.kind);
  siblings.erase(siblings.find(leaf.tokens));
  RemoveIfUnusedRoot(parent);
}

// In lexicographic order, the best match is a neighbour.
PrefixTree::Child PrefixTree::BestChild(const PrefixNode& parent, TokenSpan tokens) {
  Child best;
  const auto consider = [&](PrefixNode::Children::const_iterator child) {
    const int common = CommonLength(tokens, child->first);
    if (common > best.common_tokens) best = {child->second.get(), common};
  };
  const auto next = parent.pages.lower_bound(tokens);
  if (next != parent.pages.end()) consider(next);
  if (next != parent.pages.begin()) consider(std::prev(next));
  return best;
}

std::vector<PrefixNode*> PrefixTree::CheckpointsUpTo(const PrefixNode& parent, TokenSpan tail) {
  std::vector<PrefixNode*> found;
  for (const PrefixNode* node = &parent; node != nullptr; node = node->parent) {
    for (const auto& [tokens, checkpoint] : node->checkpoints) {
      if (CommonLength(tokens, tail) == std::ssize(tokens)) found.push_back(checkpoint.get());
    }
    tail = node->tokens;
  }
  return found;
}

}  // namespace yoke
