#include "coordinator/grammar/matcher.h"

#include <algorithm>
#include <set>

namespace yoke {
namespace {

using Kind = Grammar::Node::Kind;

// Choices that overlap can double the paths at each level. Dropping some forbids strings that the
// grammar allows, but never the reverse.
constexpr size_t kMostPaths = 4096;

}  // namespace

Matcher::Matcher(Grammar grammar) : grammar_(std::move(grammar)) { Number({}); }

bool Matcher::MayEnd(Position position) const {
  return std::ranges::binary_search(*paths_[position], Path(Grammar::kReturn, kNoFrame));
}

Matcher::Position Matcher::KeepOnly(Position position) {
  Paths kept = *paths_[position];
  numbers_.clear();
  paths_.clear();
  steps_.clear();
  Number({});
  return Number(std::move(kept));
}

// Also learns the neighbouring bytes that no path tells from `byte`.
Matcher::Position Matcher::Learn(Position from, uint8_t byte) {
  Paths paths;
  int low = 0;
  int high = UINT8_MAX;
  for (const auto& [state, frame] : *paths_[from]) {
    const Grammar::Node& node = grammar_[state];
    if (node.kind != Kind::kByte) continue;
    if (byte >= node.low && byte <= node.high) paths.emplace_back(node.next, frame);
    for (const int edge : {+node.low, node.high + 1}) {
      edge <= byte ? low = std::max(low, edge) : high = std::min(high, edge - 1);
    }
  }
  const Position to = Reach(std::move(paths));
  std::fill(&steps_[from][low], &steps_[from][high] + 1, to);
  return to;
}

// Takes each path as far as it goes without a byte.
Matcher::Position Matcher::Reach(Paths paths) {
  std::set<Path> seen;
  Paths waiting;
  while (!paths.empty() && waiting.size() < kMostPaths) {
    const auto [state, frame] = paths.back();
    paths.pop_back();
    if (state == Grammar::kNever || !seen.emplace(state, frame).second) continue;
    const Grammar::Node& node = grammar_[state];
    if (node.kind == Kind::kEither) {
      paths.insert(paths.end(), {{node.next, frame}, {node.other, frame}});
    } else if (node.kind == Kind::kCall) {
      const auto [entry, is_new] = frame_numbers_.emplace(Path(node.next, frame), frames_.size());
      if (is_new) frames_.push_back(entry->first);
      paths.emplace_back(node.other, entry->second);
    } else if (node.kind == Kind::kReturn && frame != kNoFrame) {
      paths.push_back(frames_[frame]);
    } else {
      waiting.emplace_back(state, frame);
    }
  }
  std::ranges::sort(waiting);
  return Number(std::move(waiting));
}

Matcher::Position Matcher::Number(Paths paths) {
  const auto [entry, is_new] = numbers_.emplace(std::move(paths), positions());
  if (is_new) {
    paths_.push_back(&entry->first);
    steps_.emplace_back().fill(kUnknown);
  }
  return entry->second;
}

}  // namespace yoke
