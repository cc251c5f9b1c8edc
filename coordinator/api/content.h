// A message's content in OpenAI's and Anthropic's requests: text, and images among it.
#pragma once

#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

// Adds a part with text, or with an image in either API's form. Texts that follow each other are
// joined with a line break.
void ReadContentPart(const JsonFields& part, v1::Message& message);

// `fields` may have "content": a string, or an array of such parts.
void ReadContent(const JsonFields& fields, v1::Message& message);

}  // namespace yoke
