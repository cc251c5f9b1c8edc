// Follows a grammar byte by byte.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "coordinator/grammar/grammar.h"

namespace yoke {

// A position stands for all the paths that spell the bytes so far. Each step from a position is
// worked out once and then looked up, which makes trying a whole vocabulary cheap.
class Matcher {
 public:
  using Position = int32_t;
  static constexpr Position kDead = 0;

  explicit Matcher(Grammar grammar);

  Position Start(Grammar::State state) { return Reach({{state, kNoFrame}}); }

  Position Next(Position from, uint8_t byte) {
    const Position known = steps_[from][byte];
    return known != kUnknown ? known : Learn(from, byte);
  }

  bool MayEnd(Position position) const;

  int positions() const { return static_cast<int>(steps_.size()); }
  // Frees the memory of all positions but one, and returns that one's new number.
  Position KeepOnly(Position position);

 private:
  static constexpr Position kUnknown = -1;
  static constexpr int32_t kNoFrame = -1;

  // A state and the number of a frame. A frame is the path on which its rule's caller goes on.
  using Path = std::pair<Grammar::State, int32_t>;
  using Paths = std::vector<Path>;

  Position Learn(Position from, uint8_t byte);
  Position Reach(Paths paths);
  Position Number(Paths paths);

  Grammar grammar_;
  std::vector<Path> frames_;
  std::map<Path, int32_t> frame_numbers_;
  std::map<Paths, Position> numbers_;
  std::vector<const Paths*> paths_;  // Of each position.
  std::vector<std::array<Position, 256>> steps_;
};

}  // namespace yoke
