#include "coordinator/service/message_images.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/image_limits.h"
#include "common/files/errors.h"
#include "coordinator/service/random_id.h"

namespace yoke {
namespace {

// Decoding this many takes several seconds.
constexpr int64_t kMaxRequestPixels = 500'000'000;

absl::Status Named(const std::string& name, const absl::Status& failure) {
  return {failure.code(), absl::StrCat(name, " ", failure.message())};
}

// The digits of the image's index, with which a mark ends.
constexpr int kIndexDigits = 3;
static_assert(kMaxImages <= 1000);

bool IsWithinCharacter(const std::string& text, int offset) {
  return (text[offset] & 0xC0) == 0x80;
}

}  // namespace

absl::StatusOr<ImageHeader> MessageImages::ReadHeader(std::string_view file) const {
  if (input_.store != nullptr) return ReadImageHeader(file);
  return Invalid(
      "cannot be read: the model takes only text, as it has no vision encoder (the server's "
      "--mmproj)");
}

absl::Status MessageImages::Add(const PromptImage& image) {
  if (std::ssize(given_) == kMaxImages) {
    return Invalid("the request has more than %d images", kMaxImages);
  }
  pixels_ += image.header.stored.area();
  if (pixels_ > kMaxRequestPixels) {
    return Invalid("the request's images have more than %d pixels together", kMaxRequestPixels);
  }
  if (given_.empty()) mark_ = RandomId("image");
  given_.push_back(image);
  return absl::OkStatus();
}

absl::StatusOr<const Messages*> MessageImages::Mark(const Messages& messages) {
  int first_new = messages.size();
  while (first_new > 0 && messages[first_new - 1].role() != "assistant") --first_new;
  // OpenAI's API has no images in results, so agents send those in the user's name after them.
  if (first_new > 0 && !messages[first_new - 1].tool_calls().empty()) first_new = messages.size();
  int count = 0;
  for (int i = 0; i < messages.size(); ++i) {
    if (messages[i].images().empty()) continue;
    const std::string& content = messages[i].content();
    std::string text;
    int done = 0;
    for (const v1::Image& image : messages[i].images()) {
      const std::string name = absl::StrCat("the request's image ", ++count);
      const int offset = image.offset();
      if (offset < done || offset > std::ssize(content) || IsWithinCharacter(content, offset)) {
        return Invalid("%s has the offset %d, which must lie between characters, from %d to %d",
                       name, offset, done, content.size());
      }
      text.append(content, done, offset - done);
      done = offset;
      if (const absl::StatusOr<ImageHeader> header = ReadHeader(image.data()); header.ok()) {
        RETURN_IF_ERROR(Add({name, image.data(), *header}));
        absl::StrAppendFormat(&text, "%s%0*d", mark_, kIndexDigits, given_.size() - 1);
      } else if (i >= first_new && messages[i].role() != "tool") {
        return Named(name, header.status());
      } else {
        absl::StrAppend(&text, "[An image that ", header.status().message(), "]");
      }
    }
    if (marked_.empty()) marked_ = messages;
    marked_[i].set_content(text + content.substr(done));
    marked_[i].clear_images();
  }
  return marked_.empty() ? &messages : &marked_;
}

absl::Status MessageImages::AddText(std::string_view text, std::vector<int32_t>& tokens) const {
  ASSIGN_OR_RETURN(const std::vector<int32_t> more, guard_.Encode(text));
  tokens.insert(tokens.end(), more.begin(), more.end());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int32_t>> MessageImages::Encode(std::string& text) {
  if (given_.empty()) return guard_.Encode(text);
  std::vector<std::pair<size_t, const PromptImage*>> marks;
  for (size_t i = 0; i < given_.size(); ++i) {
    const size_t at = text.find(absl::StrFormat("%s%0*d", mark_, kIndexDigits, i));
    if (at == std::string::npos) return Invalid("the chat template drops %s", given_[i].name);
    marks.emplace_back(at, &given_[i]);
  }
  std::ranges::sort(marks);

  const std::string rendered = std::exchange(text, "");
  std::vector<int32_t> tokens;
  size_t done = 0;
  for (const auto& [at, image] : marks) {
    RETURN_IF_ERROR(AddText(std::string_view(rendered).substr(done, at - done), tokens));
    tokens.push_back(input_.opening);
    placed_.emplace_back(*image).position = static_cast<int>(tokens.size());
    tokens.insert(tokens.end(), input_.store->TokensOf(image->header).area(), input_.placeholder);
    tokens.push_back(input_.closing);
    text.append(rendered, done, at - done);
    for (const int32_t token : {input_.opening, input_.placeholder, input_.closing}) {
      text += tokenizer_.Bytes(token);
    }
    done = at + mark_.size() + kIndexDigits;
  }
  RETURN_IF_ERROR(AddText(std::string_view(rendered).substr(done), tokens));
  text.append(rendered, done);
  if (text.find(mark_) != std::string::npos) return Invalid("the chat template repeats an image");
  return tokens;
}

absl::StatusOr<std::vector<PlacedImage>> DecodeImages(const std::vector<PromptImage>& images,
                                                      const ImageInput& input) {
  std::vector<PlacedImage> decoded;
  for (const PromptImage& image : images) {
    auto pixels = input.store->Read(image.file, image.header);
    if (!pixels.ok()) return Named(image.name, pixels.status());
    decoded.push_back({image.position, *std::move(pixels)});
  }
  return decoded;
}

}  // namespace yoke
