#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "tests/kernels/reference/reference_ops.h"

namespace yoke::testing {
namespace {

double Square(double x) { return x * x; }

// Adds the error that a product makes in taking `input`, or that has the same effect.
Row AsOperand(Row input, bool quantised, double rounding) {
  // Input and weight are rounded once each, and float32 rounds each partial sum.
  const double relative =
      (2 * Square(rounding) + static_cast<double>(input.size()) * Square(kFloat32Rounding)) / 3;
  for (size_t first = 0; first < input.size(); first += kGroupWeights) {
    const std::span group(&input[first], kGroupWeights);
    double largest = 0;
    for (const Estimate& x : group) largest = std::max(largest, std::abs(x.value));
    for (Estimate& x : group) {
      x.variance += relative * Square(x.value) + (quantised ? Square(largest / 127) / 12 : 0);
    }
  }
  return input;
}

Estimate Dot(const std::vector<float>& weights, const Row& input) {
  Estimate sums[2];
  for (size_t i = 0; i < input.size(); i += 2) {
    for (size_t j = 0; j < 2; ++j) {
      sums[j].value += weights[i + j] * input[i + j].value;
      sums[j].variance += Square(weights[i + j]) * input[i + j].variance;
    }
  }
  return {sums[0].value + sums[1].value, sums[0].variance + sums[1].variance};
}

Estimate Times(Estimate a, Estimate b) {
  return {a.value * b.value,
          a.variance * Square(b.value) + b.variance * Square(a.value) + a.variance * b.variance};
}

Estimate Silu(Estimate x) {
  const double sigmoid = 1 / (1 + std::exp(-x.value));
  const double value = x.value * sigmoid;
  const double slope = sigmoid + value * (1 - sigmoid);
  // The second derivative is at most 1/2, and fast exponentials are good to a few last places.
  return {value, Square(slope) * x.variance + Square(x.variance) / 4 +
                     Square(4 * kFloat32Rounding * value)};
}

// The softmax weight of `expert` among `chosen`.
Estimate WeightOf(const Row& logits, const std::vector<int>& chosen, int expert) {
  double total = 0;
  double variance = 0;
  for (const int other : chosen) {
    total += std::exp(logits[other].value - logits[expert].value);
    variance = std::max(variance, logits[other].variance);
  }
  // The slopes by each logit have squares that sum to at most 2 * (w * (1 - w))^2.
  const double weight = 1 / total;
  return {weight,
          2 * Square(weight * (1 - weight)) * variance + Square(4 * kFloat32Rounding * weight)};
}

}  // namespace

Table Exactly(std::span<const float> values, int width) {
  Table table(values.size() / width);
  for (size_t i = 0; i < values.size(); ++i) table[i / width].push_back({values[i], 0});
  return table;
}

std::string Mismatches(std::span<const float> actual, int stride, const Table& expected) {
  int64_t wrong = 0;
  int64_t count = 0;
  size_t rows[2] = {expected.size(), 0};
  size_t columns[2] = {actual.size(), 0};
  double worst = 0;
  std::string first_text;
  std::string worst_text;
  for (size_t row = 0; row < expected.size(); ++row) {
    for (size_t column = 0; column < expected[row].size(); ++column, ++count) {
      const auto [value, variance] = expected[row][column];
      const float got = actual[row * stride + column];
      const double tolerance =
          kDeviations * std::sqrt(variance) + 2 * kFloat32Rounding * std::abs(value);
      if (std::abs(got - value) <= tolerance) continue;
      const double excess = std::isnan(got) ? INFINITY : std::abs(got - value) / tolerance;
      if (wrong++ == 0 || excess > worst) {
        worst = excess;
        worst_text =
            absl::StrFormat("[%d][%d] is %g, not %g +- %.2g", row, column, got, value, tolerance);
        if (wrong == 1) first_text = worst_text;
      }
      rows[0] = std::min(rows[0], row);
      rows[1] = row;
      columns[0] = std::min(columns[0], column);
      columns[1] = std::max(columns[1], column);
    }
  }
  if (count == 0) return "nothing was compared";
  if (wrong == 0) return "";
  return absl::StrFormat("%d of %d wrong, in rows %d-%d, columns %d-%d; first %s; worst %s", wrong,
                         count, rows[0], rows[1], columns[0], columns[1], first_text, worst_text);
}

Table RmsNorm(const Table& input, std::span<const float> weights, double epsilon) {
  Table out = input;
  for (Row& row : out) {
    double squares = 0;
    for (const Estimate& x : row) squares += Square(x.value);
    const double factor = 1 / std::sqrt(squares / static_cast<double>(row.size()) + epsilon);
    for (size_t i = 0; i < row.size(); ++i) {
      const double value = row[i].value * factor * weights[i];
      row[i] = {value, Square(2 * kFloat32Rounding * value)};
    }
  }
  return out;
}

Table Multiply(const Weights& weights, const Table& input, double rounding) {
  Table operands;
  for (const Row& row : input) operands.push_back(AsOperand(row, !IsFloat(weights.type), rounding));
  Table out(input.size());
  for (int output = 0; output < weights.rows; ++output) {
    const std::vector<float> values = weights.Row(output);
    for (size_t row = 0; row < input.size(); ++row) {
      if (!input[row].empty()) out[row].push_back(Dot(values, operands[row]));
    }
  }
  return out;
}

Table GateUpGemm(const Weights& gate, const Weights& up, const Table& input, double rounding,
                 float limit) {
  Table out = Multiply(gate, input, rounding);
  Table ups = Multiply(up, input, rounding);
  for (size_t row = 0; row < out.size(); ++row) {
    for (size_t i = 0; i < out[row].size(); ++i) {
      out[row][i].value = std::min<double>(out[row][i].value, limit);
      ups[row][i].value = std::clamp<double>(ups[row][i].value, -limit, limit);
      out[row][i] = Times(Silu(out[row][i]), ups[row][i]);
      out[row][i].variance += Square(rounding * out[row][i].value) / 3;  // It is stored.
    }
  }
  return out;
}

Table AddTo(const Table& residual, const Table& output, bool keep, double scale) {
  Table out = output;
  for (size_t row = 0; row < out.size(); ++row) {
    for (size_t i = 0; i < out[row].size(); ++i) {
      const double kept = keep ? residual[row][i].value : 0;
      // Each of a row's experts may be added, and rounded, on its own.
      out[row][i] = {kept + scale * out[row][i].value,
                     Square(scale) * out[row][i].variance +
                         kMaxExpertsPerRow * Square(kFloat32Rounding * kept) / 3};
    }
  }
  return out;
}

std::vector<int> BestExperts(const Row& logits, int count) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return logits[a].value > logits[b].value; });
  order.resize(std::min<size_t>(count, order.size()));
  return order;
}

