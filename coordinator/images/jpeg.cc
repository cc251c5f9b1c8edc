#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <vector>

#include "common/base/image_limits.h"
#include "common/files/errors.h"
#include "coordinator/images/formats.h"

// These need <cstdio>, and this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace yoke {
namespace {

// Each takes a pass over the whole image, however few its bytes. Encoders write about ten.
constexpr int kMaxScans = 64;
constexpr int kExifMarker = JPEG_APP0 + 1;

// libjpeg's decompressor, whose failures come back as statuses.
class Decompressor {
 public:
  Decompressor() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = Fail;
    errors_.emit_message = FailIfPixelsAreLost;
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(&info_); }

  absl::StatusOr<ImageHeader> ReadHeader(std::string_view file) {
    RETURN_IF_ERROR(Try([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, reinterpret_cast<const uint8_t*>(file.data()), file.size());
      jpeg_set_marker_processor(&info_, kExifMarker, NoteExif);
      jpeg_read_header(&info_, TRUE);
    }));
    ImageHeader header = {
        .stored = {static_cast<int>(info_.image_height), static_cast<int>(info_.image_width)},
        .orientation = ReadOrientation(exif_)};
    if (jpeg_has_multiple_scans(&info_) == FALSE) return header;
    for (const jpeg_component_info& plane : std::span(info_.comp_info, info_.num_components)) {
      header.buffer_bytes +=
          int64_t{plane.width_in_blocks} * plane.height_in_blocks * int64_t{sizeof(JBLOCK)};
    }
    return header;
  }

  // Follows ReadHeader.
  absl::Status Decode(const RowSink& take) {
    const bool is_cmyk = info_.out_color_space == JCS_CMYK;
    if (!is_cmyk) info_.out_color_space = JCS_RGB;
    RETURN_IF_ERROR(Try([&] { jpeg_start_decompress(&info_); }));
    const size_t width = info_.output_width;
    std::vector<uint8_t> row(width * info_.output_components);
    for (JSAMPROW rows = row.data(); info_.output_scanline < info_.output_height;) {
      RETURN_IF_ERROR(Try([&] { jpeg_read_scanlines(&info_, &rows, 1); }));
      if (is_cmyk) MixInks(row);
      take({row.data(), width * kImageChannels});
    }
    return Try([&] { jpeg_finish_decompress(&info_); });
  }

 private:
  // CMYK files store their inks inverted. The colours end up at the start of `row`.
  static void MixInks(std::span<uint8_t> row) {
    constexpr size_t kInks = 4;
    for (size_t x = 0; x < row.size() / kInks; ++x) {
      const int light = row[x * kInks + kImageChannels];
      for (size_t i = 0; i < kImageChannels; ++i) {
        row[x * kImageChannels + i] = (row[x * kInks + i] * light + 127) / 255;
      }
    }
  }

  // A failure jumps out of `calls`, which therefore must hold nothing with a destructor.
  template <typename Calls>
  absl::Status Try(const Calls& calls) {
    if (setjmp(on_failure_) != 0) return Failure();
    calls();
    return absl::OkStatus();
  }

  absl::Status Failure() {
    if (info_.input_scan_number > kMaxScans) {
      return Invalid("is a JPEG file with more than %d scans", kMaxScans);
    }
    if (errors_.msg_code == JWRN_JPEG_EOF) return Invalid("is a JPEG file that is cut short");
    char message[JMSG_LENGTH_MAX] = {};
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message);
    return Invalid("cannot be decoded: %s", message);
  }

  static void Fail(j_common_ptr info) {
    std::longjmp(static_cast<Decompressor*>(info->client_data)->on_failure_, 1);
  }

  // After these warnings libjpeg would make pixels up. Others, as of stray bytes, are harmless.
  static void FailIfPixelsAreLost(j_common_ptr info, int /*level*/) {
    for (const int code : {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC}) {
      if (info->err->msg_code == code) Fail(info);
    }
  }

  static void LimitScans(j_common_ptr info) {
    if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number > kMaxScans) Fail(info);
  }

  // jpeg_save_markers would take time quadratic in the number of segments.
  static boolean NoteExif(j_decompress_ptr info) {
    const uint8_t* segment = info->src->next_input_byte;
    const size_t left = info->src->bytes_in_buffer;
    const size_t length = left < 2 ? 2 : std::max(segment[0] << 8 | segment[1], 2);
    info->src->skip_input_data(info, static_cast<long>(length));  // It fails beyond the end.
    const std::string_view data(reinterpret_cast<const char*>(segment) + 2, length - 2);
    std::string_view& exif = static_cast<Decompressor*>(info->client_data)->exif_;
    if (exif.empty() && data.starts_with(kExifSignature)) exif = data;
    return TRUE;
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_ = {.progress_monitor = LimitScans};
  std::jmp_buf on_failure_{};
  std::string_view exif_;
};

absl::StatusOr<ImageHeader> ReadJpegHeader(std::string_view file) {
  return Decompressor().ReadHeader(file);
}

absl::Status DecodeJpeg(std::string_view file, const ImageHeader& /*header*/, const RowSink& take) {
  Decompressor decompressor;
  RETURN_IF_ERROR(decompressor.ReadHeader(file).status());
  return decompressor.Decode(take);
}

}  // namespace

const ImageFormat kJpeg = {"\xFF\xD8\xFF", ReadJpegHeader, DecodeJpeg};

}  // namespace yoke
