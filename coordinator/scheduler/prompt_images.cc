#include "coordinator/scheduler/prompt_images.h"

#include <algorithm>

namespace yoke {
namespace {

void Describe(const PlacedImage& placed, internal::Image& image) {
  image.set_position(placed.position);
  image.set_height(placed.image->tokens.height);
  image.set_width(placed.image->tokens.width);
  image.set_key(placed.image->key);
}

}  // namespace

std::vector<int32_t> WithImageKeys(std::vector<int32_t> tokens,
                                   std::span<const PlacedImage> images) {
  for (const auto& [position, image] : images) {
    std::fill_n(tokens.begin() + position, image->tokens.area(), image->key);
  }
  return tokens;
}

ImageHashes HashImages(std::span<const PlacedImage> images) {
  ImageHashes hashes;
  for (const auto& [position, image] : images) {
    hashes[image->key] = ContentHash::Of(std::as_bytes(std::span(image->digest)))
                             .Then(std::array{image->tokens.height, image->tokens.width}, {});
  }
  return hashes;
}

void AddImages(std::span<const PlacedImage> images, internal::Admission& admission) {
  for (const PlacedImage& placed : images) Describe(placed, *admission.add_images());
}

void AddImages(std::span<const PlacedImage> images, internal::Chunk& chunk) {
  for (const PlacedImage& placed : images) {
    if (placed.position >= chunk.position() + chunk.rows()) break;
    if (placed.position + placed.image->tokens.area() <= chunk.position()) continue;
    internal::Image& image = *chunk.add_images();
    Describe(placed, image);
    image.set_pixels(placed.image->pixels);
  }
}

}  // namespace yoke
