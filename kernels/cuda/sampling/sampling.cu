// The whole GPU first summarises the logits in slices. One block for each row then finds the few
// slices that can hold a kept token, and looks only at those.
#include "common/base/arithmetic.h"
#include "common/program/cuda_scratch.h"
#include "kernels/cuda/sampling/sampling.h"
#include "kernels/cuda/sampling/select_threshold.cuh"
#include "kernels/sampling_math.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
// Probabilities relative to the best token are summed as integers, in this unit.
constexpr float kMassUnit = 0x1p40F;

// "Raw" is the model's logit, and "adjusted" the same after the mask, penalties and biases.
struct Slice {
  Key best_raw;
  Key best_adjusted;
  Key best_noisy;       // The draw, if no token is filtered out.
  float raw_mass;       // Relative to best_raw.
  float tempered_mass;  // Relative to best_adjusted.
};
static_assert(sizeof(Slice) == kSliceSummaryBytes);

// The logit of `token` after its bias, if it has one.
YOKE_DEVICE float AddBias(const Sampling& sampling, float logit, int token) {
  for (int low = 0, high = sampling.bias_count; low < high;) {
    const int middle = (low + high) / 2;
    const LogitBias entry = sampling.biases[middle];
    if (entry.token == token) return logit + entry.bias;
    if (entry.token < token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return logit;
}

// One row of a SampleProblem.
struct Row {
  YOKE_DEVICE Row(const SampleProblem& problem, int row)
      : place(problem.places[row]),
        rule(problem.sampling[max(place.slot, 0)]),
        vocabulary(problem.logits.width),
        slice_count((vocabulary + kSliceTokens - 1) / kSliceTokens),
        logits(problem.logits.data + int64_t{row} * vocabulary),
        mask(MaskAt(rule.masks, place.position, vocabulary)),
        history(problem.tokens.tokens + int64_t{place.slot} * problem.tokens.slot_stride),
        occurrences(problem.occurrences + int64_t{row} * vocabulary),
        slices(static_cast<Slice*>(problem.slices) + row * slice_count) {}

  YOKE_DEVICE bool scores() const { return place.position + 1 < rule.prompt_length; }
  YOKE_DEVICE bool penalised() const { return place.slot >= 0 && !scores() && HasPenalties(rule); }
  YOKE_DEVICE bool has_top_k() const { return rule.top_k > 0 && rule.top_k < vocabulary; }
  YOKE_DEVICE bool filters() const { return has_top_k() || rule.top_p < 1 || rule.min_p > 0; }

  YOKE_DEVICE Key AdjustedKey(int token) const {
    if (!IsAllowed(mask, token)) return RankKey(-INFINITY, token);
    const int seen = penalised() ? occurrences[token] : 0;
    const float logit = seen != 0 ? Penalise(rule, logits[token], seen / 2) : logits[token];
    return RankKey(AddBias(rule, logit, token), token);
  }

  // The logarithm of a key's probability relative to `best`, after temperature.
  YOKE_DEVICE float Tempered(Key key, Key best) const {
    return (KeyValue(key) - KeyValue(best)) / rule.temperature;
  }

  YOKE_DEVICE Key NoisyKey(Key key) const {
    const int token = KeyIndex(key);
    // Scaled so that neither a tiny nor a huge temperature overflows.
    const float noise = GumbelNoise(rule.seed, place.position, token);
    return RankKey(rule.temperature < 1 ? KeyValue(key) + noise * rule.temperature
                                        : KeyValue(key) / rule.temperature + noise,
                   token);
  }

  const RowPlace place;
  const Sampling rule;
  const int vocabulary;
  const int slice_count;
  const float* logits;
  const uint32_t* mask;
  const int32_t* history;
  int32_t* occurrences;  // 1 if in the prompt, plus 2 for each time after it.
  Slice* slices;
};

// exp(value - best), which is 0 for an impossible token even if the best is impossible too.
YOKE_DEVICE float Mass(float value, float best, float temperature = 1) {
  return value == -INFINITY ? 0 : __expf((value - best) / temperature);
}

// The grid is (blocks, rows).
__global__ void __launch_bounds__(kThreads) CountTokens(SampleProblem problem) {
  AwaitPrevious();
  AllowNext();
  const Row row(problem, blockIdx.y);
  if (!row.penalised()) return;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i <= row.place.position;
       i += gridDim.x * kThreads) {
    int32_t* count = row.occurrences + row.history[i];
    i < row.rule.prompt_length ? atomicOr(count, 1) : atomicAdd(count, 2);
  }
}

// The grid is (blocks, rows), with a warp for each slice.
__global__ void __launch_bounds__(kThreads) SummariseSlices(SampleProblem problem) {
  constexpr int kLaneTokens = kSliceTokens / kWarp;
  const Row row(problem, blockIdx.y);
  AwaitPrevious();
  AllowNext();
  const int index = blockIdx.x * kThreads / kWarp + Warp();
  if (row.place.slot < 0 || index >= row.slice_count) return;
  const bool draws = !row.scores() && row.rule.temperature > 0;

  Key raw[kLaneTokens];
  Key adjusted[kLaneTokens];
  Slice slice = {};
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const int token = index * kSliceTokens + i * kWarp + Lane();
    raw[i] = token < row.vocabulary ? RankKey(row.logits[token], token) : 0;
    adjusted[i] = token < row.vocabulary ? row.AdjustedKey(token) : 0;
    slice.best_raw = max(slice.best_raw, raw[i]);
    slice.best_adjusted = max(slice.best_adjusted, adjusted[i]);
  }
  slice.best_raw = MaxLanes(slice.best_raw);
  slice.best_adjusted = MaxLanes(slice.best_adjusted);
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    if (raw[i] == 0) continue;
    slice.raw_mass += Mass(KeyValue(raw[i]), KeyValue(slice.best_raw));
    if (!draws) continue;
    slice.tempered_mass +=
        Mass(KeyValue(adjusted[i]), KeyValue(slice.best_adjusted), row.rule.temperature);
    if (!row.has_top_k()) slice.best_noisy = max(slice.best_noisy, row.NoisyKey(adjusted[i]));
  }
  slice.best_noisy = MaxLanes(slice.best_noisy);
  slice.raw_mass = SumLanes(slice.raw_mass);
  slice.tempered_mass = SumLanes(slice.tempered_mass);
  if (Lane() == 0) row.slices[index] = slice;
}

