// The speed of the CPU kernels, on every CPU that this process may use (restrict it with taskset).
#include <benchmark/benchmark.h>

#include <numeric>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/reference/direct_gemm.h"
#include "tests/kernels/reference/random_data.h"

namespace yoke::testing {
namespace {

constexpr int kHidden = 2048;
constexpr int kPromptRows = 192;
constexpr int kVocabulary = 151936;

// As they were before a back end pinned this thread.
const std::vector<int>& Cpus() {
  static const std::vector<int> cpus = AllowedCpus();
  return cpus;
}

Backend& TheBackend() {
  static const std::unique_ptr<Backend> backend = [] {
    std::unique_ptr<Backend> made = MakeCpuBackend(Cpus()).value();
    YOKE_CHECK(made->Reserve({.rows = kPromptRows,
                              .sampled_rows = 1,
                              .hidden = kHidden,
                              .heads = 32,
                              .head_dim = 128,
                              .vocabulary = kVocabulary})
                   .ok());
    return made;
  }();
  return *backend;
}

// Memory of the back end, as rows of floats.
struct RandomRows {
  RandomRows(int count, int width, float deviation = 1) {
    Random random;
    const std::vector<float> values = RandomNormal(random, int64_t{count} * width, 0, deviation);
    buffer = TheBackend().Allocate(std::ssize(values) * 4).value();
    TheBackend().CopyIn(values.data(), buffer.get(), std::ssize(values) * 4);
    rows = {reinterpret_cast<float*>(buffer.get()), width};
  }

