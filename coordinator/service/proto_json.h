// Messages as JSON.
#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "common/base/status.h"

namespace yoke {

// With the proto's field names, and with default values.
absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);

}  // namespace yoke
