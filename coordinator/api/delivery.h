// Sends a call's choices to an HTTP client as they are generated.
#pragma once

#include "coordinator/api/answer.h"
#include "coordinator/api/http_server.h"
#include "coordinator/service/choices.h"

namespace yoke {

int HttpStatus(const absl::Status& error);

// These fail with Cancelled if the client leaves.

// As server-sent events. A failure is the last event, and is returned too.
absl::Status SendEvents(Choices& choices, Answer& answer, HttpReply& reply);

// As one JSON body. A small one is sent when it is complete, and nothing is sent if it fails. A
// large one is sent a choice at a time, so a failure may come after it has begun; then it is broken
// off.
absl::Status SendBody(Choices& choices, Answer& answer, HttpReply& reply);

}  // namespace yoke