  Buffer buffer;
  Rows rows;
};

// Goes round `total_bytes` of matrices, which can be more than the caches hold.
void NormGemm(benchmark::State& state, WeightType type, int rows, int64_t total_bytes) {
  constexpr int kOutputs = 4096;
  Backend& backend = TheBackend();
  Random random;
  const Weights weights = RandomWeights(random, type, kOutputs, kHidden);
  const int64_t bytes = std::ssize(weights.bytes);
  std::vector<Matrix> matrices(DivideUp(total_bytes, bytes));
  const Buffer memory = backend.Allocate(std::ssize(matrices) * bytes).value();
  for (int64_t i = 0; i < std::ssize(matrices); ++i) {
    matrices[i] = backend.LoadMatrix(weights.View(), memory.get() + i * bytes);
  }
  const RandomRows input(rows, kHidden);
  const RandomRows out(rows, kOutputs);
  size_t next = 0;
  while (state.KeepRunning()) {
    backend.NormGemm(rows, {input.rows, input.rows.data, 1e-6F},
                     {&matrices[next++ % matrices.size()], 1}, out.rows);
  }
  constexpr auto kRate = benchmark::Counter::kIsIterationInvariantRate;
  state.counters["weight_bytes"] = {static_cast<double>(bytes), kRate};
  state.counters["multiply_adds"] = {1.0 * rows * kOutputs * kHidden, kRate};
}

// One row with `state.range(0)` of 256 experts in Qwen3-30B-A3B's shape, as a GPU's misses run.
void Misses(benchmark::State& state, WeightType type, InstructionSet set) {
  constexpr int kExperts = 256;
  constexpr int kWidth = 768;
  constexpr int kLayers = 2;
  const auto count = static_cast<int>(state.range(0));
  const std::unique_ptr<HostBackend> backend =
      MakeHostBackend(cpu::ThreadPool::Create(Cpus()).value(), set);
  YOKE_CHECK(backend
                 ->Reserve({.rows = 1,
                            .hidden = kHidden,
                            .experts = kExperts,
                            .experts_per_row = count,
                            .expert_width = kWidth})
                 .ok());
  Random random;
  const Weights part = RandomWeights(random, type, kWidth, kHidden);
  const int64_t bytes = std::ssize(part.bytes);
  const Buffer memory = backend->Allocate(bytes * 3 * kExperts * kLayers).value();
  std::vector<const std::byte*> slots(size_t{kExperts} * kLayers);
  for (int i = 0; i < 3 * kExperts * kLayers; ++i) {
    backend->LoadMatrix(part.View(), memory.get() + i * bytes);
    if (i % 3 == 0) slots[i / 3] = memory.get() + i * bytes;
  }
  std::vector<float> input = RandomNormal(random, kHidden);
  std::vector<float> out(kHidden);
  std::vector<Choice> choices(count);
  for (int next = 0; state.KeepRunning(); next = (next + count) % (kExperts * kLayers)) {
    for (int i = 0; i < count; ++i) choices[i] = {(next + i) * 37 % kExperts, 0.1F};
    RunMoe(*backend, {.rows = 1},
           backend->RouteAs(choices, {input.data(), kHidden}, kExperts, count),
           {&slots[next - next % kExperts], {0, type}, {bytes, type}, {2 * bytes, type}, kWidth},
           {.rows = {out.data(), kHidden}, .keep = false});
  }
  state.counters["weight_bytes"] = {static_cast<double>(bytes * 3 * count),
                                    benchmark::Counter::kIsIterationInvariantRate};
}

// One core's kernel alone, with `state.range(0)` rows and the weights in its cache.
void OneCore(benchmark::State& state, WeightType type, InstructionSet set) {
  const auto rows = static_cast<int>(state.range(0));
  Random random;
  const Weights weights = RandomWeights(random, type, cpu::kMaxTaskOutputs, kHidden);
  DirectGemm gemm(set, random, rows, kHidden);
  while (state.KeepRunning()) gemm.Run(weights.View(), 0, rows);
  state.counters["weight_bytes"] = {static_cast<double>(weights.bytes.size()),
                                    benchmark::Counter::kIsIterationInvariantRate};
}

void RegisterFor(const std::string& set_name, InstructionSet set) {
  if (!IsSupported(set)) return;
  for (const WeightFormat& format : kWeightFormats) {
    if (IsFloat(format.type)) continue;
    const std::string name = set_name + "/" + format.name;
    benchmark::RegisterBenchmark(("OneCore" + name).c_str(), OneCore, format.type, set)
        ->DenseRange(1, 4);
    benchmark::RegisterBenchmark(("Misses" + name).c_str(), Misses, format.type, set)
        ->Arg(2)
        ->Arg(8)
        ->Iterations(2000)
        ->UseRealTime();
  }
}

// The heads of Qwen3-30B-A3B. The arguments are the rows and the context before them.
void Attend(benchmark::State& state) {
  const int rows = static_cast<int>(state.range(0));
  const int context = static_cast<int>(state.range(1));
  constexpr int64_t kPageBytes = 4L * 4 * kPageTokens * 128;
  std::vector<int32_t> pages(DivideUp(context + rows, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  const Buffer kv = TheBackend().Allocate(std::ssize(pages) * kPageBytes).value();
  TheBackend().Clear(kv.get(), std::ssize(pages) * kPageBytes);
  std::vector<RowPlace> places(rows);
  for (int row = 0; row < rows; ++row) places[row] = {0, context + row};
  const PrefillChunk run = {0, rows, places[0]};
  const RandomRows qkv(rows, 40 * 128);
  const RandomRows frequencies(1, 64);
  while (state.KeepRunning()) {
    TheBackend().FusedAttention({rows, 0, places.data(), {&run, 1}}, qkv.rows,
                                {.heads = 32,
                                 .kv_heads = 4,
                                 .head_dim = 128,
                                 .group_size = 8,
                                 .frequencies = frequencies.rows.data},
                                {kv.get(), kPageBytes, pages.data(), 0});
  }
  state.counters["multiply_adds"] = {2.0 * 32 * 128 * rows * (context + rows / 2.0),
                                     benchmark::Counter::kIsIterationInvariantRate};
}

void Sample(benchmark::State& state, const Sampling& sampling) {
  const RandomRows logits(1, kVocabulary, 3);
  const RowPlace place = {0, 0};
  int32_t token = 0;
  SampledToken out;
  while (state.KeepRunning())
    TheBackend().Sample(1, &place, logits.rows, {&token, 1}, &sampling, &out);
}

BENCHMARK(Attend)->Args({1, 100})->Args({1, 8192})->Args({kPromptRows, 2048})->UseRealTime();
BENCHMARK_CAPTURE(Sample, greedy, {.temperature = 0});
BENCHMARK_CAPTURE(Sample, unfiltered, {});
BENCHMARK_CAPTURE(Sample, top_p, {.top_p = 0.9F});
BENCHMARK_CAPTURE(Sample, top_k, {.top_k = 20, .top_p = 0.9F});

void RegisterGemms(const std::string& name, int rows, int64_t total_bytes) {
  for (const WeightFormat& format : kWeightFormats) {
    benchmark::RegisterBenchmark((name + "/" + format.name).c_str(), NormGemm, format.type, rows,
                                 total_bytes)
        ->UseRealTime();
  }
}

}  // namespace
}  // namespace yoke::testing

int main(int argc, char** argv) {
  yoke::testing::RegisterGemms("Decode", 1, 512 * yoke::kMib);
  yoke::testing::RegisterGemms("DecodeFromCache", 1, 1);
  yoke::testing::RegisterGemms("Prompt", yoke::testing::kPromptRows, 64 * yoke::kMib);
  yoke::testing::RegisterFor("Avx2", yoke::InstructionSet::kAvx2);
  yoke::testing::RegisterFor("Avx512", yoke::InstructionSet::kAvx512);
  benchmark::SetDefaultTimeUnit(benchmark::kMicrosecond);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
}
