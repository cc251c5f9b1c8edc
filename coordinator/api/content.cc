#include "coordinator/api/content.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr char kNoFetching[] = "the server fetches no images";

// The file itself tells its type, which clients often state wrongly.
void AddImage(const JsonFields& fields, const std::string& key, absl::string_view base64,
              v1::Message& message) {
  v1::Image image;
  image.set_offset(static_cast<int>(message.content().size()));
  if (!absl::Base64Unescape(base64, image.mutable_data())) fields.Fail(key, "is not valid base64");
  if (fields.ok()) *message.add_images() = std::move(image);
}

void ReadDataUrl(const JsonFields& fields, const std::string& key, v1::Message& message) {
  const std::string url = fields.RequiredString(key);
  const size_t comma = url.find(',');
  const absl::string_view head = absl::string_view(url).substr(0, comma);
  if (comma == std::string::npos || !absl::StartsWithIgnoreCase(head, "data:") ||
      !absl::EndsWithIgnoreCase(head, ";base64")) {
    return fields.Fail(key, absl::StrCat("must be like data:image/png;base64,...: ", kNoFetching));
  }
  AddImage(fields, key, absl::string_view(url).substr(comma + 1), message);
}

void ReadSource(const JsonFields& source, v1::Message& message) {
  if (source.RequiredString("type") != "base64") {
    return source.Fail("type", absl::StrCat("must be \"base64\": ", kNoFetching));
  }
  AddImage(source, "data", source.RequiredString("data"), message);
}

bool EndsInText(const v1::Message& message) {
  const int last_image = message.images().empty() ? 0 : message.images().rbegin()->offset();
  return last_image < std::ssize(message.content());
}

void AddText(const std::string& text, v1::Message& message) {
  if (EndsInText(message)) *message.mutable_content() += '\n';
  *message.mutable_content() += text;
}

// `value` without what only another server could read: encrypted fields, and files in base64.
Json WithoutPayloads(const Json& value) {
  if (value.is_string()) {
    return value.get_ref<const std::string&>().starts_with("data:") ? Json("...") : value;
  }
  if (!value.is_structured()) return value;
  const bool is_file =
      MemberOf(value, "type") == "base64" || value.contains("format") || value.contains("mimeType");
  Json::array_t items;
  Json::object_t members;
  for (const auto& [key, part] : value.items()) {
    if (value.is_array()) {
      items.push_back(WithoutPayloads(part));
    } else if (!key.starts_with("encrypted_") && key != "signature" && key != "cache_control" &&
               key != "file_data" && !(key == "data" && is_file)) {
      members.emplace_back(key, WithoutPayloads(part));
    }
  }
  return value.is_array() ? Json(std::move(items)) : Json(std::move(members));
}

void AddNote(const Json& block, v1::Message& message) {
  AddText(absl::StrCat("[Content that cannot be shown in full: ", DumpJson(WithoutPayloads(block)),
                       "]"),
          message);
}

// The blocks of the APIs that a model can only be told about.
bool IsOpaque(const std::string& type) {
  constexpr const char* kTypes[] = {"browser_state", "container_upload", "file",
                                    "input_audio",   "input_file",       "mcp_tool_listing",
                                    "tool_addition", "tool_removal"};
  return type.ends_with("_tool_use") || type.ends_with("_tool_result") ||
         std::ranges::count(kTypes, type) > 0;
}

void AddHeadings(const JsonFields& part, std::initializer_list<const char*> keys,
                 v1::Message& message) {
  for (const char* key : keys) {
    if (const auto text = part.String(key)) AddText(absl::StrCat(key, ": ", *text), message);
  }
}

void ReadDocument(const JsonFields& part, Age age, v1::Message& message) {
  const JsonFields source = part.RequiredObject("source");
  const std::string type = source.RequiredString("type");
  if (type != "text" && type != "content") return AddNote(part.json(), message);
  AddHeadings(part, {"title", "context"}, message);
  ReadContent(source, type == "text" ? "data" : "content", age, message);
}

void ReadImageUrl(const JsonFields& part, v1::Message& message) {
  if (MemberOf(part.json(), "image_url").is_string())
    return ReadDataUrl(part, "image_url", message);
  ReadDataUrl(part.RequiredObject("image_url"), "url", message);
}

void ReadBlock(const JsonFields& part, Age age, v1::Message& message) {
  const std::string type = part.RequiredString("type");
  if (type == "text" || type == "input_text" || type == "output_text" || type == "refusal") {
    const std::string text = part.RequiredString(type == "refusal" ? "refusal" : "text");
    if (part.ok()) AddText(text, message);
  } else if (type == "image") {
    ReadSource(part.RequiredObject("source"), message);
  } else if (type == "image_url" || type == "input_image") {
    ReadImageUrl(part, message);
  } else if (type == "thinking") {
    std::string& reasoning = *message.mutable_reasoning();
    absl::StrAppend(&reasoning, reasoning.empty() ? "" : "\n", part.RequiredString("thinking"));
  } else if (type == "document") {
    ReadDocument(part, age, message);
  } else if (type == "search_result") {
    AddHeadings(part, {"title", "source"}, message);
    ReadContent(part, "content", age, message);
  } else if (type == "compaction") {
    ReadContent(part, "content", age, message);
  } else if (type == "tool_reference") {
    AddText(absl::StrCat("[The tool ", part.RequiredString("tool_name"), " is available.]"),
            message);
  } else if (IsOpaque(type)) {
    AddNote(part.json(), message);
  } else if (type != "redacted_thinking" && type != "fallback") {  // These tell a model nothing.
    part.FailValue("type", type);
  }
}

// Tools return any JSON, which clients pass on as it is.
void ReadLeniently(const Json& part, v1::Message& message) {
  if (!MemberOf(part, "type").is_string()) return AddText(AsText(part), message);
  absl::Status failure;
  ReadBlock(JsonFields(part, failure), Age::kEarlier, message);
  if (!failure.ok()) AddNote(part, message);
}

}  // namespace

size_t FirstNewMessage(std::span<const JsonFields> messages) {
  size_t first = messages.size();
  while (first > 0 && MemberOf(messages[first - 1].json(), "role") != "assistant") --first;
  if (first == 0) return first;
  const Json& reply = messages[first - 1].json();
  const auto is_call = [](const Json& block) { return MemberOf(block, "type") == "tool_use"; };
  const bool has_calls = !MemberOf(reply, "tool_calls").empty() ||
                         std::ranges::any_of(MemberOf(reply, "content"), is_call);
  return has_calls ? messages.size() : first;
}

std::string AsText(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  return value.is_null() ? "" : DumpJson(value);
}

void ReadContentPart(const JsonFields& part, Age age, v1::Message& message) {
  age == Age::kNew ? ReadBlock(part, age, message) : ReadLeniently(part.json(), message);
}

void ReadContent(const JsonFields& fields, const std::string& key, Age age, v1::Message& message) {
  const Json* content = fields.Find(key);
  if (content == nullptr) return;
  if (content->is_string()) return AddText(content->get_ref<const std::string&>(), message);
  if (age == Age::kEarlier) {
    if (!content->is_array()) return ReadLeniently(*content, message);
    for (const Json& part : *content) ReadLeniently(part, message);
    return;
  }
  if (!content->is_array()) fields.FailType(key, *content, "a string or an array of parts");
  for (const JsonFields& part : fields.Objects(key)) ReadBlock(part, age, message);
}

}  // namespace yoke
