// The Responses API's items as messages. It has an item for each part of an assistant's message.
#pragma once

#include <span>
#include <string>

#include "coordinator/api/content.h"
#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

// The name under which the model sees a tool of a namespace, which may be empty.
std::string QualifiedName(const std::string& space, const std::string& name);

// These append to the request's messages, or to its last one.
void ReadItem(const JsonFields& item, Age age, v1::GenerateRequest& request);
void ReadItems(std::span<const JsonFields> items, v1::GenerateRequest& request);

}  // namespace yoke