// The work of one block on one row. All of its threads call each function, and get its result.
class RowSampler {
 public:
  YOKE_DEVICE explicit RowSampler(const Row& row) : row_(row) {}

  template <typename Field, typename Combine>
  YOKE_DEVICE auto OverSlices(Field field, Combine combine) const {
    decltype(field(Slice{})) value = {};
    for (int i = threadIdx.x; i < row_.slice_count; i += kSelectThreads) {
      value = combine(value, field(row_.slices[i]));
    }
    return ReduceBlock(value, combine);
  }

  YOKE_DEVICE float LogOfTotal() const {
    const float best = KeyValue(OverSlices([](const Slice& s) { return s.best_raw; }, Larger()));
    return best + logf(OverSlices(
                      [=](const Slice& s) { return s.raw_mass * Mass(KeyValue(s.best_raw), best); },
                      Add()));
  }

  // The next best token is a slice's best, or else lies in the slice of one already reported.
  YOKE_DEVICE void ReportAlternatives(float log_total, SampledToken& out) const {
    Key previous = ~Key{0};
    for (int rank = 0; rank < min(row_.rule.top_logprobs, row_.vocabulary); ++rank) {
      Key best = 0;
      const auto offer = [&](Key key) {
        best = key < previous || rank == 0 ? max(best, key) : best;
      };
      for (int i = threadIdx.x; i < row_.slice_count; i += kSelectThreads)
        offer(row_.slices[i].best_raw);
      for (int i = threadIdx.x; i < rank * kSliceTokens; i += kSelectThreads) {
        const int token =
            out.top_tokens[i / kSliceTokens] / kSliceTokens * kSliceTokens + i % kSliceTokens;
        if (token < row_.vocabulary) offer(RankKey(row_.logits[token], token));
      }
      previous = ReduceBlock(best, Larger());
      if (threadIdx.x == 0) {
        out.top_tokens[rank] = KeyIndex(previous);
        out.top_logprobs[rank] = KeyValue(previous) - log_total;
      }
      __syncthreads();
    }
  }

