#include "coordinator/images/decoder.h"
#include "coordinator/images/resize.h"
#include "tests/fuzz/targets.h"

namespace yoke::fuzz {

// Large images would only slow the search.
void ImageFile(std::string_view input) {
  const absl::StatusOr<ImageHeader> header = ReadImageHeader(input);
  if (!header.ok()) return;
  YOKE_CHECK(header->stored.area() > 0 && header->stored.area() <= kMaxImagePixels);
  const Extent tokens = TokensFor(header->upright(), 32, 96);
  YOKE_CHECK(tokens.area() > 0 && tokens.area() <= 96);
  if (header->stored.area() > 1 << 17) return;
  const absl::StatusOr<std::string> pixels = DecodeImage(input, *header, tokens);
  YOKE_CHECK(!pixels.ok() || std::ssize(*pixels) == tokens.area() * kImageChannels);
}

}  // namespace yoke::fuzz
