#include "coordinator/scheduler/page_cache.h"

#include <algorithm>
#include <ranges>

#include "common/arithmetic.h"
#include "common/op_limits.h"
#include "common/status.h"
#include "coordinator/scheduler/free_list.h"

namespace yoke {
namespace {

using internal::PageCopy;

// The tokens of page `index`, which may be fewer than a page holds, or none.
PageCache::Tokens PageOf(PageCache::Tokens tokens, size_t index) {
  const size_t first = std::min(index * kPageTokens, tokens.size());
  return tokens.subspan(first, std::min<size_t>(kPageTokens, tokens.size() - first));
}

void AddCopy(PageCopy::Kind kind, int from, int to, internal::Step& step) {
  PageCopy& copy = *step.add_copies();
  copy.set_kind(kind);
  copy.set_from(from);
  copy.set_to(to);
}

}  // namespace

PageCache::PageCache(int pages, int parked_pages)
    : free_(FreeList(pages)), free_parked_(FreeList(parked_pages)) {}

// A long chain would otherwise be destroyed by a recursion as deep.
PageCache::~PageCache() {
  for (Node* node = &root_; node != &root_ || !root_.children.empty();) {
    if (!node->children.empty()) {
      node = &node->children.begin()->second;
    } else {
      node = node->parent;
      node->children.erase(node->children.begin());
    }
  }
}

template <typename Parent>
std::pair<Parent*, int> PageCache::BestChild(Parent& parent, Tokens tokens) {
  std::pair<Parent*, int> best;
  const auto consider = [&](auto child) {
    const auto common = std::ranges::mismatch(tokens, child->first).in1 - tokens.begin();
    if (common > best.second) best = {&child->second, static_cast<int>(common)};
  };
  const auto next = parent.children.lower_bound({tokens.begin(), tokens.end()});
  if (next != parent.children.end()) consider(next);
  if (next != parent.children.begin()) consider(std::prev(next));
  return best;
}

PageCache::Match PageCache::Find(Tokens tokens) const {
  Match match;
  for (const Node* node = &root_;;) {
    const auto [child, rows] = BestChild(*node, PageOf(tokens, match.rows / kPageTokens));
    match.rows += rows;
    if (rows < kPageTokens) return match;
    match.pages_in_use += child->holders > 0 ? 1 : 0;
    node = child;
  }
}

int PageCache::Reuse(Tokens tokens, Holding& holding, internal::Step& step) {
  // All are held before any is fetched, so that making room drops none of them.
  auto [last, last_rows] = BestChild(root_, PageOf(tokens, 0));
  while (last_rows == kPageTokens) {
    Hold(*holding.shared_.emplace_back(last));
    std::tie(last, last_rows) = BestChild(*last, PageOf(tokens, holding.shared_.size()));
  }
  const auto fetches = std::ranges::count_if(holding.shared_, &Node::is_parked);
  // A copy needs room beside its original.
  if (last != nullptr && !last->is_parked && last->holders == 0 && available() < fetches + 2) {
    last = nullptr;
  }
  if (last != nullptr) Hold(*last);

  for (Node* node : holding.shared_) {
    if (node->is_parked) {
      const int page = TakePage(step);
      AddCopy(PageCopy::FROM_PARKED, node->page, page, step);
      MoveToDevice(*node, page);
    }
    holding.pages_.push_back(node->page);
  }
  const int shared_rows = holding.size() * kPageTokens;
  if (last == nullptr) return shared_rows;
  const int page = holding.pages_.emplace_back(TakePage(step));
  AddCopy(last->is_parked ? PageCopy::FROM_PARKED : PageCopy::WITHIN, last->page, page, step);
  LetGo(*last);
  return shared_rows + last_rows;
}

void PageCache::Extend(int rows, int slot, Holding& holding, internal::Step& step) {
  while (holding.size() < DivideUp(rows, kPageTokens)) holding.pages_.push_back(TakePage(step));
  if (holding.granted_ == holding.size()) return;
  internal::PageGrant& grant = *step.add_grants();
  grant.set_slot(slot);
  grant.set_first(holding.granted_);
  grant.mutable_pages()->Add(holding.pages_.begin() + holding.granted_, holding.pages_.end());
  holding.granted_ = holding.size();
}

void PageCache::Share(Tokens computed, Holding& holding) {
  for (size_t index = holding.shared_.size(); index < computed.size() / kPageTokens; ++index) {
    int& page = holding.pages_[index];
    auto [node, rows] = BestChild(Tip(holding), PageOf(computed, index));
    if (rows < kPageTokens) node = &AddChild(Tip(holding), PageOf(computed, index), page);
    Hold(*holding.shared_.emplace_back(node));
    if (node->is_parked) MoveToDevice(*node, page);
    if (node->page == page) continue;
    // Another sequence has computed the same page meanwhile.
    Free(std::exchange(page, node->page));
    holding.granted_ = std::min(holding.granted_, static_cast<int>(index));
  }
}

void PageCache::Release(Tokens computed, Holding& holding) {
  Share(computed, holding);
  size_t kept = holding.shared_.size();
  const Tokens rest = PageOf(computed, kept);
  if (BestChild(Tip(holding), rest).second < std::ssize(rest)) {
    AddChild(Tip(holding), rest, holding.pages_[kept++]);
  }
  for (const int page : holding.pages_ | std::views::drop(kept) | std::views::reverse) Free(page);
  for (Node* node : std::views::reverse(holding.shared_)) LetGo(*node);
  holding = {};
}

PageCache::Node& PageCache::Tip(const Holding& holding) {
  return holding.shared_.empty() ? root_ : *holding.shared_.back();
}

PageCache::Node& PageCache::AddChild(Node& parent, Tokens tokens, int page) {
  const auto [entry, is_new] = parent.children.try_emplace({tokens.begin(), tokens.end()});
  YOKE_CHECK(is_new);
  // A page that this one continues is of no more use.
  if (entry != parent.children.begin()) {
    auto& [before, sibling] = *std::prev(entry);
    if (std::ranges::mismatch(before, tokens).in1 == before.end()) Drop(sibling);
  }
  Node& node = entry->second;
  node.parent = &parent;
  node.tokens = &entry->first;
  node.page = page;
  node.entry = idle_.insert(idle_.end(), &node);
  return node;
}

void PageCache::Hold(Node& node) {
  if (node.holders++ == 0) ListOf(node).erase(node.entry);
}

void PageCache::LetGo(Node& node) {
  if (--node.holders == 0) node.entry = ListOf(node).insert(ListOf(node).end(), &node);
}

void PageCache::MoveToDevice(Node& held, int page) {
  free_parked_.push_back(std::exchange(held.page, page));
  held.is_parked = false;
  // The next page to be parked goes elsewhere, so that the bus carries both at once.
  if (free_parked_.size() > 1) std::swap(free_parked_.back(), free_parked_.end()[-2]);
}

void PageCache::Drop(Node& leaf) {
  YOKE_CHECK(leaf.children.empty() && leaf.holders == 0);
  ListOf(leaf).erase(leaf.entry);
  leaf.is_parked ? free_parked_.push_back(leaf.page) : Free(leaf.page);
  leaf.parent->children.erase(leaf.parent->children.find(*leaf.tokens));
}

void PageCache::Free(int page) {
  free_.push_back(page);
  newly_free_.insert(page);
}

int PageCache::ParkOldest(internal::Step& step) {
  Node& oldest = *idle_.front();
  const int page = std::exchange(oldest.page, TakeFrom(free_parked_));
  AddCopy(PageCopy::TO_PARKED, page, oldest.page, step);
  oldest.is_parked = true;
  parked_.splice(parked_.end(), idle_, oldest.entry);
  return page;
}

int PageCache::TakePage(internal::Step& step) {
  if (free_.empty()) {
    YOKE_CHECK(!idle_.empty());
    if (free_parked_.empty() && !parked_.empty()) Drop(*parked_.front());
    if (!free_parked_.empty()) return ParkOldest(step);
    Drop(*idle_.front());
  }
  newly_free_.erase(free_.back());
  return TakeFrom(free_);
}

void PageCache::Thin(int most_idle, internal::Step& step) {
  if (std::ssize(idle_) > most_idle && !free_parked_.empty()) Free(ParkOldest(step));
}

void PageCache::ReportFreed(internal::Step& step) {
  step.mutable_freed_pages()->Add(newly_free_.begin(), newly_free_.end());
  newly_free_.clear();
}

}  // namespace yoke
