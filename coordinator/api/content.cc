#include "coordinator/api/content.h"

#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "coordinator/api/chat_fields.h"

namespace yoke {
namespace {

constexpr char kNoFetching[] = "the server fetches no images";

// The file itself tells its type, which clients often state wrongly.
void AddImage(const JsonFields& fields, const std::string& key, absl::string_view base64,
              v1::Message& message) {
  v1::Image& image = *message.add_images();
  image.set_offset(static_cast<int>(message.content().size()));
  if (!absl::Base64Unescape(base64, image.mutable_data())) fields.Fail(key, "is not valid base64");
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

}  // namespace

void ReadContentPart(const JsonFields& part, v1::Message& message) {
  const std::string type = part.RequiredString("type");
  if (type == "image") return ReadSource(part.RequiredObject("source"), message);
  if (type == "image_url") {
    const nlohmann::ordered_json* url = part.Find("image_url");
    if (url != nullptr && url->is_string()) return ReadDataUrl(part, "image_url", message);
    return ReadDataUrl(part.RequiredObject("image_url"), "url", message);
  }
  if (EndsInText(message)) *message.mutable_content() += '\n';
  *message.mutable_content() += ReadTextPart(part);
}

void ReadContent(const JsonFields& fields, v1::Message& message) {
  const nlohmann::ordered_json* content = fields.Find("content");
  if (content == nullptr || !content->is_array()) {
    return message.set_content(ReadText(fields, "content"));
  }
  for (const JsonFields& part : fields.Objects("content")) ReadContentPart(part, message);
}

}  // namespace yoke
