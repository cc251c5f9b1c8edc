// Translates the bodies of OpenAI's Responses API into the service's requests.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/base/status.h"
#include "coordinator/api/responses/response_store.h"
#include "proto/inference.pb.h"

namespace yoke {

// How the client knows a tool that the model calls.
struct ClientTool {
  std::string name;
  std::string space;  // Its namespace, or empty.
  bool is_custom = false;
};

struct ResponsesCall {
  v1::GenerateRequest request;
  std::map<std::string, ClientTool> tools;  // By the name that the model sees.
  std::string echo;                         // A JSON object of the fields that a response repeats.
  std::string previous_id;
  std::string stored_input;  // This request's items as a JSON array. Empty if it is not stored.
  bool stream = false;
};

// An item's id holds its response's and its index, so that the store needs no table of items.
std::string ItemId(std::string_view prefix, const std::string& response_id, size_t index);

// Fails with NotFound if the request refers to what `store` does not hold.
absl::StatusOr<ResponsesCall> ParseResponsesCall(std::string_view body, ResponseStore& store);

}  // namespace yoke
