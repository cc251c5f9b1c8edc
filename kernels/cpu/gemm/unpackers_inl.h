// Vector unpackers for the formats without a codebook, whose layouts kernels/formats describes.
// Compiled once for each instruction set, as part of quantised_inl.h.
//
// Unpack(span, part) takes 256 weights in the file's layout, and fills one vector's worth of lanes.
#pragma once

namespace yoke::cpu::YOKE_TARGET {
namespace {

struct Weights {
  Words codes[4];
  Floats scales;
  Floats offsets;
};

// For each lane: its half of the span, its group, its half of that group, and its place in order.
HWY_INLINE Words SpanHalf(int part) { return Lanes(part) >> 3; }
HWY_INLINE Words Group(int part) { return SpanHalf(part) * 4 + (Lanes(part) & 3); }
HWY_INLINE Words GroupHalf(int part) { return Lanes(part) >> 2 & 1; }
HWY_INLINE Words Sixteen(int part) { return Group(part) * 2 + GroupHalf(part); }

// Turns vectors that each hold one group of each half span, in order, into the span's lanes.
HWY_INLINE void Transpose(Words (&codes)[4]) {
  Words low01, high01, low23, high23;
  Interleave32(codes[0], codes[1], low01, high01);
  Interleave32(codes[2], codes[3], low23, high23);
  Interleave64(low01, low23, codes[0], codes[1]);
  Interleave64(high01, high23, codes[2], codes[3]);
}

// Gives each lane the two words of its group, where a half span's eight words lie in two runs of
// 16 bytes, `gap` apart.
HWY_INLINE void LoadWordPairs(const uint8_t* bytes, ptrdiff_t gap, int part, Words& first,
                              Words& second) {
  Words even, odd;
  Interleave32(Load16(bytes, 2 * gap, part), Load16(bytes + gap, 2 * gap, part), even, odd);
  Interleave32(even, odd, first, second);
}

// Likewise, but only the word of the lane's half.
HWY_INLINE Words LoadLaneWords(const uint8_t* bytes, ptrdiff_t gap, int part) {
  Words first, second;
  LoadWordPairs(bytes, gap, part, first, second);
  return GroupHalf(part) == 0 ? first : second;
}

using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));

// All ones in each byte that is zero.
HWY_INLINE Words ZeroBytes(Words words) {
  return reinterpret_cast<Words>(reinterpret_cast<Bytes>(words) == 0);
}

// Gives each lane one byte of `table`, which Load16 has filled.
HWY_INLINE Words PickByte(Words table, Words index) { return LookUp(table, index | 0x80808000U); }

HWY_INLINE Words ShiftLeftBy(Words words, int bits) {
  return bits >= 0 ? words << bits : words >> -bits;
}

HWY_INLINE Floats BroadcastHalf(const uint8_t* bytes) { return WidenHalves(BroadcastShort(bytes)); }

// Group i of each half span, where every group is 16 bytes of nibbles and they lie `stride` apart.
HWY_INLINE Words LoadNibbles(const uint8_t* bytes, ptrdiff_t stride, int i, int part) {
  return Load16(bytes + i * stride, 4 * stride, part) >> GroupHalf(part) * 4 & 0x0F0F0F0FU;
}

HWY_INLINE void LookUpNibbles(const std::array<int8_t, 16>& values, const uint8_t* bytes,
                              ptrdiff_t stride, int part, Words (&codes)[4]) {
  const Words table = Load16(reinterpret_cast<const uint8_t*>(values.data()), 0, part);
  YOKE_CPU_UNROLL
  for (int i = 0; i < 4; ++i) codes[i] = LookUp(table, LoadNibbles(bytes, stride, i, part));
}

template <WeightType kFormatType, Codes kFormatCodes>
struct Unpacker {
  static constexpr WeightType kType = kFormatType;
  static constexpr Codes kCodes = kFormatCodes;
  static constexpr ptrdiff_t kBlock = FormatOf(kType).block_bytes;
  static constexpr int kBytes = WeightBytes(kType, kSpanWeights);
  // An unpacker may replace this with what its Prepare(span, prepared) works out for a whole span.
  // That runs ahead of Unpack, which then takes the result as its second argument.
  struct Prepared {};
};

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <WeightType kType, int kBits, bool kHasMin>
struct NibbleUnpacker : Unpacker<kType, Codes::kFiveBits> {
  static HWY_INLINE Weights Unpack(const uint8_t* span, int part) {
    constexpr ptrdiff_t kStride = NibbleUnpacker::kBlock;
    Weights w;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      w.codes[i] = LoadNibbles(span + kStride - 16, kStride, i, part);
      if constexpr (kBits == 5) {
        // Each byte picks the byte with its bit, and isolates the bit.
        const Words lane = Lanes(part) & 7;
        const Words fifths = Load16(span + i * kStride + kStride - 20, 4 * kStride, part);
        const Words bits = LookUp(fifths, (lane >> 1) * 0x01010101U) & (Words{} + 0x08040201U)
                                                                           << (lane & 1) * 4;
        w.codes[i] |= ~ZeroBytes(bits) & 0x10101010U;
      }
    }
    w.scales = WidenHalves(GatherShorts(span, kStride, part));
    constexpr float kMiddle = 1 << (kBits - 1);
    w.offsets = kHasMin ? WidenHalves(GatherShorts(span + 2, kStride, part)) : w.scales * -kMiddle;
    Transpose(w.codes);
    return w;
  }
};

