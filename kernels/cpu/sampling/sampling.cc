// Sampling in a few passes over the vocabulary, with no sort. Top-k and top-p each keep the best
// tokens, so together they come down to the rank key of the last token kept.
#include <array>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/sampling_math.h"

namespace yoke::cpu {
namespace {

// Calls visit(token) for every value that is not below `bar`, which `visit` may raise. Most blocks
// have no such value, and a loop that the compiler vectorises rules them out.
template <class Visit>
void ForEachReaching(const float* values, int count, const float& bar, const Visit& visit) {
  constexpr int kBlock = 64;
  for (int first = 0; first < count; first += kBlock) {
    const int end = std::min(count, first + kBlock);
    int below = 0;
    for (int token = first; token < end; ++token) below += values[token] < bar;
    if (below == end - first) continue;
    for (int token = first; token < end; ++token) {
      if (!(values[token] < bar)) visit(token);
    }
  }
}

// Samples one row at a time in its own working memory.
class Sampler {
 public:
  Sampler(const Workspace& work, int index, int vocabulary)
      : kernels_(work.kernels), vocabulary_(vocabulary) {
    // Laid out by the limit, so that `counts_` stays in one place, and zeroed, between calls.
    const int room = work.limits.vocabulary;
    keys_ = work.At<uint64_t>(work.layout.samplers + index * work.layout.sampler_bytes);
    counts_ = reinterpret_cast<int32_t*>(keys_ + room);
    penalised_ = reinterpret_cast<float*>(counts_ + room);
    weights_ = penalised_ + room;
    static_assert(sizeof(*keys_) + sizeof(*counts_) + 2 * sizeof(float) == kSamplerTokenBytes);
  }

  // `tokens` is the slot's whole row of the token table.
  SampledToken Sample(const float* logits, const Sampling& sampling, const int32_t* tokens,
                      int position) {
    SampledToken result;
    const int reported = std::clamp(sampling.top_logprobs, 0, kMaxTopLogprobs);
    const std::span<uint64_t> best = Best(logits, std::max(reported, 1));
    std::sort(best.begin(), best.end(), std::greater<>());
    const float max = KeyValue(best[0]);
    const float log_total = std::log(kernels_.sum_exp(logits, vocabulary_, max, 1, nullptr));
    for (int i = 0; i < reported; ++i) {
      const bool exists = i < std::ssize(best);
      result.top_tokens[i] = exists ? KeyIndex(best[i]) : 0;
      result.top_logprobs[i] = exists ? KeyValue(best[i]) - max - log_total : -INFINITY;
    }

    const uint32_t* mask = MaskAt(sampling.masks, position, vocabulary_);
    if (position + 1 < sampling.prompt_length) {
      result.token = std::clamp(tokens[position + 1], 0, vocabulary_ - 1);
    } else if (!std::isfinite(log_total)) {
      result.token = KeyIndex(best[0]);
    } else if (HasPenalties(sampling) || mask != nullptr || sampling.bias_count > 0) {
      ApplyPenalties(logits, sampling, {tokens, tokens + position + 1});
      for (const auto [token, bias] : std::span(sampling.biases, sampling.bias_count)) {
        penalised_[token] += bias;
      }
      for (int token = 0; mask != nullptr && token < vocabulary_; ++token) {
        if (!IsAllowed(mask, token)) penalised_[token] = -INFINITY;
      }
      result.token = Choose(penalised_, Best(penalised_, 1)[0], sampling, position);
    } else {
      result.token = Choose(logits, best[0], sampling, position);
    }
    result.logprob = logits[result.token] - max - log_total;
    return result;
  }

 private:
  // The keys of the `count` best values, the worst of them last. Candidates collect until there are
  // too many; dropping the worst then raises the bar for the rest.
  std::span<uint64_t> Best(const float* values, int count) {
    count = std::min(count, vocabulary_);
    const int64_t capacity = int64_t{2} * count + 64;
    int64_t size = 0;
    const auto drop_worst = [&] {
      std::nth_element(keys_, keys_ + count - 1, keys_ + size, std::greater<>());
      size = count;
    };
    float bar = -INFINITY;
    ForEachReaching(values, vocabulary_, bar, [&](int token) {
      keys_[size++] = RankKey(values[token], token);
      if (size < capacity) return;
      drop_worst();
      bar = KeyValue(keys_[count - 1]);
    });
    drop_worst();
    return {keys_, keys_ + count};
  }

  void ApplyPenalties(const float* logits, const Sampling& sampling,
                      std::span<const int32_t> sequence) {
    std::copy_n(logits, vocabulary_, penalised_);
    const auto is_known = [&](int32_t token) { return token >= 0 && token < vocabulary_; };
    for (int position = 0; position < std::ssize(sequence); ++position) {
      const int32_t token = sequence[position];
      if (!is_known(token)) continue;
      if (position >= sampling.prompt_length) ++counts_[token];
      penalised_[token] = Penalise(sampling, logits[token], counts_[token]);
    }
    for (const int32_t token : sequence) {
      if (is_known(token)) counts_[token] = 0;
    }
  }

