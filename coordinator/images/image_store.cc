#include "coordinator/images/image_store.h"

#include <openssl/sha.h>

#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "coordinator/images/decoder.h"
#include "coordinator/images/resize.h"

namespace yoke {
namespace {

constexpr size_t kRecentKeys = 1 << 15;

}  // namespace

Extent ImageStore::TokensOf(const ImageHeader& header) const {
  return TokensFor(header.upright(), token_side_, most_tokens_);
}

absl::StatusOr<std::shared_ptr<const Image>> ImageStore::Read(std::string_view file,
                                                              const ImageHeader& header) {
  const Digest file_digest = DigestOf(file);
  const Extent tokens = TokensOf(header);
  const Extent extent = {tokens.height * token_side_, tokens.width * token_side_};
  std::unique_lock buffer(buffer_, std::defer_lock);
  if (header.buffer_bytes > 0) buffer.lock();
  decoders_.acquire();
  const absl::Cleanup release = [this] { decoders_.release(); };
  ASSIGN_OR_RETURN(std::shared_ptr<const Image> image,
                   FindOrCheckRoom(file_digest, extent.area() * kImageChannels));
  if (image != nullptr) return image;

  ASSIGN_OR_RETURN(std::string pixels, DecodeImage(file, header, extent));
  const Digest pixel_digest = DigestOf(pixels);
  const std::lock_guard lock(mutex_);
  image = std::make_shared<Image>(
      Image{tokens, KeyOf(pixel_digest, tokens), std::move(pixels), pixel_digest});
  held_[file_digest] = image;
  return image;
}

ImageStore::Digest ImageStore::DigestOf(std::string_view bytes) {
  Digest digest;
  YOKE_CHECK(SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest.data()));
  return digest;
}

absl::StatusOr<std::shared_ptr<const Image>> ImageStore::FindOrCheckRoom(const Digest& file,
                                                                         int64_t bytes) {
  const std::lock_guard lock(mutex_);
  std::erase_if(held_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [digest, held] : held_) {
    std::shared_ptr<const Image> image = held.lock();
    if (image == nullptr) continue;
    if (digest == file) return image;
    bytes += std::ssize(image->pixels);
  }
  if (bytes <= most_held_bytes_) return nullptr;
  return absl::ResourceExhaustedError(
      "finds no room beside the images of other requests; try again shortly");
}

int32_t ImageStore::KeyOf(const Digest& pixels, Extent tokens) {
  if (keys_.size() == kRecentKeys) older_keys_ = std::exchange(keys_, {});
  int32_t& key = keys_[{pixels, tokens.width}];
  if (key != 0) return key;
  const auto older = older_keys_.find({pixels, tokens.width});
  YOKE_CHECK(last_key_ > std::numeric_limits<int32_t>::min());
  return key = older != older_keys_.end() ? older->second : --last_key_;
}

}  // namespace yoke
