#include <endian.h>
#include <spng.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "common/base/image_limits.h"
#include "common/files/errors.h"
#include "coordinator/images/formats.h"

namespace yoke {
namespace {

constexpr std::string_view kSignature = "\x89PNG\r\n\x1A\n";
constexpr int kPixelBytes = 4;  // With alpha.
// No row of an interlaced image is whole before the last passes, so the file is decoded once for
// each band of this size.
constexpr int64_t kBandBytes = 48 * kMib;

struct Chunks {
  std::string pixels;  // A PNG file of only those chunks that the pixels depend on.
  std::string_view exif;
};

// libspng would inflate text chunks and colour profiles of any size, and would find EXIF data that
// follow the pixels only after decoding those. A chunk is its length, type, data and checksum.
absl::StatusOr<Chunks> SortChunks(std::string_view file) {
  constexpr size_t kFrameBytes = 12;
  Chunks chunks = {std::string(kSignature)};
  for (file.remove_prefix(kSignature.size()); file.size() >= kFrameBytes;) {
    uint32_t length = 0;
    std::memcpy(&length, file.data(), sizeof(length));
    length = be32toh(length);
    if (length > file.size() - kFrameBytes) break;
    const std::string_view type = file.substr(4, 4);
    const bool is_critical = type[0] <= 'Z';
    if (is_critical || type == "tRNS") chunks.pixels += file.substr(0, kFrameBytes + length);
    if (type == "eXIf") chunks.exif = file.substr(8, length);
    if (type == "IEND") return chunks;
    file.remove_prefix(kFrameBytes + length);
  }
  return Invalid("is a PNG file that is cut short");
}

absl::Status Check(int error) {
  if (error == SPNG_OK || error == SPNG_EOI) return absl::OkStatus();
  return Invalid("cannot be decoded: %s", spng_strerror(error));
}

using Decoder = std::unique_ptr<spng_ctx, decltype(&spng_ctx_free)>;

absl::StatusOr<Decoder> Open(const Chunks& chunks) {
  Decoder decoder(spng_ctx_new(0), spng_ctx_free);
  RETURN_IF_ERROR(Check(spng_set_crc_action(decoder.get(), SPNG_CRC_USE, SPNG_CRC_USE)));
  RETURN_IF_ERROR(
      Check(spng_set_png_buffer(decoder.get(), chunks.pixels.data(), chunks.pixels.size())));
  return decoder;
}

absl::StatusOr<ImageHeader> ReadPngHeader(std::string_view file) {
  ASSIGN_OR_RETURN(const Chunks chunks, SortChunks(file));
  ASSIGN_OR_RETURN(const Decoder decoder, Open(chunks));
  spng_ihdr facts{};
  RETURN_IF_ERROR(Check(spng_get_ihdr(decoder.get(), &facts)));
  ImageHeader header = {.stored = {static_cast<int>(facts.height), static_cast<int>(facts.width)},
                        .orientation = ReadOrientation(chunks.exif)};
  if (facts.interlace_method != SPNG_INTERLACE_NONE) header.buffer_bytes = kBandBytes;
  return header;
}

// Leaves the result at the start of `row`.
std::span<const uint8_t> LayOverWhite(uint8_t* row, size_t width) {
  for (size_t x = 0; x < width; ++x) {
    const int alpha = row[x * kPixelBytes + kImageChannels];
    for (size_t i = 0; i < kImageChannels; ++i) {
      row[x * kImageChannels + i] =
          (row[x * kPixelBytes + i] * alpha + 255 * (255 - alpha) + 127) / 255;
    }
  }
  return {row, width * kImageChannels};
}

// Decodes the whole file. `decode_row` gets each row's number, and a function that decodes that
// row, or one pass of it, into the given memory.
template <typename DecodeRow>
absl::Status ForEachRow(const Chunks& chunks, int width, const DecodeRow& decode_row) {
  ASSIGN_OR_RETURN(const Decoder decoder, Open(chunks));
  int error = spng_decode_image(decoder.get(), nullptr, 0, SPNG_FMT_RGBA8,
                                SPNG_DECODE_TRNS | SPNG_DECODE_PROGRESSIVE);
  for (spng_row_info next{}; error == SPNG_OK;) {
    RETURN_IF_ERROR(Check(spng_get_row_info(decoder.get(), &next)));
    decode_row(static_cast<int>(next.row_num), [&](uint8_t* row) {
      error = spng_decode_row(decoder.get(), row, static_cast<size_t>(width) * kPixelBytes);
    });
  }
  return Check(error);
}

absl::Status DecodePng(std::string_view file, const ImageHeader& header, const RowSink& take) {
  ASSIGN_OR_RETURN(const Chunks chunks, SortChunks(file));
  const int height = header.stored.height;
  const int width = header.stored.width;
  const int64_t row_bytes = int64_t{width} * kPixelBytes;
  std::vector<uint8_t> row(row_bytes);
  if (header.buffer_bytes == 0) {
    return ForEachRow(chunks, width, [&](int /*y*/, const auto& decode_into) {
      decode_into(row.data());
      take(LayOverWhite(row.data(), width));
    });
  }
  const auto band_rows = static_cast<int>(std::min<int64_t>(kBandBytes / row_bytes, height));
  std::vector<uint8_t> band(band_rows * row_bytes);
  for (int first = 0; first < height; first += band_rows) {
    const int end = std::min(first + band_rows, height);
    RETURN_IF_ERROR(ForEachRow(chunks, width, [&](int y, const auto& decode_into) {
      decode_into(y >= first && y < end ? &band[(y - first) * row_bytes] : row.data());
    }));
    for (int y = first; y < end; ++y) take(LayOverWhite(&band[(y - first) * row_bytes], width));
  }
  return absl::OkStatus();
}

}  // namespace

const ImageFormat kPng = {kSignature, ReadPngHeader, DecodePng};

}  // namespace yoke
