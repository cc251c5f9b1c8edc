#include "kernels/cpu/attention/kv_page.h"

#include "kernels/kv_codes.h"

namespace yoke::cpu {

KvPage::KvPage(const KvLayer& kv, int head_dim, int slot, int page, int kv_head)
    : type_(kv.type), width_(head_dim) {
  const int64_t index = kv.page_table[int64_t{slot} * kv.slot_stride + page];
  const int64_t table_bytes = KvBytes(type_, kPageTokens, head_dim);
  keys_ = kv.base + index * kv.page_stride_bytes + 2 * table_bytes * kv_head;
  values_ = keys_ + table_bytes;
}

KvPage::Codes KvPage::CodesAt(std::byte* table) const {
  return {reinterpret_cast<int8_t*>(table),
          reinterpret_cast<uint16_t*>(table + kPageTokens * width_)};
}

void KvPage::Store(const Kernels& kernels, int token, const float* key, const float* value) const {
  if (type_ == KvType::kF16) {
    uint16_t halves[kMaxHeadDim];
    kernels.to_halves(key, static_cast<int>(width_), halves);
    auto* keys = reinterpret_cast<uint16_t*>(keys_);
    for (ptrdiff_t i = 0; i < width_; ++i) keys[i * kPageTokens + token] = halves[i];
    kernels.to_halves(value, static_cast<int>(width_),
                      reinterpret_cast<uint16_t*>(values_) + token * width_);
    return;
  }
  const Codes keys = CodesAt(keys_);
  const Codes values = CodesAt(values_);
  for (ptrdiff_t first = 0; first < width_; first += kKvGroupValues) {
    const KvCoder of_key = KvCoder::For(key + first);
    const KvCoder of_value = KvCoder::For(value + first);
    keys.scales[first / kKvGroupValues * kPageTokens + token] = of_key.scale();
    values.scales[(token * width_ + first) / kKvGroupValues] = of_value.scale();
    for (ptrdiff_t i = first; i < first + kKvGroupValues; ++i) {
      keys.codes[i * kPageTokens + token] = of_key.Code(key[i]);
      values.codes[token * width_ + i] = of_value.Code(value[i]);
    }
  }
}

const uint16_t* KvPage::Read(const Kernels& kernels, Halves& room) const {
  if (type_ == KvType::kF16) return data();
  const ptrdiff_t count = kPageTokens * width_;
  const auto expand = [&](const Codes& table, uint16_t* out, const auto& scale_of) {
    float scales[kPageTokens * kMaxHeadDim / kKvGroupValues];
    kernels.from_halves(table.scales, static_cast<int>(count / kKvGroupValues), scales);
    for (ptrdiff_t first = 0; first < count; first += kKvGroupValues) {
      float group[kKvGroupValues];
      for (ptrdiff_t i = 0; i < kKvGroupValues; ++i) {
        group[i] = static_cast<float>(table.codes[first + i]) * scales[scale_of(first, i)];
      }
      kernels.to_halves(group, kKvGroupValues, out + first);
    }
  };
  expand(CodesAt(keys_), room.values, [](ptrdiff_t first, ptrdiff_t i) {
    return first / kPageTokens / kKvGroupValues * kPageTokens + first % kPageTokens + i;
  });
  expand(CodesAt(values_), room.values + count,
         [](ptrdiff_t first, ptrdiff_t /*i*/) { return first / kKvGroupValues; });
  return room.values;
}

}  // namespace yoke::cpu
