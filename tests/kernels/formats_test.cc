#include "kernels/formats/formats.h"

#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <vector>

#include "absl/strings/escaping.h"
#include "kernels/formats/dequantise.h"

namespace yoke {
namespace {

TEST(Formats, DecodeTheReferenceBlocksExactly) {
  std::set<WeightType> seen;
  for (const auto& entry : nlohmann::json::parse(std::ifstream("tests/data/blocks.json"))) {
    const std::optional<WeightType> type = WeightTypeFromId(entry["type"].get<uint32_t>());
    if (!type) FAIL() << "unknown type " << entry["name"];
    seen.insert(*type);
    EXPECT_EQ(FormatOf(*type).block_bytes, entry["block_bytes"].get<int>()) << entry["name"];
    const auto expected = entry["values"].get<std::vector<float>>();
    std::string bytes = absl::HexStringToBytes(entry["hex"].get<std::string>());
    std::vector<float> weights(std::max<size_t>(expected.size(), kGroupWeights));
    bytes.resize(WeightBytes(*type, std::ssize(weights)));
    Dequantise(*type, reinterpret_cast<const std::byte*>(bytes.data()), weights);
    weights.resize(expected.size());
    EXPECT_EQ(weights, expected) << entry["name"];
  }
  for (const WeightFormat& format : kWeightFormats) {
    EXPECT_TRUE(IsFloat(format.type) || seen.contains(format.type)) << format.name;
  }
}

TEST(Formats, ConvertEveryFloat16) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const int exponent = static_cast<int>(bits >> 10 & 31);
    const auto fraction = static_cast<float>(bits & 1023);
    float expected = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
    if (exponent == 31) expected = fraction == 0 ? INFINITY : NAN;
    const float actual = formats::HalfToFloat(bits | 0xABCD0000U);
    ASSERT_EQ(std::signbit(actual), bits >= 0x8000) << bits;
    ASSERT_TRUE(std::abs(actual) == expected || (std::isnan(actual) && std::isnan(expected)))
        << bits;
  }
}

TEST(Formats, KeepBothNansOfFp8) {
  const std::byte codes[] = {std::byte{0x7F}, std::byte{0xFF}};
  float weights[2];
  Dequantise(WeightType::kF8_E4M3, codes, weights);
  EXPECT_TRUE(std::isnan(weights[0]) && std::isnan(weights[1]));
}

// The GPU stores only the declared bytes, and picks its arithmetic by the declared form.
template <class Format>
void CheckDeclarations(const uint8_t* block) {
  const auto head = Format::ReadHead(block);
  for (int byte = Format::Head::kBytes; byte < 8; ++byte) {
    EXPECT_EQ(formats::BitField(head.words[0], head.words[1], 8 * byte, 8), 0U);
  }
  for (int group = 0; group < formats::kBlockGroups<Format>; ++group) {
    const auto bits = Format::ReadGroup(block, group);
    EXPECT_EQ(bits.side >> 8 * Format::Group::kSideBytes, 0U);
    if constexpr (!IsFloat(Format::kType)) {
      const formats::Tile tile = Format::Unpack(bits, head, group);
      const auto same = [](const float(&pair)[2]) {
        return std::bit_cast<uint32_t>(pair[0]) == std::bit_cast<uint32_t>(pair[1]);
      };
      EXPECT_TRUE(Format::kForm.split_scale || (same(tile.scale) && same(tile.offset)));
      EXPECT_TRUE(Format::kForm.has_offset || (tile.offset[0] == 0 && tile.offset[1] == 0));
      for (const uint32_t codes : tile.codes) {
        EXPECT_TRUE(Format::kForm.is_signed || (codes & 0x80808080U) == 0);
      }
    }
  }
}

TEST(Formats, KeepToTheirDeclaredSizesAndForms) {
  std::mt19937 random(1);
  for (const WeightFormat& format : kWeightFormats) {
    SCOPED_TRACE(format.name);
    std::vector<uint8_t> block(WeightBytes(format.type, CutWeights(format.type)));
    for (int trial = 0; trial < 50 && !HasFailure(); ++trial) {
      for (uint8_t& byte : block) byte = static_cast<uint8_t>(random());
      WithFormat(format.type,
                 [&]<class Format>(Format) { CheckDeclarations<Format>(block.data()); });
    }
  }
}

}  // namespace
}  // namespace yoke
