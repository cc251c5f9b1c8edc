#include "coordinator/images/exif.h"

#include <libexif/exif-data.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <string>

namespace yoke {
namespace {

// What a JPEG segment holds. The orientation is in the first directory.
constexpr size_t kMostBytes = 1 << 16;

// By the tag's value, from 1.
constexpr Orientation kOrientations[] = {
    {false, false, false}, {false, true, false}, {true, true, false}, {true, false, false},
    {false, false, true},  {true, false, true},  {true, true, true},  {false, true, true}};

}  // namespace

Orientation ReadOrientation(std::string_view exif) {
  std::string bytes(exif.starts_with(kExifSignature) ? "" : kExifSignature);
  bytes.append(exif.substr(0, kMostBytes));
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()),
      exif_data_unref);
  if (data == nullptr) return {};
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->size < sizeof(ExifShort)) return {};
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  const uint32_t value = entry->format == EXIF_FORMAT_LONG ? exif_get_long(entry->data, order)
                                                           : exif_get_short(entry->data, order);
  return value >= 1 && value <= std::size(kOrientations) ? kOrientations[value - 1] : Orientation();
}

}  // namespace yoke
