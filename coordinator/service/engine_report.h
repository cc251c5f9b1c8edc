// An engine's status, in the terms of the client API.
#pragma once

#include <vector>

#include "coordinator/engine/engine.h"
#include "proto/inference.pb.h"

namespace yoke {

// Adds to the counters that run since the server started, across engines.
void AddTotals(const EngineStatus& engine, v1::StatusResponse& status);

// Fills in the plan and what the engine is doing now. A ready state may become a recovering one.
void DescribeEngine(const EngineStatus& engine, const v1::Plan& plan, v1::StatusResponse& status);

// Has the kernel count the pools' pages, which can take a while.
std::vector<v1::PoolStatus> CountPools(const std::vector<RankStatus>& ranks);

}  // namespace yoke
