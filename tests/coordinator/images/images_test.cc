// Headers, decoding and keys. tests/e2e/test_images.py compares the pixels with Pillow's.
#include <malloc.h>
#include <spng.h>

#include <cstdio>
#include <ctime>
#include <fstream>
#include <sstream>

#include "coordinator/images/decoder.h"
#include "coordinator/images/exif.h"
#include "coordinator/images/formats.h"
#include "coordinator/images/image_store.h"
#include "coordinator/images/resize.h"
#include "tests/support/status_matchers.h"

// This needs <cstdio> first.
#include <jpeglib.h>

namespace yoke::testing {
namespace {

using namespace std::string_literals;

constexpr size_t kPngWidthAt = 16;
constexpr size_t kPngHeaderEnd = 33;

std::string Number(uint32_t value, int bytes, bool is_big_endian = true) {
  std::string text;
  for (int i = 0; i < bytes; ++i) {
    text += static_cast<char>(value >> 8 * (is_big_endian ? bytes - 1 - i : i));
  }
  return text;
}

std::string Png(Extent extent, const std::string& pixels, bool is_interlaced = false) {
  constexpr uint8_t kTypes[] = {SPNG_COLOR_TYPE_GRAYSCALE, SPNG_COLOR_TYPE_GRAYSCALE_ALPHA,
                                SPNG_COLOR_TYPE_TRUECOLOR, SPNG_COLOR_TYPE_TRUECOLOR_ALPHA};
  spng_ihdr header = {.width = static_cast<uint32_t>(extent.width),
                      .height = static_cast<uint32_t>(extent.height),
                      .bit_depth = 8,
                      .color_type = kTypes[std::ssize(pixels) / extent.area() - 1],
                      .interlace_method = static_cast<uint8_t>(is_interlaced)};
  std::string file;
  const auto append = [](spng_ctx*, void* text, void* data, size_t size) {
    static_cast<std::string*>(text)->append(static_cast<char*>(data), size);
    return 0;
  };
  spng_ctx* encoder = spng_ctx_new(SPNG_CTX_ENCODER);
  spng_set_png_stream(encoder, append, &file);
  spng_set_ihdr(encoder, &header);
  spng_set_option(encoder, SPNG_FILTER_CHOICE, SPNG_DISABLE_FILTERING);
  EXPECT_EQ(
      spng_encode_image(encoder, pixels.data(), pixels.size(), SPNG_FMT_PNG, SPNG_ENCODE_FINALIZE),
      0);
  spng_ctx_free(encoder);
  return file;
}

// Of one `colour`: a level of grey, or four inks.
std::string Jpeg(Extent extent, const std::string& colour) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct info = {.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&info);
  uint8_t* data = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &data, &size);
  info.image_height = extent.height;
  info.image_width = extent.width;
  info.input_components = static_cast<int>(colour.size());
  info.in_color_space = colour.size() == 1 ? JCS_GRAYSCALE : JCS_CMYK;
  jpeg_set_defaults(&info);
  jpeg_start_compress(&info, TRUE);
  std::vector<uint8_t> row;
  for (int x = 0; x < extent.width; ++x) row.insert(row.end(), colour.begin(), colour.end());
  JSAMPROW rows = row.data();
  for (int y = 0; y < extent.height; ++y) jpeg_write_scanlines(&info, &rows, 1);
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  const std::string file(data, data + size);
  std::free(data);
  return file;
}

std::string WithChunk(std::string png, const std::string& type, const std::string& data) {
  return png.insert(kPngHeaderEnd, Number(data.size(), 4) + type + data + Number(0, 4));
}

std::string Claiming(std::string png, uint32_t height, uint32_t width) {
  return png.replace(kPngWidthAt, 8, Number(width, 4) + Number(height, 4));
}

std::string WithSegment(std::string jpeg, char marker, const std::string& data) {
  return jpeg.insert(jpeg.size() - 2, "\xFF"s + marker + Number(data.size() + 2, 2) + data);
}