struct Q2_0Unpacker : Unpacker<WeightType::kQ2_0, Codes::kFiveBits> {
  static HWY_INLINE Weights Unpack(const uint8_t* span, int part) {
    Weights w;
    const Words pairs = LoadLaneWords(span + 2, kBlock, part);
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      Words four = pairs >> 8 * i & 0xFF;
      four |= four << 12;
      w.codes[i] = (four | four << 6) & 0x03030303U;
    }
    // A block has two groups, so only the even ones find a scale here, and the odd ones copy it.
    const auto found = reinterpret_cast<Words>(WidenHalves(GatherShorts(span, kBlock / 2, part)));
    w.scales =
        reinterpret_cast<Floats>(LookUp(found, 0x03020100U + (Lanes(part) & 2) * 0x04040404U));
    w.offsets = -w.scales;
    return w;
  }
};

struct Q8_0Unpacker : Unpacker<WeightType::kQ8_0, Codes::kSigned> {
  static HWY_INLINE Weights Unpack(const uint8_t* span, int part) {
    Weights w = {};
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) w.codes[i] = Load32(span + 2 + i * kBlock, 4 * kBlock, part);
    w.scales = WidenHalves(GatherShorts(span, kBlock, part));
    Transpose(w.codes);
    return w;
  }
};

struct Q2_KUnpacker : Unpacker<WeightType::kQ2_K, Codes::kFiveBits> {
  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w;
    const Words pairs = Load32(block + 16, 32, part);
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) w.codes[i] = pairs >> 2 * i & 0x03030303U;
    const Words levels = PickByte(Load16(block, 0, part), Sixteen(part));
    w.scales = ToFloats(levels & 15) * BroadcastHalf(block + 80);
    w.offsets = ToFloats(levels >> 4) * -BroadcastHalf(block + 82);
    Transpose(w.codes);
    return w;
  }
};

struct Q3_KUnpacker : Unpacker<WeightType::kQ3_K, Codes::kFiveBits> {
  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w;
    const Words pairs = Load32(block + 32, 32, part);
    const Words thirds = Load32(block, 0, part) >> SpanHalf(part) * 4;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      w.codes[i] = (pairs >> 2 * i & 0x03030303U) | (ShiftLeftBy(thirds, 2 - i) & 0x04040404U);
    }
    const Words tail = Load16(block + kBlock - 16, 0, part);  // The scales start at its byte 2.
    const Words n = Sixteen(part);
    const Words low = PickByte(tail, 2 + (n & 7)) >> (n >> 3) * 4 & 15;
    const Words high = PickByte(tail, 10 + (n & 3)) >> (n >> 2) * 2 & 3;
    w.scales = ToFloats((low | high << 4) - 32) * BroadcastHalf(block + 108);
    w.offsets = w.scales * -4.0F;
    Transpose(w.codes);
    return w;
  }
};

// Q4_K and Q5_K.
template <WeightType kType, int kBits>
struct NibbleKUnpacker : Unpacker<kType, Codes::kFiveBits> {
  // Turns the block's first 16 bytes into 8 scales and then 8 mins, a word of four at a time.
  static HWY_INLINE Words SixBitLevels(const uint8_t* block) {
    const Words head = Load16(block, 0, 0);
    const Words is_late = Lanes(0) & 1;  // Groups 4 to 7, whose bits lie in two places.
    const Words is_min = Lanes(0) >> 1 & 1;
    const Words early_bytes = 0x07060504U + is_min * 0x04040404U;
    const Words low_bytes = early_bytes + is_late * (0x0F0E0D0CU - early_bytes);
    const Words late_mask = is_late * 0x30303030U;
    const Words low = LookUp(head, low_bytes) >> (is_late & is_min) * 4;
    return (low & (0x3F3F3F3FU ^ late_mask)) | (LookUp(head, early_bytes) >> 2 & late_mask);
  }

  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w;
    const uint8_t* nibbles = block + NibbleKUnpacker::kBlock - 128;
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      w.codes[i] = Load32(nibbles + (i < 2 ? 0 : 32), 64, part) >> i % 2 * 4 & 0x0F0F0F0FU;
      if constexpr (kBits == 5) {
        const Words fifths = Load32(block + 16, 0, part) >> SpanHalf(part) * 4;
        w.codes[i] |= fifths << (4 - i) & 0x10101010U;
      }
    }
    const Words levels = SixBitLevels(block);
    w.scales = ToFloats(PickByte(levels, Group(part))) * BroadcastHalf(block);
    w.offsets = ToFloats(PickByte(levels, Group(part) + 8)) * -BroadcastHalf(block + 2);
    Transpose(w.codes);
    return w;
  }
};