bool IsNearTie(const Row& logits, int count) {
  if (count >= std::ssize(logits)) return false;
  const std::vector<int> best = BestExperts(logits, count + 1);
  const Estimate in = logits[best[count - 1]];
  const Estimate out = logits[best[count]];
  return in.value - out.value < kDeviations * std::sqrt(in.variance + out.variance);
}

Table RunMoe(const Table& input, const Table& logits, std::span<const Expert> experts,
             int experts_per_row, double rounding) {
  Table out;
  std::vector<std::vector<int>> chosen;
  for (size_t row = 0; row < input.size(); ++row) {
    out.emplace_back(input[row].size());
    chosen.push_back(BestExperts(logits[row], experts_per_row));
  }
  for (int id = 0; id < std::ssize(experts); ++id) {
    const Expert& expert = experts[id];
    Table own(input.size());
    bool used = false;
    for (size_t row = 0; row < input.size(); ++row) {
      if (std::ranges::count(chosen[row], id) == 0) continue;
      own[row] = input[row];
      used = expert.present;
    }
    if (!used) continue;
    own = Multiply(expert.down, GateUpGemm(expert.gate, expert.up, own, rounding), rounding);
    for (size_t row = 0; row < own.size(); ++row) {
      if (own[row].empty()) continue;
      const Estimate weight = WeightOf(logits[row], chosen[row], id);
      for (size_t i = 0; i < own[row].size(); ++i) {
        const Estimate term = Times(weight, own[row][i]);
        out[row][i].value += term.value;
        out[row][i].variance += term.variance + Square(rounding * term.value) / 3;
      }
    }
  }
  return out;
}

}  // namespace yoke::testing
