// A request's messages and tools, in the form that the model's chat template accepts.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "common/status.h"
#include "coordinator/text/template_traits.h"
#include "proto/inference.pb.h"

namespace yoke {

using Messages = google::protobuf::RepeatedPtrField<v1::Message>;
using Tools = google::protobuf::RepeatedPtrField<v1::Tool>;

// The template's `messages`. A message that the template would refuse, drop or move is folded
// into one that it takes, as close by as possible, so that a growing conversation keeps its start.
absl::StatusOr<nlohmann::ordered_json> TemplateMessages(const Messages& messages,
                                                        const TemplateTraits& traits);

// The template's `tools`.
absl::StatusOr<nlohmann::ordered_json> TemplateTools(const Tools& tools,
                                                     const TemplateTraits& traits);

}  // namespace yoke