  int Choose(const float* values, uint64_t best, const Sampling& sampling, int position) {
    const float max = KeyValue(best);
    if (sampling.temperature <= 0 || !std::isfinite(max)) return KeyIndex(best);
    const float coldness = std::min(1 / sampling.temperature, FLT_MAX);
    uint64_t last = RankKey(-INFINITY, vocabulary_);
    if (sampling.top_k > 0 && sampling.top_k < vocabulary_) {
      last = Best(values, sampling.top_k).back();
    }
    if (sampling.top_p < 1) last = LastOfTopP(values, max, coldness, last, sampling.top_p);
    const float min_score = sampling.min_p > 0 ? std::log(sampling.min_p) : -INFINITY;

    int winner = KeyIndex(best);
    float winning_score = GumbelNoise(sampling.seed, position, winner);
    ForEachKept(values, last, [&](int token) {
      const float score = (values[token] - max) * coldness;
      if (score < min_score) return;
      // The noise is below -log(uniform), so the exponent alone rules out nearly every token.
      const float uniform = UniformNoise(sampling.seed, position, token);
      const auto halvings = static_cast<float>(127 - (std::bit_cast<int32_t>(uniform) >> 23));
      if (score + halvings * 0.7F < winning_score) return;
      const float noisy = score + GumbelNoise(sampling.seed, position, token);
      if (RankKey(noisy, token) < RankKey(winning_score, winner)) return;
      winner = token;
      winning_score = noisy;
    });
    return winner;
  }

  template <class Visit>
  void ForEachKept(const float* values, uint64_t last, const Visit& visit) const {
    const float last_value = KeyValue(last);
    ForEachReaching(values, vocabulary_, last_value, [&](int token) {
      if (values[token] > last_value || token <= KeyIndex(last)) visit(token);
    });
  }

  // A histogram of probability finds the bucket that holds the last token, and only that is
  // searched.
  uint64_t LastOfTopP(const float* values, float max, float coldness, uint64_t last, float top_p) {
    constexpr int kBuckets = 2048;
    constexpr float kBucketsPerUnit = 64;
    const auto bucket_of = [&](int token) {
      const float depth = (max - values[token]) * coldness * kBucketsPerUnit;
      return static_cast<int>(std::min(depth, float{kBuckets - 1}));
    };
    kernels_.sum_exp(values, vocabulary_, max, coldness, weights_);
    std::array<double, kBuckets> masses = {};
    ForEachKept(values, last, [&](int token) { masses[bucket_of(token)] += weights_[token]; });
    double wanted = top_p * std::accumulate(masses.begin(), masses.end(), 0.0);
    int bucket = 0;
    for (; bucket < kBuckets - 1 && masses[bucket] < wanted; ++bucket) wanted -= masses[bucket];
    uint64_t* end = keys_;
    ForEachKept(values, last, [&](int token) {
      if (bucket_of(token) == bucket) *end++ = RankKey(values[token], token);
    });
    return end == keys_ ? last : KeyThatReaches({keys_, end}, wanted);
  }

  // The key at which the weights, added best first, reach `wanted`.
  uint64_t KeyThatReaches(std::span<uint64_t> keys, double wanted) const {
    while (keys.size() > 1) {
      const std::span<uint64_t> better = keys.first(keys.size() / 2);
      std::nth_element(keys.begin(), keys.begin() + std::ssize(better), keys.end(),
                       std::greater<>());
      double mass = 0;
      for (const uint64_t key : better) mass += weights_[KeyIndex(key)];
      if (mass >= wanted) {
        keys = better;
      } else {
        wanted -= mass;
        keys = keys.subspan(better.size());
      }
    }
    return keys[0];
  }

  const Kernels& kernels_;
  int vocabulary_;
  uint64_t* keys_;
  int32_t* counts_;
  float* penalised_;
  float* weights_;
};

}  // namespace

void CpuOps::Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
                    const Sampling* sampling, SampledToken* out) {
  YOKE_CHECK(rows <= work_.limits.sampled_rows && logits.width <= work_.limits.vocabulary);
  const int samplers = std::min(rows, work_.layout.sampler_count);
  work_.pool->Run(samplers, [&](int task, int /*thread*/) {
    Sampler sampler(work_, task, logits.width);
    for (int row = task; row < rows; row += samplers) {
      const RowPlace place = places[row];
      if (place.slot < 0) continue;
      const int32_t* sequence = tokens.tokens + int64_t{place.slot} * tokens.slot_stride;
      out[row] = sampler.Sample(RowOf(logits, row), sampling[place.slot], sequence, place.position);
    }
  });
}

}  // namespace yoke::cpu
