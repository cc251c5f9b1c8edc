// A message's content in OpenAI's and Anthropic's requests: text, images, and all their other
// blocks.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "coordinator/api/json_fields.h"
#include "proto/inference.pb.h"

namespace yoke {

// A client sends earlier messages and tools' results again with every retry, so nothing in them is
// refused: a note describes what cannot be read. What the user has just added can still be changed.
enum class Age : uint8_t { kEarlier, kNew };

// The index after the assistant's last message. After one with calls nothing is new, since agents
// pass on what their tools return in the user's name too.
size_t FirstNewMessage(std::span<const JsonFields> messages);

// A string as it is, null as nothing, and any other value as JSON.
std::string AsText(const nlohmann::ordered_json& value);

// Adds a block of either API. Texts that follow each other are joined with a line break.
void ReadContentPart(const JsonFields& part, Age age, v1::Message& message);

// `key` holds a string or an array of such blocks, or is absent.
void ReadContent(const JsonFields& fields, const std::string& key, Age age, v1::Message& message);

}  // namespace yoke
