// A collective operation among the ranks.
#pragma once

#include <cstdint>

#include "common/program/tensor_view.h"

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
  // If these are set, each is the ranks of one host, and takes the place of "all": the terms come
  // from `sources`, and the result goes to `targets`. Other hosts may run ahead.
  Interval sources, targets;

  bool sums() const { return kind == Kind::kReduce || kind == Kind::kAllReduce; }
  bool spreads() const { return kind == Kind::kBroadcast || kind == Kind::kAllReduce; }
  bool has_groups() const { return !sources.empty(); }
  bool involves(int rank) const {
    if (kind != Kind::kSend && !has_groups()) return kind != Kind::kNone;
    const auto is_in = [rank](Interval group) { return group.begin <= rank && rank < group.end; };
    return (sums() ? is_in(sources) : rank == from) || (spreads() ? is_in(targets) : rank == to);
  }
  bool operator==(const Exchange&) const = default;
};

}  // namespace yoke
