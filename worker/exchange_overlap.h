// Runs a prefill batch under tensor parallelism as two halves that take turns: while one half's
// all-reduce crosses the link in a second stream, the device computes the other half's block.
#pragma once

#include "common/program/program.h"
#include "worker/runner/runner.h"

namespace yoke {

// Does what RunOps does with a forward program, where Flow::OverlapsExchanges allows it. The result
// is that of two steps, each with one half of the rows.
void RunWithOverlappedExchanges(const Program& forward, const Pass& pass);

}  // namespace yoke
