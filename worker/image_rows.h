// Supplies the rows that images have in a prompt. Only the rank with the placeholder token's
// embedding has one, so the other ranks' terms are zero there as for any token.
#pragma once

#include <array>
#include <memory>

#include "worker/runner/vision_encoder.h"

namespace yoke {

namespace internal {
class Chunk;
class Image;
}  // namespace internal

// Keeps the rows of the last few images, and encodes any other from its pixels.
class ImageRows {
 public:
  // Leaves the back end working in other memory, as Insert may.
  static absl::StatusOr<std::unique_ptr<ImageRows>> Load(Backend& backend, WeightMemory weights,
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

  ImageRows(Backend& backend, WeightMemory weights, const VisionSpec& vision,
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