std::string Exif(int orientation, bool is_big_endian) {
  std::string tiff = is_big_endian ? "MM" : "II";
  for (const auto& [value, bytes] : {std::pair(42, 2),
                                     {8, 4},
                                     {2, 2},
                                     {0x100, 2},
                                     {4, 2},
                                     {1, 4},
                                     {3, 4},
                                     {0x112, 2},
                                     {3, 2},
                                     {1, 4},
                                     {orientation, 2},
                                     {0, 2}}) {
    tiff += Number(value, bytes, is_big_endian);
  }
  return tiff;
}

std::string Sample(const std::string& name) {
  return (std::ostringstream() << std::ifstream("tests/data/images/" + name).rdbuf()).str();
}

absl::StatusOr<std::string> Decode(const std::string& file) {
  ASSIGN_OR_RETURN(const ImageHeader header, ReadImageHeader(file));
  return DecodeImage(file, header, header.upright());
}

std::string Grey(const std::string& levels) {
  std::string pixels;
  for (const char level : levels) pixels.append(3, level);
  return pixels;
}

TEST(ImagesTest, EachOrientationIsMadeUpright) {
  const std::string upright[] = {"abcdef", "abcdef", "cbafed", "fedcba", "defabc",
                                 "adbecf", "daebfc", "fcebda", "cfbead", "abcdef"};
  for (int value = 0; value < std::ssize(upright); ++value) {
    const std::string file = WithChunk(Png({2, 3}, "abcdef"), "eXIf", Exif(value, value % 2 == 0));
    EXPECT_EQ(Decode(file).value(), Grey(upright[value])) << value;
    EXPECT_EQ(ReadImageHeader(file)->upright().width, value >= 5 && value <= 8 ? 2 : 3) << value;
  }
  EXPECT_EQ(Decode(WithChunk(Png({1, 2}, "ab"), "eXIf", "Exif\0\0"s + Exif(2, true))).value(),
            Grey("ba"));
  EXPECT_EQ(ReadImageHeader(Sample("rotated.jpg"))->upright(), (Extent{300, 200}));
}

TEST(ImagesTest, DamagedExifDataLeaveTheImageAsItIs) {
  const std::string exif = Exif(3, true);
  for (size_t length = 0; length < exif.size() - 2; ++length) {
    EXPECT_EQ(Decode(WithChunk(Png({1, 2}, "ab"), "eXIf", exif.substr(0, length))).value(),
              Grey("ab"));
  }
}

TEST(ImagesTest, ExifEntriesThatAreOnlyClaimedTakeNoTime) {
  const std::string claim = "II*\0\x08\0\0\0\xFF\xFF"s;
  const std::clock_t start = std::clock();
  for (int i = 0; i < 100'000; ++i) ReadOrientation(claim);
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC);
}

TEST(ImagesTest, WhatIsTransparentLiesOverWhite) {
  EXPECT_EQ(Decode(Png({1, 3}, "\0\0\0\xFF\x64\x33"s)).value(), Grey("\xFF\0\xE0"s));
  EXPECT_EQ(Decode(Png({1, 1}, "\0\x80\xFF\x80"s)).value(), "\x7F\xBF\xFF");
}

TEST(ImagesTest, LimitsAreCheckedOnTheHeader) {
  const std::string png = Png({1, 1}, "a");
  EXPECT_OK(ReadImageHeader(Claiming(png, 6144, 8192)));
  EXPECT_THAT(ReadImageHeader(Claiming(png, 6144, 8193)), FailsWith("is 8193 by 6144 pixels, but"));
  EXPECT_THAT(ReadImageHeader(Claiming(png, 1 << 30, 1 << 24)),
              FailsWith("limit is 50331648 in all"));
  EXPECT_THAT(ReadImageHeader(Claiming(png, ~0U, ~0U)), FailsWith("invalid image width"));
  EXPECT_THAT(ReadImageHeader(Claiming(png, 0, 5)), FailsWith("invalid image height"));
  EXPECT_THAT(ReadImageHeader(Claiming(png, 201, 1)), FailsWith("at most 200 times"));
  EXPECT_THAT(ReadImageHeader(png + std::string(kMaxImageBytes, 0)),
              FailsWith("limit is 10485760"));
  std::string jpeg = Sample("rotated.jpg");
  jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, Number(65000, 2) + Number(65000, 2));
  EXPECT_THAT(ReadImageHeader(jpeg), FailsWith("is 65000 by 65000 pixels"));
  jpeg = Sample("progressive.jpg");
  const size_t frame = jpeg.find("\xFF\xC2");
  EXPECT_OK(ReadImageHeader(jpeg.replace(frame + 5, 4, Number(3024, 2) + Number(4032, 2))));
  EXPECT_THAT(ReadImageHeader(jpeg.replace(frame + 5, 4, Number(6144, 2) + Number(8192, 2))),
              FailsWith("MiB to decode, but the limit is 80 MiB"));
}

