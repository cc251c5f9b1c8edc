// Plans as text for people. Every line ends in a newline.
#pragma once

#include <string>

#include "proto/plan.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// A few lines for a log.
std::string SummarisePlan(const v1::Plan& plan, const v1::Topology& topology);

// The machine, the ranking, each rank's memory and the prediction.
std::string DrawPlan(const v1::Plan& plan, const v1::Topology& topology);

// The rates that a prediction used: a line for each kind, with the span of the ranks' values.
std::string DrawRates(const v1::Prediction& prediction);

// As in "1.25 ms" and "936 GB/s".
std::string FormatSeconds(double seconds);
std::string FormatRate(double bytes_per_second);

// What a prediction's figures are: "assumed", or "measured and assumed".
std::string BasisOf(const v1::Prediction& prediction);

}  // namespace yoke
