#include "coordinator/prefix_cache/prefix_cache.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "common/base/status.h"
#include "coordinator/prefix_cache/copies.h"
#include "coordinator/prefix_cache/free_list.h"

namespace yoke {
namespace {

int CountShared(const PrefixTree::Path& path) {
  return static_cast<int>(std::ranges::count_if(
      path.full_pages, [](const PrefixNode* page) { return page->references > 0; }));
}

}  // namespace

PrefixCache::PrefixCache(const Capacity& capacity, internal::Step& next_step, DiskCache* disk)
    : has_state_(capacity.has_state),
      next_step_(next_step),
      vram_{FreeList(capacity.vram_pages)},
      ram_{FreeList(capacity.ram_pages)},
      checkpoints_(tree_, capacity.checkpoints),
      write_behind_(disk != nullptr ? std::make_unique<WriteBehind>(*disk, tree_, checkpoints_)
                                    : nullptr) {}

PrefixCache::Match PrefixCache::Find(SaltedPrefix prefix) const {
  const PrefixTree::Path path = ResumablePath(prefix);
  return {path.rows, CountShared(path), tree_.Find(prefix).rows};
}

PrefixTree::Path PrefixCache::ResumablePath(SaltedPrefix prefix) const {
  for (;;) {
    PrefixTree::Path path = tree_.Find(prefix);
    int rows = path.rows;
    if (has_state_) rows = path.checkpoint != nullptr ? path.checkpoint->end : 0;
    if (rows == path.rows && !HasRoomToCopy(path)) rows -= rows % kPageTokens;
    if (rows == path.rows) return path;
    prefix.tokens = prefix.tokens.first(rows);
  }
}

// An idle page in VRAM counts as available, but must stay there until it has been copied.
bool PrefixCache::HasRoomToCopy(const PrefixTree::Path& path) const {
  const PrefixNode* page = path.partial_page;
  return page == nullptr || page->location.place != Place::kVram || page->references > 0 ||
         std::ssize(path.full_pages) - CountShared(path) + 2 <= available_pages();
}

void PrefixCache::Acquire(SaltedPrefix prefix, int slot, PageTable& table) {
  const PrefixTree::Path path = ResumablePath(prefix);
  table.path_ = {&tree_.AcquireRoot(prefix.salt)};
  table.images_ = prefix.images;
  // All are referenced before any is swapped in, so that making room evicts none of them.
  for (PrefixNode* page : path.full_pages) Reference(*table.path_.emplace_back(page));
  if (path.partial_page != nullptr) Reference(*path.partial_page);

  const auto copy_to_new_page = [&](const PrefixNode& page) {
    const int copy = AllocatePage();
    *next_step_.add_page_copies() = CopyBetween(page.location, {Place::kVram, copy});
    return copy;
  };
  for (PrefixNode* page : path.full_pages) {
    if (page->location.place != Place::kVram) MoveToVram(*page, copy_to_new_page(*page));
    table.pages_.push_back(page->location.index);
  }
  if (path.partial_page != nullptr) {
    table.pages_.push_back(copy_to_new_page(*path.partial_page));
    Unreference(*path.partial_page);
  }
  if (write_behind_) write_behind_->NoteHit(path);
  if (path.checkpoint == nullptr) return;
  checkpoints_.NoteUse(*path.checkpoint);
  *next_step_.add_state_copies() = CopyBetween(path.checkpoint->location, {Place::kVram, slot});
}

void PrefixCache::Extend(int rows, int slot, PageTable& table) {
  while (table.size() < DivideUp(rows, kPageTokens)) table.pages_.push_back(AllocatePage());
  if (table.granted_ == table.size()) return;
  internal::PageGrant& grant = *next_step_.add_grants();
  grant.set_slot(slot);
  grant.set_first(table.granted_);
  grant.mutable_pages()->Add(table.pages_.begin() + table.granted_, table.pages_.end());
  table.granted_ = table.size();
}

void PrefixCache::Publish(TokenSpan computed, PageTable& table) {
  // The tail's tokens are its key, so it enters the tree anew as it grows.
  if (table.tail_ != nullptr) tree_.Remove(*std::exchange(table.tail_, nullptr));
  for (size_t index = table.path_.size() - 1;; ++index) {
    const TokenSpan tokens = PageOf(computed, index);
    const auto [known, common] = PrefixTree::BestChild(*table.path_.back(), tokens);
    if (tokens.size() < kPageTokens) {
      if (common < std::ssize(tokens))
        table.tail_ = &InsertPage(table, tokens, table.pages_[index]);
      return;
    }
    int& page = table.pages_[index];
    if (common < kPageTokens) {
      table.path_.push_back(&InsertPage(table, tokens, page));
      if (write_behind_) write_behind_->Offer(*table.path_.back());
      continue;
    }
    // Another sequence has computed the same page.
    Reference(*table.path_.emplace_back(known));
    if (known->location.place != Place::kVram) {
      MoveToVram(*known, page);
    } else {
      FreePage(std::exchange(page, known->location.index));
      table.granted_ = std::min(table.granted_, static_cast<int>(index));
    }
  }
}

void PrefixCache::Release(PageTable& table) {
  if (write_behind_) write_behind_->OfferPath(std::span(table.path_).subspan(1));
  if (table.tail_ != nullptr) table.path_.push_back(table.tail_);
  const auto published = table.path_ | std::views::drop(1);
  while (table.size() > std::ssize(published)) FreePage(TakeFrom(table.pages_));
  for (PrefixNode* page : published | std::views::reverse) Unreference(*page);
  tree_.ReleaseRoot(*table.path_.front());
  table = {};
}

std::optional<int> PrefixCache::SaveState(int slot) {
  const std::optional<int> saved = checkpoints_.Reserve();
  if (!saved) return std::nullopt;
  *next_step_.add_state_copies() = CopyBetween({Place::kVram, slot}, {Place::kRam, *saved});
  return saved;
}

void PrefixCache::AddCheckpoint(int saved, TokenSpan tokens, const PageTable& table,
                                bool opens_turn) {
  PrefixNode& parent = *table.path_.at(tokens.size() / kPageTokens);
  const PrefixNode& added =
      checkpoints_.Insert(saved, parent, tokens.subspan(parent.end), table.images_, opens_turn);
  if (write_behind_) write_behind_->Offer(added);
}

// After the table's last full page. The new node has one reference.
PrefixNode& PrefixCache::InsertPage(const PageTable& table, TokenSpan tokens, int page) {
  PrefixNode& parent = *table.path_.back();
  // A partial page that this one continues is of no more use.
  if (const auto next = parent.pages.lower_bound(tokens); next != parent.pages.begin()) {
    PrefixNode& sibling = *std::prev(next)->second;
    const bool is_continued = CommonLength(sibling.tokens, tokens) == std::ssize(sibling.tokens);
    if (is_continued && sibling.references == 0) Evict(sibling);
  }
  PrefixNode& node =
      tree_.Insert(parent, PrefixNode::Kind::kPage, tokens, table.images_, {Place::kVram, page});
  node.references = 1;
  return node;
}

void PrefixCache::Reference(PrefixNode& page) {
  if (page.references++ == 0) PoolOf(page).idle.erase(page.lru_entry);
}

void PrefixCache::Unreference(PrefixNode& page) {
  std::list<PrefixNode*>& idle = PoolOf(page).idle;
  if (--page.references == 0) page.lru_entry = idle.insert(idle.end(), &page);
}

void PrefixCache::MoveToVram(PrefixNode& referenced, int page) {
  ram_.free.push_back(std::exchange(referenced.location, {Place::kVram, page}).index);
  // The next page to be swapped out goes elsewhere, so that the bus carries both at once.
  if (ram_.free.size() > 1) std::swap(ram_.free.back(), ram_.free.end()[-2]);
}

void PrefixCache::Evict(PrefixNode& leaf) {
  while (!leaf.checkpoints.empty()) checkpoints_.Evict(*leaf.checkpoints.begin()->second);
  PoolOf(leaf).idle.erase(leaf.lru_entry);
  const auto [place, index] = leaf.location;
  place == Place::kVram ? FreePage(index) : ram_.free.push_back(index);
  tree_.Remove(leaf);
}

void PrefixCache::FreePage(int page) {
  vram_.free.push_back(page);
  newly_free_.insert(page);
}

// Returns the VRAM page that it leaves.
int PrefixCache::SwapOutOldest() {
  PrefixNode& oldest = *vram_.idle.front();
  const Location left = std::exchange(oldest.location, {Place::kRam, TakeFrom(ram_.free)});
  *next_step_.add_page_copies() = CopyBetween(left, oldest.location);
  ram_.idle.splice(ram_.idle.end(), vram_.idle, oldest.lru_entry);
  return left.index;
}

int PrefixCache::AllocatePage() {
  if (vram_.free.empty()) {
    YOKE_CHECK(!vram_.idle.empty());
    if (ram_.free.empty() && !ram_.idle.empty()) Evict(*ram_.idle.front());
    if (!ram_.free.empty()) return SwapOutOldest();
    Evict(*vram_.idle.front());
  }
  newly_free_.erase(vram_.free.back());
  return TakeFrom(vram_.free);
}

void PrefixCache::Thin(int most_idle) {
  if (std::ssize(vram_.idle) > most_idle && !ram_.free.empty()) FreePage(SwapOutOldest());
}

void PrefixCache::ReportFreedPages() {
  next_step_.mutable_freed_pages()->Add(newly_free_.begin(), newly_free_.end());
  newly_free_.clear();
}

}  // namespace yoke