  YOKE_DEVICE int Draw() {
    const Sampling& rule = row_.rule;
    if (rule.temperature > 0 && !row_.filters()) return UnfilteredDraw();
    best_ = OverSlices([](const Slice& s) { return s.best_adjusted; }, Larger());
    if (rule.temperature == 0 || !isfinite(KeyValue(best_))) return KeyIndex(best_);

    if (row_.has_top_k()) {
      KeepTopK();
    } else if (const int token = UnfilteredDraw(); IsSurelyKept(row_.AdjustedKey(token))) {
      return token;
    }
    if (rule.top_p < 1) KeepTopP();
    if (rule.min_p > 0) threshold_ = max(threshold_, KeyAtProbability(rule.min_p));
    if (live_count_ < 0) FindLiveSlices();
    Key winner = 0;
    ForEachKept([&](Key key) { winner = max(winner, row_.NoisyKey(key)); });
    return KeyIndex(ReduceBlock(winner, Larger()));
  }

 private:
  YOKE_DEVICE int UnfilteredDraw() const {
    return KeyIndex(OverSlices([](const Slice& s) { return s.best_noisy; }, Larger()));
  }

  // The mass of the slices that have a token above `key`, relative to the best token's.
  YOKE_DEVICE float MassOfSlicesAbove(Key key) const {
    return OverSlices(
        [&](const Slice& s) {
          if (s.best_adjusted <= key) return 0.0F;
          return s.tempered_mass *
                 Mass(KeyValue(s.best_adjusted), KeyValue(best_), row_.rule.temperature);
        },
        Add());
  }

  // Without top-k. The winner among all tokens is usually kept, and then it has won among the kept.
  YOKE_DEVICE bool IsSurelyKept(Key key) const {
    return key >= KeyAtProbability(row_.rule.min_p) &&
           MassOfSlicesAbove(key) < row_.rule.top_p * MassOfSlicesAbove(0);
  }

  // The lowest key with `ratio` times the best token's probability.
  YOKE_DEVICE Key KeyAtProbability(float ratio) const {
    const float logit = KeyValue(best_) + row_.rule.temperature * logf(ratio);
    return min(best_, Key{OrderedBits(logit)} << 32);
  }