TEST(ImagesTest, OtherKindsOfFileAreRefused) {
  for (const std::string& file : {""s, "GIF89a"s, "RIFF....WEBP"s, "BM"s}) {
    EXPECT_THAT(ReadImageHeader(file), FailsWith("neither a PNG nor a JPEG"));
  }
  std::string jpeg = Sample("rotated.jpg");
  jpeg[jpeg.find("\xFF\xC0") + 4] = 12;
  EXPECT_THAT(Decode(jpeg), FailsWith("precision 12"));
}

TEST(ImagesTest, AFileThatIsCutShortIsRefused) {
  for (const char* name : {"grey.png", "rotated.jpg", "progressive.jpg"}) {
    const std::string file = Sample(name);
    EXPECT_OK(Decode(file + "what follows the end does not matter"));
    for (size_t length = 8; length < file.size(); length += 7) {
      ASSERT_THAT(Decode(file.substr(0, length)), FailsWith("cut short")) << length;
    }
  }
  const std::string jpeg = Sample("rotated.jpg");
  EXPECT_THAT(Decode(jpeg.substr(0, jpeg.size() - 99) + "\xFF\xD9"), FailsWith("premature end"));
}

TEST(ImagesTest, FilesThatWouldHarmTheDecoderAreRefused) {
  std::string jpeg = Sample("progressive.jpg");
  const std::string table = "\x10"s + std::string(16, 17) + std::string(size_t{16} * 17, 1);
  EXPECT_THAT(Decode(WithSegment(jpeg, '\xC4', table)), FailsWith("Bogus Huffman table"));
  const size_t first = jpeg.find("\xFF\xDA");
  const std::string scan = jpeg.substr(first, jpeg.find("\xFF\xC4", first) - first);
  for (int i = 0; i < 64; ++i) jpeg.insert(first, scan);
  EXPECT_THAT(Decode(jpeg), FailsWith("more than 64 scans"));

  const std::string large = Png({1500, 1500}, std::string(size_t{1500} * 1500, 0));
  EXPECT_THAT(Decode(Claiming(large, 1501, 1500)), FailsWith("cannot be decoded"));
}

std::string Without(std::string jpeg, const char* marker) {
  for (size_t at = 0; (at = jpeg.find(marker, at)) != std::string::npos;) jpeg[++at] = '\xFE';
  return jpeg;  // Those segments are comments now.
}

TEST(ImagesTest, HarmlessFlawsOfAJpegFileChangeNoPixel) {
  for (const char* name : {"rotated.jpg", "progressive.jpg"}) {
    std::string file = Sample(name);
    const std::string pixels = Decode(file).value();
    EXPECT_EQ(Decode(file.insert(file.find("\xFF\xDA"), "\0\0stray"s)).value(), pixels) << name;
    EXPECT_THAT(Decode(Without(file, "\xFF\xDB")), FailsWith("Quantization table")) << name;
  }
  // A frame of a video leaves out the standard Huffman tables.
  EXPECT_EQ(Decode(Without(Jpeg({1, 2}, "a"), "\xFF\xC4")).value(), Grey("aa"));
}

TEST(ImagesTest, InksBecomeColours) {
  EXPECT_EQ(Decode(Jpeg({1, 1}, "\xFF\x80\0\x80"s)).value(), "\x80\x40\0"s);
}

