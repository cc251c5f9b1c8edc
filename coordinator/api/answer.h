// The answer to one HTTP call, in the JSON of one API. Whatever goes in, what comes out is valid.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "coordinator/api/joined_reply.h"
#include "proto/inference.pb.h"

namespace yoke {

using TextSink = absl::FunctionRef<void(std::string_view)>;

// A call has one or more choices, each of which is one generation.
class Answer {
 public:
  virtual ~Answer() = default;

  // Not streamed: writes a choice's part of the body. Each choice comes once, and in their order.
  virtual void WriteChoice(int choice, const JoinedReply& reply, TextSink write) = 0;

  // Streamed: server-sent events, each with its framing. Any of these may give none.
  virtual std::string OpeningEvents(int prompt_tokens) = 0;
  virtual std::string Events(int choice, const v1::GenerateResponse& response) = 0;
  virtual std::string ClosingEvents() = 0;
  // Ends a stream that has failed.
  virtual std::string ErrorEvents(int http_status, const absl::Status& error) const = 0;
  // For a stream that has had nothing to say, so that no client or proxy gives up.
  virtual std::string IdleEvent() { return ": working\n\n"; }

 protected:
  using Json = nlohmann::ordered_json;

  // An event whose name is the `type` of its data.
  static std::string TypedEvent(const Json& data);
};

}  // namespace yoke
