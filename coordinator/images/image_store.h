// The decoded images of the open requests, and the keys of earlier ones.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <semaphore>
#include <string_view>

#include "coordinator/images/header.h"

namespace yoke {

// Equal pixels get one key, whatever their files, for as long as they keep coming. No key is ever
// given to other pixels. Any thread may call it.
class ImageStore {
 public:
  ImageStore(int token_side, int most_tokens, int64_t most_held_bytes = 2048 * kMib)
      : token_side_(token_side), most_tokens_(most_tokens), most_held_bytes_(most_held_bytes) {}

  Extent TokensOf(const ImageHeader& header) const;

  // Those who read one file at the same time share its image. Fails as DecodeImage does, or with
  // ResourceExhausted while the images that callers hold leave no room.
  absl::StatusOr<std::shared_ptr<const Image>> Read(std::string_view file,
                                                    const ImageHeader& header);

 private:
  using Digest = std::array<uint8_t, 32>;
  static constexpr int kDecoders = 2;

  static Digest DigestOf(std::string_view bytes);
  absl::StatusOr<std::shared_ptr<const Image>> FindOrCheckRoom(const Digest& file, int64_t bytes);
  int32_t KeyOf(const Digest& pixels, Extent tokens);

  const int token_side_;
  const int most_tokens_;
  const int64_t most_held_bytes_;
  std::counting_semaphore<kDecoders> decoders_{kDecoders};
  std::mutex buffer_;  // Held while decoding an image with `buffer_bytes`.

  std::mutex mutex_;  // Guards the rest.
  std::map<Digest, std::weak_ptr<const Image>> held_;
  // By pixels and width. When the first is full, it takes the place of the second.
  std::map<std::pair<Digest, int>, int32_t> keys_, older_keys_;
  int32_t last_key_ = 0;
};

}  // namespace yoke
