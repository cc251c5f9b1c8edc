#include "coordinator/images/decoder.h"

#include <cstdlib>
#include <memory>
#include <utility>

#include "common/files/errors.h"
#include "coordinator/images/resize.h"

namespace {

// A PNG file's data can inflate to far more than its header says.
thread_local size_t most_allocated_bytes = 0;

// Zeroed, since a damaged file leaves some pixels and tables unwritten.
void* Allocate(size_t bytes) {
  return bytes > most_allocated_bytes ? nullptr : std::calloc(bytes, 1);
}

void* Reallocate(void* memory, size_t bytes) {
  return bytes > most_allocated_bytes ? nullptr : std::realloc(memory, bytes);
}

}  // namespace

#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#define STBI_NO_LINEAR
#define STBI_NO_STDIO
#define STBI_ASSERT(condition) static_cast<void>(0)
#define STBI_MALLOC Allocate
#define STBI_REALLOC Reallocate
#define STBI_FREE std::free
#include <stb/stb_image.h>

namespace yoke {
namespace {

constexpr int kPixelBytes = 4;  // With alpha.

void LayOverWhite(uint8_t* pixels, int64_t count) {
  for (uint8_t* pixel = pixels; pixel != pixels + count * kPixelBytes; pixel += kPixelBytes) {
    const int alpha = pixel[kImageChannels];
    for (int i = 0; i < kImageChannels && alpha != 255; ++i) {
      pixel[i] = (pixel[i] * alpha + 255 * (255 - alpha) + 127) / 255;
    }
  }
}

PixelView Upright(const uint8_t* pixels, const ImageHeader& header) {
  PixelView view = {pixels, header.upright(), int64_t{header.stored.width} * kPixelBytes,
                    kPixelBytes};
  const auto flip = [&view](int64_t& stride, int count) {
    view.first += (count - 1) * stride;
    stride = -stride;
  };
  if (header.orientation.flips_rows) flip(view.row_stride, header.stored.height);
  if (header.orientation.flips_columns) flip(view.column_stride, header.stored.width);
  if (header.orientation.transposes) std::swap(view.row_stride, view.column_stride);
  return view;
}

}  // namespace

absl::StatusOr<std::string> DecodeImage(std::string_view file, const ImageHeader& header,
                                        Extent extent) {
  // Buffers grow by doubling, a pixel has up to 8 bytes, and JPEG pads to blocks of up to 32.
  const Extent padded = {header.stored.height + 32, header.stored.width + 32};
  most_allocated_bytes = 2 * (file.size() + 8 * padded.area()) + kMib;
  Extent found;
  const std::unique_ptr<uint8_t, void (*)(void*)> pixels(
      stbi_load_from_memory(reinterpret_cast<const uint8_t*>(file.data()),
                            static_cast<int>(file.size()), &found.width, &found.height, nullptr,
                            kPixelBytes),
      stbi_image_free);
  if (pixels == nullptr || found != header.stored) {
    return Invalid("cannot be decoded: its data are damaged");
  }
  LayOverWhite(pixels.get(), found.area());
  return Resize(Upright(pixels.get(), header), extent);
}

}  // namespace yoke