struct Q6_KUnpacker : Unpacker<WeightType::kQ6_K, Codes::kSixBits> {
  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w;
    const Words pairs = Load32(block + 128, 32, part);
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Words nibbles = Load32(block + (i % 2 == 0 ? 0 : 32), 64, part) >> i / 2 * 4;
      w.codes[i] = (nibbles & 0x0F0F0F0FU) | (ShiftLeftBy(pairs, 4 - 2 * i) & 0x30303030U);
    }
    // A signed scale goes to the top of its lane, where it counts 2^24 times.
    const Words levels = LookUp(Load16(block + 192, 0, part), Sixteen(part) << 24 | 0x808080U);
    w.scales = ToFloats(levels) * (BroadcastHalf(block + 208) * 0x1p-24F);
    w.offsets = w.scales * -32.0F;
    Transpose(w.codes);
    return w;
  }
};

struct IQ4_NLUnpacker : Unpacker<WeightType::kIQ4_NL, Codes::kSigned> {
  static HWY_INLINE Weights Unpack(const uint8_t* span, int part) {
    Weights w = {};
    LookUpNibbles(formats::kIq4Values, span + 2, kBlock, part, w.codes);
    w.scales = WidenHalves(GatherShorts(span, kBlock, part));
    Transpose(w.codes);
    return w;
  }
};

struct IQ4_XSUnpacker : Unpacker<WeightType::kIQ4_XS, Codes::kSigned> {
  static HWY_INLINE Weights Unpack(const uint8_t* block, int part) {
    Weights w = {};
    LookUpNibbles(formats::kIq4Values, block + 8, 16, part, w.codes);
    const Words low = (Words{} + formats::ReadWord(block + 4)) >> Group(part) * 4 & 15;
    const Words high = (Words{} + formats::ReadWord(block)) >> (12 + Group(part) * 2) & 48;
    w.scales = ToFloats((low | high) - 32) * BroadcastHalf(block);
    Transpose(w.codes);
    return w;
  }
};

struct MXFP4Unpacker : Unpacker<WeightType::kMXFP4, Codes::kFiveBits> {
  static HWY_INLINE Weights Unpack(const uint8_t* span, int part) {
    Weights w;
    LookUpNibbles(formats::kFp4Codes, span + 1, kBlock, part, w.codes);
    // The smallest scale, 2^-128, becomes zero.
    const Words exponents = WidenShorts(GatherShorts(span, kBlock, part)) & 0xFF;
    w.scales = reinterpret_cast<Floats>(exponents << 23) * 0.5F;
    w.offsets = w.scales * static_cast<float>(-formats::kFp4Zero);
    Transpose(w.codes);
    return w;
  }
};

struct NVFP4Unpacker : Unpacker<WeightType::kNVFP4, Codes::kFiveBits> {
  // The two words of each lane's half, for the two groups of one block of each half span.
  static HWY_INLINE Words LoadBlock(const uint8_t* block, int part) {
    Words first, second;
    Interleave32(Load16(block + 4, 2 * kBlock, part), Load16(block + 20, 2 * kBlock, part), first,
                 second);
    return GroupHalf(part) == 0 ? first : second;
  }

  static HWY_INLINE Floats LoadScales(const uint8_t* span, int part) {
    Words scales, unused;
    Interleave32(Load16(span, 2 * kBlock, part), Load16(span + kBlock, 2 * kBlock, part), scales,
                 unused);
    Words codes = PickByte(scales, Sixteen(part) & 7);
    codes = codes == formats::NVFP4::kNanScale ? Words{} : codes & 0x7F;
    // Both are halved, since the table's values are doubled.
    const auto normal = reinterpret_cast<Floats>((codes << 20) + ((127U - 7 - 1) << 23));
    return codes >> 3 == 0 ? ToFloats(codes) * 0x1p-10F : normal;
  }

  static HWY_INLINE Weights Unpack(const uint8_t* span, int part) {
    Weights w;
    Words words[2];
    Interleave64(LoadBlock(span, part), LoadBlock(span + kBlock, part), words[0], words[1]);
    const Words table =
        Load16(reinterpret_cast<const uint8_t*>(formats::kFp4Codes.data()), 0, part);
    YOKE_CPU_UNROLL
    for (int i = 0; i < 4; ++i) w.codes[i] = LookUp(table, words[i % 2] >> i / 2 * 4 & 0x0F0F0F0FU);
    w.scales = LoadScales(span, part);
    w.offsets = w.scales * static_cast<float>(-formats::kFp4Zero);
    return w;
  }
};

}  // namespace
}  // namespace yoke::cpu::YOKE_TARGET
