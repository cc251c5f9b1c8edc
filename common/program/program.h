// What one rank runs in a pass: a flat list of ops. The planner sums its bytes and its cost, and
// the worker binds it to memory and runs it.
#pragma once

#include <span>
#include <vector>

#include "common/base/op_limits.h"
#include "common/program/ops.h"

namespace yoke {

struct Program {
  // The ops of one block, with the collective that completes it. Every rank's program has the
  // same segments, though some may be empty.
  struct Segment {
    const char* name = "";
    int layer = -1;  // -1 outside the layers.
    size_t first_op = 0;
  };

  std::vector<Op> ops;
  std::vector<Segment> segments;
  // The floats that each row needs in these buffers.
  int working_width = 0;
  int looked_up_width = 0;

  // Of the segments from `first` to before `end`.
  std::span<const Op> OpsOf(size_t first, size_t end) const {
    const auto start = [&](size_t i) {
      return i < segments.size() ? segments[i].first_op : ops.size();
    };
    return std::span(ops).subspan(start(first), start(end) - start(first));
  }
  std::span<const Op> OpsOf(size_t segment) const { return OpsOf(segment, segment + 1); }
};

// Raises `limits`, from which the back ends size their scratch memory, to what the program's ops
// need for sequences of `context` tokens.
void RaiseLimits(const Program& program, int context, OpLimits& limits);

// That memory's size, on a CPU rank with `threads`, or on a GPU if that is 0.
int64_t ScratchBytes(const OpLimits& limits, int threads);

}  // namespace yoke