TEST(ImagesTest, ManySegmentsAndChunksTakeLinearTime) {
  std::string segments;
  std::string chunks;
  for (int i = 0; i < 500'000; ++i) {
    segments += "\xFF\xE1\0\2"s;
    chunks += "\0\0\0\4zTXtk\0\0?...."s;
  }
  const std::clock_t start = std::clock();
  EXPECT_EQ(Decode(Jpeg({1, 1}, "a").insert(2, segments)).value(), Grey("a"));
  EXPECT_EQ(Decode(Png({1, 1}, "a").insert(kPngHeaderEnd, chunks)).value(), Grey("a"));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC);
}

int64_t HeapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

TEST(ImagesTest, LargeImagesAreDecodedInLittleMemory) {
  constexpr Extent kExtent = {3200, 4096};  // Two bands, if it is interlaced.
  const auto level = [](int y) { return static_cast<char>(y % 251); };
  std::string levels;
  for (int y = 0; y < kExtent.height; ++y) levels.append(kExtent.width, level(y));
  for (const std::string& file :
       {Png(kExtent, levels), Png(kExtent, levels, true), Jpeg(kExtent, "a")}) {
    const ImageHeader header = ReadImageHeader(file).value();
    const ImageFormat* format = FindFormat(file).value();
    const int64_t most_bytes = HeapBytes() + header.buffer_bytes + kMib;
    int y = 0;
    EXPECT_OK(format->decode(file, header, [&](std::span<const uint8_t> row) {
      const auto expected = static_cast<uint8_t>(format == &kPng ? level(y) : 'a');
      ++y;
      ASSERT_EQ(std::ranges::count(row, expected), 3 * kExtent.width);
      ASSERT_LT(HeapBytes(), most_bytes);
    }));
    EXPECT_EQ(y, kExtent.height);
  }
}

TEST(ImagesTest, TheGridIsTheNearestWithinTheLimit) {
  EXPECT_EQ(TokensFor({1080, 1920}, 32, 2048), (Extent{34, 60}));
  EXPECT_EQ(TokensFor({3000, 4000}, 32, 2048), (Extent{39, 52}));
  EXPECT_EQ(TokensFor({336, 368}, 32, 2048), (Extent{10, 12})) << "halves go to the even number";
  EXPECT_EQ(TokensFor({1, 1}, 32, 2048), (Extent{8, 8}));
  for (const int most : {1, 5, 64, 70, 2048}) {
    for (const Extent pixels : {Extent{1, 200}, {8000, 40}, {33, 47}, {6144, 8192}}) {
      const Extent tokens = TokensFor(pixels, 32, most);
      EXPECT_TRUE(tokens.height >= 1 && tokens.width >= 1 && tokens.area() <= most)
          << pixels.width << " wide, within " << most;
    }
  }
}

std::shared_ptr<const Image> Read(ImageStore& store, const std::string& file) {
  return store.Read(file, ReadImageHeader(file).value()).value();
}

TEST(ImageStoreTest, AKeyBelongsToThePixels) {
  ImageStore store(1, 64);
  const std::string levels(64, 'a');
  const int32_t key = Read(store, Png({8, 8}, levels))->key;
  EXPECT_LT(key, 0);
  EXPECT_EQ(Read(store, Png({8, 8}, Grey(levels)))->key, key);
  EXPECT_NE(Read(store, Png({8, 8}, levels.substr(1) + "b"))->key, key);
  EXPECT_NE(Read(store, Png({4, 16}, levels))->key, key);
}

TEST(ImageStoreTest, HeldImagesAreSharedAndBounded) {
  ImageStore store(1, 64, int64_t{2} * 64 * 3);
  const auto first = Read(store, Png({1, 1}, "a"));
  auto second = Read(store, Png({1, 1}, "b"));
  EXPECT_EQ(Read(store, Png({1, 1}, "a")), first);
  const std::string third = Png({1, 1}, "c");
  EXPECT_TRUE(absl::IsResourceExhausted(store.Read(third, *ReadImageHeader(third)).status()));
  second.reset();
  EXPECT_EQ(Read(store, third)->pixels, std::string(size_t{64} * 3, 'c'));
}

}  // namespace
}  // namespace yoke::testing
