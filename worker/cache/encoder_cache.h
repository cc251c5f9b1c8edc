// The vision encoder and a cache of its outputs. Only the rank that owns the placeholder token's
// embedding has one, so the other ranks add zeros to the all-reduce, as for any token.
#pragma once

#include <array>
#include <memory>

#include "worker/runner/vision_encoder.h"

namespace yoke {

namespace internal {
class Chunk;
class Image;
}  // namespace internal

// Keeps the embeddings of the last few images, and encodes any other from its pixels.
class EncoderCache {
 public:
  // Leaves the back end with the encoder's scratch memory, as Insert may.
  static absl::StatusOr<std::unique_ptr<EncoderCache>> Load(Backend& backend, WeightMemory weights,
                                                            const VisionSpec& vision,
                                                            const VisionLayout& layout);

  // Overwrites those of the chunk's rows that lie in its images.
  void Insert(const internal::Chunk& chunk, Rows embedded);

 private:
  struct Kept {
    Rows rows;
    int32_t key = 0;
    bool is_under_way = false;  // Whether its last chunk stopped short of its end.
    int64_t used_at = 0;
  };

  EncoderCache(Backend& backend, WeightMemory weights, const VisionSpec& vision,
               const VisionLayout& layout, Buffer memory);

  void WarmUp(const VisionShape& shape, int most_tokens) const;
  Kept& Encoded(const internal::Image& image);

  Backend& backend_;
  Buffer memory_;
  VisionEncoder encoder_;
  std::array<Kept, kKeptImages> kept_;
  int64_t clock_ = 0;
};

}  // namespace yoke
