#include "coordinator/images/decoder.h"

#include <cstring>
#include <utility>

#include "coordinator/images/formats.h"
#include "coordinator/images/resize.h"

namespace yoke {
namespace {

// Takes rows as the file stores them, and makes an upright image of them.
class UprightImage {
 public:
  UprightImage(Extent extent, Orientation orientation)
      : stored_(orientation.transposes ? Extent{extent.width, extent.height} : extent),
        orientation_(orientation),
        pixels_(extent.area() * kImageChannels, 0) {}

  Extent stored() const { return stored_; }
  std::string TakePixels() { return std::move(pixels_); }

  void AddRow(std::span<const uint8_t> row) {
    const int64_t y = orientation_.flips_rows ? stored_.height - 1 - rows_ : rows_;
    for (int64_t i = 0; i < stored_.width; ++i) {
      const int64_t x = orientation_.flips_columns ? stored_.width - 1 - i : i;
      const int64_t pixel =
          orientation_.transposes ? x * stored_.height + y : y * stored_.width + x;
      std::memcpy(&pixels_[pixel * kImageChannels], &row[i * kImageChannels], kImageChannels);
    }
    ++rows_;
  }

 private:
  Extent stored_;
  Orientation orientation_;
  std::string pixels_;
  int rows_ = 0;
};

}  // namespace

absl::StatusOr<std::string> DecodeImage(std::string_view file, const ImageHeader& header,
                                        Extent extent) {
  ASSIGN_OR_RETURN(const ImageFormat* format, FindFormat(file));
  UprightImage image(extent, header.orientation);
  const Extent from = header.stored;
  const Extent to = image.stored();
  RowSink sink = std::bind_front(&UprightImage::AddRow, &image);
  // Each pass rounds, and Transformers scales the upright image's width first.
  if (header.orientation.transposes) {
    sink = ScaleHeight(from.height, to.height, ScaleWidth(from.width, to.width, std::move(sink)));
  } else {
    sink = ScaleWidth(from.width, to.width, ScaleHeight(from.height, to.height, std::move(sink)));
  }
  RETURN_IF_ERROR(format->decode(file, header, sink));
  return image.TakePixels();
}

}  // namespace yoke
