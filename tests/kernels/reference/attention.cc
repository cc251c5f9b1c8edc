#include <algorithm>
#include <cmath>

#include "tests/kernels/reference/reference_ops.h"

namespace yoke::testing {
namespace {

// Keys and values are float16, and tensor cores round queries and probabilities likewise.
constexpr double kHalfVariance = kFloat16Rounding * kFloat16Rounding / 3;

double Square(double x) { return x * x; }

Row HeadOf(const Attention& a, std::span<const float> qkv, size_t head) {
  return Exactly(qkv.subspan(head * a.head_dim, a.head_dim), a.head_dim)[0];
}

Row NormAndRotate(const Attention& a, Row head, const float* norm, int position) {
  if (norm != nullptr) head = RmsNorm({head}, {norm, head.size()}, a.epsilon)[0];
  const size_t pairs = head.size() / 2;
  for (size_t i = 0; i < pairs; ++i) {
    Estimate& x = head[a.pairs == RopePairs::kAdjacent ? 2 * i : i];
    Estimate& y = head[a.pairs == RopePairs::kAdjacent ? 2 * i + 1 : i + pairs];
    const double angle = static_cast<double>(position) * a.frequencies[i];
    const double turned_x = x.value * std::cos(angle) - y.value * std::sin(angle);
    const double turned_y = x.value * std::sin(angle) + y.value * std::cos(angle);
    const double angle_variance = Square(kFloat32Rounding * angle);
    x = {turned_x, kHalfVariance * Square(turned_x) + angle_variance * Square(turned_y)};
    y = {turned_y, kHalfVariance * Square(turned_y) + angle_variance * Square(turned_x)};
  }
  return head;
}

// The probability of each position, with the variance of its score.
Row Probabilities(const Row& query, const Table& keys, size_t first, double scale) {
  Row scores;
  double largest = -HUGE_VAL;
  for (const Row& key : keys) {
    Estimate score;
    for (size_t i = 0; i < query.size(); ++i) {
      const Estimate& k = key[first + i];
      score.value += scale * query[i].value * k.value;
      score.variance += Square(scale) *
                        (query[i].variance * Square(k.value) + k.variance * Square(query[i].value));
    }
    largest = std::max(largest, score.value);
    scores.push_back(score);
  }
  double total = 0;
  for (Estimate& score : scores) total += score.value = std::exp(score.value - largest);
  for (Estimate& score : scores) score.value /= total;
  return scores;
}

void AddRoundingTo8Bits(Row& row) {
  for (size_t first = 0; first < row.size(); first += kKvGroupValues) {
    const std::span<Estimate> group = std::span(row).subspan(first, kKvGroupValues);
    double largest = 0;
    for (const Estimate& x : group) largest = std::max(largest, std::abs(x.value));
    for (Estimate& x : group) x.variance += Square(largest / 127) / 12;
  }
}

}  // namespace

void ReferenceSequence::Append(const Attention& a, std::span<const float> qkv, KvType type) {
  Row keys;
  Row values;
  for (int head = a.heads; head < a.heads + a.kv_heads; ++head) {
    const Row key = NormAndRotate(a, HeadOf(a, qkv, head), a.key_norm, length());
    const Row value = HeadOf(a, qkv, head + a.kv_heads);
    keys.insert(keys.end(), key.begin(), key.end());
    values.insert(values.end(), value.begin(), value.end());
  }
  if (type == KvType::kInt8) {
    AddRoundingTo8Bits(keys);
    AddRoundingTo8Bits(values);
  }
  keys_.push_back(keys);
  values_.push_back(values);
}

Row ReferenceSequence::Attend(const Attention& a, std::span<const float> qkv) const {
  Row out;
  for (int head = 0; head < a.heads; ++head) {
    const size_t kv_head = (head + a.first_in_group) / a.group_size;
    const size_t first = kv_head * a.head_dim;
    const Row query = NormAndRotate(a, HeadOf(a, qkv, head), a.query_norm, length() - 1);
    const Row p = Probabilities(query, keys_, first, a.scale);
    Row result(a.head_dim);
    for (size_t t = 0; t < p.size(); ++t) {
      for (size_t i = 0; i < result.size(); ++i) {
        result[i].value += p[t].value * values_[t][first + i].value;
      }
    }
    for (size_t t = 0; t < p.size(); ++t) {
      for (size_t i = 0; i < result.size(); ++i) {
        const double value = values_[t][first + i].value;
        // The last term is float16's fixed step near zero.
        result[i].variance +=
            Square(p[t].value) *
            (p[t].variance * Square(value - result[i].value) + 2 * kHalfVariance * Square(value) +
             values_[t][first + i].variance + 0x1p-50);
      }
    }
    out.insert(out.end(), result.begin(), result.end());
  }
  return out;
}

}  // namespace yoke::testing
