// A collective operation among the ranks.
#pragma once

#include <cstdint>

namespace yoke {

struct Exchange {
  enum class Kind : uint8_t {
    kNone,
    kSend,       // From `from` to `to`. The other ranks take no part, and may run ahead.
    kBroadcast,  // From `from` to all.
    kReduce,     // The sum of all ranks' terms, for `to`.
    kAllReduce,  // The same, for all.
  };

  Kind kind = Kind::kNone;
  int from = 0;
  int to = 0;

  bool sums() const { return kind == Kind::kReduce || kind == Kind::kAllReduce; }
  bool involves(int rank) const {
    return kind == Kind::kSend ? rank == from || rank == to : kind != Kind::kNone;
  }
  bool operator==(const Exchange&) const = default;
};

}  // namespace yoke
