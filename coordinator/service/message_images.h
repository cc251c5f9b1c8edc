// The way of a request's images through the chat template, and into its tokens.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/images/image_store.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/service/conversation.h"
#include "coordinator/text/tokenizer.h"

namespace yoke {

// What a model needs to take images.
struct ImageInput {
  std::shared_ptr<ImageStore> store;  // Null if it takes none.
  // In a prompt, an image is the first of these, the second for each token, and the third.
  int32_t opening = 0, placeholder = 0, closing = 0;
};

// An image that has passed all checks short of decoding it.
struct PromptImage {
  std::string name;
  std::string_view file;  // In the request.
  ImageHeader header;
  int position = 0;
};

// The template sees a random mark in place of each image. So any template will do, and no text can
// pass for an image. The arguments must outlive the object.
class MessageImages {
 public:
  MessageImages(const Tokenizer& tokenizer, const MarkerGuard& guard, const ImageInput& input)
      : tokenizer_(tokenizer), guard_(guard), input_(input) {}

  // Checks the images, and returns the messages with marks in their place. One that cannot be read
  // fails only in the user's new messages. Elsewhere, where the client would send it again with
  // every retry, a note takes its place.
  absl::StatusOr<const Messages*> Mark(const Messages& messages);

  // Gives the tokens of what the template made of those, and spells its marks as tokens.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string& text);

  // Those that Encode has placed, in their order.
  const std::vector<PromptImage>& placed() const { return placed_; }

 private:
  absl::StatusOr<ImageHeader> ReadHeader(std::string_view file) const;
  absl::Status Add(const PromptImage& image);
  absl::Status AddText(std::string_view text, std::vector<int32_t>& tokens) const;

  const Tokenizer& tokenizer_;
  const MarkerGuard& guard_;
  const ImageInput& input_;
  std::string mark_;
  Messages marked_;
  std::vector<PromptImage> given_, placed_;
  int64_t pixels_ = 0;
};

absl::StatusOr<std::vector<PlacedImage>> DecodeImages(const std::vector<PromptImage>& images,
                                                      const ImageInput& input);

}  // namespace yoke
