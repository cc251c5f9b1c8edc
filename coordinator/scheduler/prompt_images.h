// What the images of a prompt mean for the cache and for steps.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "coordinator/prefix_cache/content_hash.h"
#include "coordinator/scheduler/request.h"
#include "proto/step.pb.h"

namespace yoke {

// `tokens`, with each image's key in all of its places. Prompts that differ in an image then part
// where it starts.
std::vector<int32_t> WithImageKeys(std::vector<int32_t> tokens,
                                   std::span<const PlacedImage> images);

ImageHashes HashImages(std::span<const PlacedImage> images);

void AddImages(std::span<const PlacedImage> images, internal::Admission& admission);

// Those that the chunk's rows lie in. The ranks need not have kept anything of an earlier chunk's.
void AddImages(std::span<const PlacedImage> images, internal::Chunk& chunk);

}  // namespace yoke
