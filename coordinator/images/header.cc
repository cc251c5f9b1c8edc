#include "coordinator/images/header.h"

#include <algorithm>
#include <optional>

#include "common/files/errors.h"
#include "coordinator/images/jpeg_tables.h"

namespace yoke {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1A\n";
constexpr std::string_view kJpegSignature = "\xFF\xD8\xFF";
constexpr std::string_view kExifSignature = "Exif\0\0"sv;

// Each takes a pass over the whole image, however few its bytes. Encoders write about ten.
constexpr int kMaxScans = 64;

enum Marker : uint8_t {
  kFirstFrame = 0xC0,
  kProgressiveFrame = 0xC2,
  kHuffmanTables = 0xC4,
  kLastFrame = 0xCF,
  kFirstRestart = 0xD0,
  kLastRestart = 0xD7,
  kEndOfImage = 0xD9,
  kScan = 0xDA,
  kQuantisationTables = 0xDB,
  kExif = 0xE1,
};

int64_t BigEndian(std::string_view bytes) {
  int64_t value = 0;
  for (const char byte : bytes) value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

absl::StatusOr<Extent> CheckExtent(int64_t height, int64_t width) {
  if (height == 0 || width == 0) return Invalid("is %d by %d pixels, and so empty", width, height);
  if (height > kMaxImagePixels / width) {
    return Invalid("is %d by %d pixels, but the limit is %d in all", width, height,
                   kMaxImagePixels);
  }
  if (std::max(height, width) > kMaxAspectRatio * std::min(height, width)) {
    return Invalid("is %d by %d pixels, but one side may be at most %d times the other", width,
                   height, kMaxAspectRatio);
  }
  return Extent{static_cast<int>(height), static_cast<int>(width)};
}

// A chunk is its length, its type, its data and a checksum.
absl::StatusOr<ImageHeader> ReadPng(std::string_view rest) {
  constexpr size_t kFrameBytes = 12;
  constexpr size_t kHeaderBytes = 13;
  ImageHeader header;
  while (rest.size() >= kFrameBytes) {
    const auto length = static_cast<size_t>(BigEndian(rest.substr(0, 4)));
    if (length > rest.size() - kFrameBytes) break;
    const std::string_view type = rest.substr(4, 4);
    const std::string_view data = rest.substr(8, length);
    rest.remove_prefix(kFrameBytes + length);
    if (header.stored.area() == 0) {
      if (type != "IHDR" || length != kHeaderBytes) return Invalid("is a PNG file with no header");
      ASSIGN_OR_RETURN(header.stored,
                       CheckExtent(BigEndian(data.substr(4, 4)), BigEndian(data.substr(0, 4))));
    }
    if (type == "eXIf") {  // Some programs copy a JPEG file's signature with the data.
      header.orientation = ReadOrientation(
          data.substr(data.starts_with(kExifSignature) ? kExifSignature.size() : 0));
    }
    if (type == "IEND") return header;
  }
  return Invalid("is a PNG file that is cut short");
}

// Passes over a scan's data, in which 0xFF comes only before 0 or a restart.
std::optional<uint8_t> TakeMarker(std::string_view& rest) {
  while (true) {
    const size_t at = rest.find_first_not_of('\xFF', rest.find('\xFF'));
    if (at == std::string_view::npos) return std::nullopt;
    const auto marker = static_cast<uint8_t>(rest[at]);
    rest.remove_prefix(at + 1);
    if (marker != 0 && (marker < kFirstRestart || marker > kLastRestart)) return marker;
  }
}

absl::Status ReadSegment(uint8_t marker, std::string_view data, ImageHeader& header,
                         JpegTables& tables) {
  if (marker == kExif && data.starts_with(kExifSignature)) {
    header.orientation = ReadOrientation(data.substr(kExifSignature.size()));
  } else if (marker == kHuffmanTables) {
    if (!tables.AddHuffman(data)) return Invalid("is a JPEG file with a damaged Huffman table");
  } else if (marker == kQuantisationTables) {
    tables.AddQuantisation(data);
  } else if (marker == kScan) {
    if (!tables.Serve(data))
      return Invalid("is a JPEG file that lacks its tables, as a frame of a video may");
  } else if (marker >= kFirstFrame && marker <= kLastFrame) {
    if (marker > kProgressiveFrame || data.size() < 5 || data[0] != 8) {
      return Invalid("is a JPEG file, but not a baseline or progressive one of 8 bits");
    }
    if (header.stored.area() != 0) return Invalid("is a JPEG file with several frames");
    ASSIGN_OR_RETURN(header.stored,
                     CheckExtent(BigEndian(data.substr(1, 2)), BigEndian(data.substr(3, 2))));
    tables.SetFrame(data, marker == kProgressiveFrame);
  }
  return absl::OkStatus();
}

// A segment is its marker, its length with those two bytes, and its data.
absl::StatusOr<ImageHeader> ReadJpeg(std::string_view rest) {
  ImageHeader header;
  JpegTables tables;
  int scans = 0;
  while (const std::optional<uint8_t> marker = TakeMarker(rest)) {
    if (marker == kEndOfImage) {
      if (scans == 0 || header.stored.area() == 0) return Invalid("is a JPEG file with no pixels");
      return header;
    }
    const auto length = static_cast<size_t>(BigEndian(rest.substr(0, 2)));
    if (length < 2 || length > rest.size()) break;
    RETURN_IF_ERROR(ReadSegment(*marker, rest.substr(2, length - 2), header, tables));
    rest.remove_prefix(length);
    if (marker == kScan && ++scans > kMaxScans) {
      return Invalid("is a JPEG file with more than %d scans", kMaxScans);
    }
  }
  return Invalid("is a JPEG file that is cut short");
}

}  // namespace

absl::StatusOr<ImageHeader> ReadImageHeader(std::string_view file) {
  if (std::ssize(file) > kMaxImageBytes) {
    return Invalid("has %d bytes, but the limit is %d", file.size(), kMaxImageBytes);
  }
  if (file.starts_with(kPngSignature)) return ReadPng(file.substr(kPngSignature.size()));
  if (file.starts_with(kJpegSignature)) return ReadJpeg(file.substr(2));
  return Invalid("is neither a PNG nor a JPEG file");
}

}  // namespace yoke