  YOKE_DEVICE void FindLiveSlices() {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < row_.slice_count; i += kSelectThreads) {
      if (row_.slices[i].best_adjusted >= threshold_) Shared<int>()[atomicAdd(&count, 1)] = i;
    }
    __syncthreads();
    live_count_ = count;
  }

  template <typename Visit>
  YOKE_DEVICE void ForEachKept(Visit visit) const {
    constexpr int kBatch = 4;  // Loads in flight.
    const int tokens = live_count_ * kSliceTokens;
    for (int first = threadIdx.x; first < tokens; first += kBatch * kSelectThreads) {
      Key keys[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int i = min(first + j * kSelectThreads, tokens - 1);
        const int token = Shared<int>()[i / kSliceTokens] * kSliceTokens + i % kSliceTokens;
        keys[j] = row_.AdjustedKey(min(token, row_.vocabulary - 1));
        if (first + j * kSelectThreads >= tokens || token >= row_.vocabulary) keys[j] = 0;
      }
#pragma unroll
      for (const Key key : keys) {
        if (key >= threshold_) visit(key);
      }
    }
  }

  // The k best tokens lie in the k slices with the best tokens.
  YOKE_DEVICE void KeepTopK() {
    const int k = row_.rule.top_k;
    if (k <= row_.slice_count) {
      const Key worst = ~OverSlices([](const Slice& s) { return ~s.best_adjusted; }, Larger());
      threshold_ = SelectThreshold(worst, best_, k, [&](auto visit) {
        for (int i = threadIdx.x; i < row_.slice_count; i += kSelectThreads) {
          visit(row_.slices[i].best_adjusted, 1);
        }
      });
    }
    FindLiveSlices();
    threshold_ = SelectThreshold(threshold_, best_, k,
                                 [&](auto visit) { ForEachKept([&](Key key) { visit(key, 1); }); });
  }

  YOKE_DEVICE void KeepTopP() {
    const Sampling& rule = row_.rule;
    const auto weight = [&](Key key) {
      return __float2ull_rn(expf(row_.Tempered(key, best_)) * kMassUnit);
    };
    double total = 0;
    if (row_.has_top_k()) {
      Key sum = 0;
      ForEachKept([&](Key key) { sum += weight(key); });
      total = static_cast<double>(ReduceBlock(sum, Add()));
    } else {
      const float mass = MassOfSlicesAbove(0);
      // Tokens this rare do not add up to what is cut off, even if all of them are.
      threshold_ = KeyAtProbability((1 - rule.top_p) * mass / static_cast<float>(row_.vocabulary));
      FindLiveSlices();
      total = static_cast<double>(mass) * kMassUnit;
    }
    const Key target = max(__double2ull_ru(total * rule.top_p), Key{1});
    threshold_ = SelectThreshold(threshold_, best_, target, [&](auto visit) {
      ForEachKept([&](Key key) { visit(key, weight(key)); });
    });
  }

  const Row& row_;
  Key best_ = 0;
  Key threshold_ = 1;    // Tokens below it are filtered out.
  int live_count_ = -1;  // Slices that may hold a kept token. Their list is in shared memory.
};

__global__ void __launch_bounds__(kSelectThreads) SampleRow(SampleProblem problem) {
  const Row row(problem, blockIdx.x);
  AwaitPrevious();
  AllowNext();
  if (row.place.slot < 0) return;
  RowSampler sampler(row);
  SampledToken& out = problem.out[blockIdx.x];
  const float log_total = sampler.LogOfTotal();
  sampler.ReportAlternatives(log_total, out);
  const int token = row.scores() ? row.history[row.place.position + 1] : sampler.Draw();
  if (threadIdx.x == 0) {
    out.token = token;
    out.logprob = row.logits[token] - log_total;
  }
  if (!row.penalised()) return;
  __syncthreads();
  for (int i = threadIdx.x; i <= row.place.position; i += kSelectThreads) {
    row.occurrences[row.history[i]] = 0;
  }
}

struct AppendArgs {
  int rows;
  const RowPlace* places;
  const SampledToken* sampled;
  TokenTable tokens;
};

__global__ void __launch_bounds__(kThreads) Append(AppendArgs args) {
  AwaitPrevious();
  for (int row = threadIdx.x; row < args.rows; row += kThreads) {
    const auto [slot, position] = args.places[row];
    if (slot < 0) continue;
    args.tokens.tokens[int64_t{slot} * args.tokens.slot_stride + position + 1] =
        args.sampled[row].token;
  }
}

}  // namespace

void Sample(Launcher& launcher, int rows, const SampleProblem& problem) {
  constexpr int kCountBlocks = 8;
  const int slices = DivideUp(problem.logits.width, kSliceTokens);
  launcher.Launch(CountTokens, {dim3(kCountBlocks, rows), kThreads}, problem);
  launcher.Launch(SummariseSlices, {dim3(DivideUp(slices, kThreads / kWarp), rows), kThreads},
                  problem);
  launcher.Launch(SampleRow, {dim3(rows), kSelectThreads, slices * int{sizeof(int)}}, problem);
}

void AppendTokens(Launcher& launcher, int rows, const RowPlace* places, const SampledToken* sampled,
                  const TokenTable& tokens) {
  launcher.Launch(Append, {dim3(1), kThreads}, {rows, places, sampled, tokens});
}

}  // namespace yoke::cuda
