// A request's messages and tools, in the form that the model's chat template accepts.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "common/base/status.h"
#include "coordinator/chat/text_model.h"
#include "proto/inference.pb.h"

namespace yoke {

using Messages = google::protobuf::RepeatedPtrField<v1::Message>;
using Tools = google::protobuf::RepeatedPtrField<v1::Tool>;

// The template's `messages`, with the client's text guarded. A message that the template would
// refuse, drop or move is folded into one that it takes, as close by as possible, so that a growing
// conversation keeps its start. `model` must have a template.
absl::StatusOr<nlohmann::ordered_json> TemplateMessages(const Messages& messages,
                                                        const TextModel& model,
                                                        const MarkerGuard& guard);

// The template's `tools`, not yet guarded.
absl::StatusOr<nlohmann::ordered_json> TemplateTools(const Tools& tools,
                                                     const TemplateTraits& traits);

}  // namespace yoke
