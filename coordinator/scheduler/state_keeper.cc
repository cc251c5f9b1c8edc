#include "coordinator/scheduler/state_keeper.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "common/op_limits.h"

namespace yoke {
namespace {

// A turn leaves up to so many checkpoints, any of which the next turn may need.
constexpr int kTurnCheckpoints = kMaxPromptMarks + 1;

bool Starts(StateKeeper::Tokens start, StateKeeper::Tokens whole) {
  return !start.empty() && start.size() <= whole.size() &&
         std::ranges::equal(start, whole.first(start.size()));
}

}  // namespace

std::optional<int> StateKeeper::Longest(Tokens tokens) const {
  std::optional<int> longest;
  for (int i = 0; i < std::ssize(checkpoints_); ++i) {
    const std::vector<int32_t>& own = checkpoints_[i].tokens;
    if (longest && own.size() <= checkpoints_[*longest].tokens.size()) continue;
    if (Starts(own, tokens)) longest = i;
  }
  return longest;
}

int StateKeeper::Find(Tokens tokens) const {
  const std::optional<int> longest = Longest(tokens);
  return longest ? static_cast<int>(checkpoints_[*longest].tokens.size()) : 0;
}

void StateKeeper::AddCopy(internal::PageCopy::Kind kind, int from, int to) {
  internal::PageCopy& copy = copies_.emplace_back();
  copy.set_kind(kind);
  copy.set_from(from);
  copy.set_to(to);
}

void StateKeeper::Load(Tokens tokens, int slot) {
  freed_.erase(slot);
  const std::optional<int> found = Longest(tokens);
  if (!found) return;
  checkpoints_[*found].successors = 0;
  checkpoints_[*found].used_at = ++clock_;
  AddCopy(internal::PageCopy::FROM_PARKED, *found, slot);
}

// So short side requests make way for each other, and not a long conversation for them. Even the
// shortest prompt takes about as long as a page's.
double StateKeeper::Worth(const Checkpoint& checkpoint) const {
  const auto age = static_cast<double>(clock_ - checkpoint.used_at);
  return age == 0 ? HUGE_VAL
                  : static_cast<double>(checkpoint.tokens.size() + kPageTokens) / (age * age);
}

std::optional<int> StateKeeper::Save(int slot) {
  const auto victim = std::ranges::min_element(checkpoints_, {}, [&](const Checkpoint& each) {
    return std::tuple(each.awaits_name, !each.tokens.empty(), each.successors < kTurnCheckpoints,
                      Worth(each));
  });
  if (victim == checkpoints_.end() || victim->awaits_name) return std::nullopt;
  *victim = {.awaits_name = true};
  const auto number = static_cast<int>(victim - checkpoints_.begin());
  AddCopy(internal::PageCopy::TO_PARKED, slot, number);
  return number;
}

void StateKeeper::Name(int checkpoint, Tokens tokens, bool opens_turn) {
  Checkpoint named = {.tokens = {tokens.begin(), tokens.end()},
                      .opens_turn = opens_turn,
                      .used_at = tokens.empty() ? 0 : ++clock_};
  for (Checkpoint& other : checkpoints_) {
    if (!Starts(other.tokens, tokens)) continue;
    if (other.tokens.size() == tokens.size()) {
      named.opens_turn |= std::exchange(other, {}).opens_turn;
    } else if (other.opens_turn && !opens_turn) {
      other.used_at = clock_;
    } else {
      other.opens_turn = false;
      ++other.successors;
    }
  }
  checkpoints_[checkpoint] = std::move(named);
}

int StateKeeper::AddMark(int rows, int spare, internal::Chunk& chunk) {
  internal::Mark& mark = *chunk.add_marks();
  mark.set_rows(rows);
  mark.set_slot(slots_ + spare);
  freed_.erase(mark.slot());
  return mark.slot();
}

void StateKeeper::Mark(Tokens tokens, internal::Chunk& chunk, bool opens_turn) {
  const int rows = static_cast<int>(tokens.size()) - chunk.position();
  const bool is_inside = rows < chunk.rows();
  if (is_inside && spare_slots_used_ == kMaxPromptMarks) return;
  const int slot = is_inside ? AddMark(rows, spare_slots_used_++, chunk) : chunk.slot();
  marked_.push_back({slot, {tokens.begin(), tokens.end()}, opens_turn});
}

int StateKeeper::SpareOf(int position) const {
  return (position - first_window_position_) % kMaxMarks;
}

void StateKeeper::MarkEachRow(internal::Chunk& window, bool follows) {
  const int first = window.position();
  if (follows) {
    AddCopy(internal::PageCopy::WITHIN, window.slot(), slots_ + SpareOf(first - 1));
  } else {
    first_window_position_ = first;
  }
  for (int rows = 1; rows < window.rows(); ++rows) AddMark(rows, SpareOf(first + rows - 1), window);
  const int marked = first + window.rows() - 1 - first_window_position_;
  window_slots_ = std::clamp(marked, window_slots_, kMaxMarks);
}

void StateKeeper::Rewind(int slot, int position) {
  AddCopy(internal::PageCopy::WITHIN, slots_ + SpareOf(position), slot);
}

void StateKeeper::EndWindows() {
  while (window_slots_ > 0) Free(slots_ + --window_slots_);
}

void StateKeeper::Finish(internal::Step& step) {
  step.mutable_state_copies()->Add(copies_.begin(), copies_.end());
  step.mutable_freed_slots()->Add(freed_.begin(), freed_.end());
  copies_.clear();
  freed_.clear();
  while (spare_slots_used_ > 0) Free(slots_ + --spare_slots_used_);
  for (const auto& [slot, tokens, opens_turn] : std::exchange(marked_, {})) {
    if (const std::optional<int> checkpoint = Save(slot)) Name(*checkpoint, tokens, opens_turn);
  }
}

}  // namespace yoke
