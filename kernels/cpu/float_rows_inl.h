// Vector loops over one row. kernels.cc includes this once for each instruction set, and kernels.h
// has the contracts.

namespace yoke::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
constexpr FloatTag kFloats;
constexpr ptrdiff_t kLanes = hn::MaxLanes(kFloats);

template <class T>
HWY_INLINE Floats LoadFloats(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(kFloats, from);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    // E4M3 codes, by the method of formats::ShrunkHalves. The shift leaves the sign in the top bit
    // of the exponent too. There the XOR clears it, but sets it for NaN, whose sum carries into it.
    const hn::Rebind<int16_t, FloatTag> shorts;
    const auto shifted =
        hn::ShiftLeft<7>(hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<T, FloatTag>(), from)));
    const auto halves = shifted ^ ((shifted + hn::Set(shorts, 0x80)) & hn::Set(shorts, 0x4000));
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), halves)) *
           hn::Set(kFloats, formats::kE4m3Shrinking);
  } else {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, FloatTag>(), from));
  }
}

HWY_INLINE float SumLanes(Floats v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

// Keeps NaNs, and gives zero instead of subnormal results, which are slow to compute with.
HWY_INLINE Floats Exp(Floats x) {
  const Floats floor = hn::Set(kFloats, -70);
  const Floats power = hn::IfThenZeroElse(hn::Lt(x, floor), hn::Exp(kFloats, hn::Max(x, floor)));
  return hn::IfThenElse(hn::Eq(x, x), power, x);
}

void RmsNorm(const float* in, const float* weights, float epsilon, int count, float* out) {
  Floats squares = hn::Zero(kFloats);
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    squares = hn::MulAdd(LoadFloats(in + i), LoadFloats(in + i), squares);
  }
  const float mean = SumLanes(squares) / static_cast<float>(count);
  const Floats factor = hn::Set(kFloats, 1 / std::sqrt(mean + epsilon));
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    const Floats normed = LoadFloats(in + i) * factor;
    hn::StoreU(weights != nullptr ? normed * LoadFloats(weights + i) : normed, kFloats, out + i);
  }
}

float Dot(const float* a, const float* b, int count) {
  Floats even = hn::Zero(kFloats);
  Floats odd = even;
  for (ptrdiff_t i = 0; i < count; i += 2 * kLanes) {
    even = hn::MulAdd(LoadFloats(a + i), LoadFloats(b + i), even);
    odd = hn::MulAdd(LoadFloats(a + i + kLanes), LoadFloats(b + i + kLanes), odd);
  }
  return SumLanes(even + odd);
}

void AddScaled(const float* in, float factor, int count, float* sum) {
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::MulAdd(LoadFloats(in + i), hn::Set(kFloats, factor), LoadFloats(sum + i)),
               kFloats, sum + i);
  }
}

void FromHalves(const uint16_t* in, int count, float* out) {
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    hn::StoreU(LoadFloats(reinterpret_cast<const hwy::float16_t*>(in + i)), kFloats, out + i);
  }
}

// Compares as integers, among which a NaN is the largest and so reaches the result.
HWY_INLINE float LargestMagnitude(const float* group) {
  const hn::RebindToSigned<FloatTag> integers;
  auto largest = hn::Zero(integers);
  for (ptrdiff_t i = 0; i < kGroupWeights; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(LoadFloats(group + i))));
  }
  return hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(integers, largest)));
}

HWY_INLINE void QuantiseGroup(const float* in, int group, InputSpan& span) {
  const hn::Rebind<int8_t, FloatTag> bytes;
  const float largest = LargestMagnitude(in);
  const Floats factor = hn::Set(kFloats, largest > 1e-30F ? 127 / largest : 0);
  for (int half = 0; half < 2; ++half, in += 16) {
    int8_t codes[16];
    Floats sum = hn::Zero(kFloats);
    for (ptrdiff_t i = 0; i < 16; i += kLanes) {
      const auto rounded = hn::NearestInt(LoadFloats(in + i) * factor);
      hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, codes + i);
      sum += hn::ConvertTo(kFloats, rounded);
    }
    const int lane = LaneOf(group, half);
    for (ptrdiff_t i = 0; i < 4; ++i) memcpy(&span.codes[i][lane], codes + 4 * i, 4);
    span.scales[lane] = largest / 127;
    span.sums[lane] = SumLanes(sum);
  }
}

void Quantise(const float* in, int count, InputSpan* out) {
  if (count % kSpanWeights != 0) out[count / kSpanWeights] = {};
  for (int i = 0; i < count; i += kGroupWeights) {
    QuantiseGroup(in + i, i % kSpanWeights / kGroupWeights, out[i / kSpanWeights]);
  }
}

void ToHalves(const float* in, int count, uint16_t* out) {
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    Floats x = LoadFloats(in + i);
    if constexpr (kLanes < 8) {
      // Without F16C, Highway truncates. Veltkamp's split rounds to 11 bits beforehand.
      const Floats spread = x * hn::Set(kFloats, 0x1p13F + 1);
      x = spread - (spread - x);
    }
    hn::StoreU(hn::DemoteTo(halves, x), halves, reinterpret_cast<hwy::float16_t*>(out + i));
  }
}

void Gate(const float* gate, const float* up, int count, float* out) {
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    const Floats x = LoadFloats(gate + i);
    const Floats power = Exp(hn::Min(hn::Neg(x), hn::Set(kFloats, 70)));
    hn::StoreU(x / (hn::Set(kFloats, 1) + power) * LoadFloats(up + i), kFloats, out + i);
  }
}

float SumExp(const float* in, int count, float max, float factor, float* out) {
  // Partial sums stay short, so that small terms are not lost beside large ones.
  constexpr ptrdiff_t kBlock = 16 * kLanes;
  double total = 0;
  ptrdiff_t i = 0;
  while (i + kBlock <= count) {
    Floats sum = hn::Zero(kFloats);
    for (const ptrdiff_t end = i + kBlock; i < end; i += kLanes) {
      const Floats term =
          Exp((LoadFloats(in + i) - hn::Set(kFloats, max)) * hn::Set(kFloats, factor));
      if (out != nullptr) hn::StoreU(term, kFloats, out + i);
      sum += term;
    }
    total += SumLanes(sum);
  }
  for (; i < count; ++i) {
    const float term = hn::GetLane(Exp(hn::Set(kFloats, (in[i] - max) * factor)));
    if (out != nullptr) out[i] = term;
    total += term;
  }
  return static_cast<float>(total);
}

}  // namespace
}  // namespace yoke::cpu::HWY_NAMESPACE
