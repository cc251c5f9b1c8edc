// Who has each KV page, and which tokens' keys and values it holds.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "proto/step.pb.h"

namespace yoke {

// Pages whose tokens are known form a tree, in which a path spells a prefix of some sequence. Full
// pages are shared by all who start with their tokens; a page that matches only in part is copied.
// A page that nobody holds stays until its room is needed. Then it is parked in RAM, and dropped
// when that room is needed too: the least recently held first, and so a child before its parent.
//
// The ranks run steps in order, so all of this takes effect at once, even for steps in flight.
class PageCache {
 private:
  struct Node;

 public:
  using Tokens = std::span<const int32_t>;

  // One sequence's pages.
  class Holding {
   public:
    int size() const { return static_cast<int>(pages_.size()); }

   private:
    friend PageCache;
    std::vector<int> pages_;
    std::vector<Node*> shared_;  // Of the first pages.
    int granted_ = 0;            // The first pages, which the ranks know.
  };

  struct Match {
    int rows = 0;
    int pages_in_use = 0;  // By others, so that holding them takes no room.
  };

  PageCache(int pages, int parked_pages);
  PageCache(const PageCache&) = delete;
  PageCache& operator=(const PageCache&) = delete;
  ~PageCache();

  // Pages that are free, or could be made so.
  int available() const { return static_cast<int>(free_.size() + idle_.size()); }

  Match Find(Tokens tokens) const;

  // These two add their copies to `step`, and need as many pages available as `holding` gains.

  // Fills an empty holding with the longest known start of `tokens`, and returns its length.
  int Reuse(Tokens tokens, Holding& holding, internal::Step& step);
  // Grows `holding` to `rows`, and grants `slot` whatever has changed.
  void Extend(int rows, int slot, Holding& holding, internal::Step& step);

  // Offers the full pages to later steps. `computed` are the tokens whose rows have been sent.
  void Share(Tokens computed, Holding& holding);
  // Offers the last page too, and empties `holding`.
  void Release(Tokens computed, Holding& holding);

  // Parks one idle page if more than `most_idle` are left, and if that drops nothing.
  void Thin(int most_idle, internal::Step& step);
  // Tells the ranks of the pages that have become free. No row of `step` may use one.
  void ReportFreed(internal::Step& step);

 private:
  using Children = std::map<std::vector<int32_t>, Node>;

  struct Node {
    Node* parent = nullptr;
    const std::vector<int32_t>* tokens = nullptr;  // Its key in the parent. Only a leaf has few.
    Children children;
    int page = 0;
    bool is_parked = false;
    int holders = 0;
    std::list<Node*>::iterator entry;  // In idle_ or parked_, while there is no holder.
  };

  // The child that shares the most with `tokens`, and how many those are.
  template <typename Parent>
  static std::pair<Parent*, int> BestChild(Parent& parent, Tokens tokens);

  Node& Tip(const Holding& holding);
  Node& AddChild(Node& parent, Tokens tokens, int page);
  std::list<Node*>& ListOf(const Node& node) { return node.is_parked ? parked_ : idle_; }
  void Hold(Node& node);
  void LetGo(Node& node);
  void MoveToDevice(Node& held, int page);
  void Drop(Node& leaf);
  void Free(int page);
  int ParkOldest(internal::Step& step);
  int TakePage(internal::Step& step);

  Node root_;
  std::vector<int> free_, free_parked_;
  std::set<int> newly_free_;
  std::list<Node*> idle_, parked_;  // Oldest first.
};

}  // namespace yoke
