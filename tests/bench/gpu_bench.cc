// Times the GPU's ops on layers with the shapes of Qwen3-30B-A3B and random weights.
//
// Layer/rows/context/ops gives the time of a layer's first `ops` ops, so the differences are what
// each op adds with its neighbours' overlap included. Format/type gives the matrix-vector kernel's
// rate on a matrix of the output head's size. Mixing/rows times the GEMM that mixes
// DeepSeek-V4's hyper-connections.
//
// With --multiprocessors=N, only so many of the card's run the kernels. A profile's build imitates
// a whole card without it.
#include <benchmark/benchmark.h>

#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/arithmetic.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/reference/random_data.h"
#include "tests/stand_in_card/stand_in_card.h"

namespace yoke::testing {
namespace {

constexpr int kHidden = 2048, kHeads = 32, kKvHeads = 4, kHeadWidth = 128, kVocabulary = 151936;
constexpr int kExperts = 128, kExpertsPerRow = 8, kExpertWidth = 768;
constexpr int kQueryWidth = kHeads * kHeadWidth, kKvWidth = kKvHeads * kHeadWidth;
constexpr int kMostRows = 8192, kSlots = 16, kSlotPages = 520;
// Enough that a step's weights never lie in the cache.
constexpr int kLayers = 24;
constexpr int64_t kLayerPageBytes = int64_t{2} * kPageTokens * kKvWidth * 2;
constexpr std::array kOpNames = {"qkv", "attend", "output", "route", "up", "down"};

double Bytes(WeightType type, int rows, int columns) {
  return static_cast<double>(WeightBytes(type, int64_t{rows} * columns));
}

// What the first `ops` ops read for one row. Every other layer has Q6_K for its values and `down`.
double BytesOfRow(int context, int ops) {
  const auto narrow = [](int rows) { return Bytes(WeightType::kQ4_K, rows, kHidden); };
  const auto mixed = [&](int rows) {
    return (narrow(rows) + Bytes(WeightType::kQ6_K, rows, kHidden)) / 2;
  };
  const std::array bytes = {narrow(kQueryWidth + kKvWidth) + mixed(kKvWidth),
                            Bytes(WeightType::kF16, 2 * context, kKvWidth),
                            narrow(kQueryWidth),
                            Bytes(WeightType::kF32, kExperts, kHidden),
                            narrow(2 * kExpertsPerRow * kExpertWidth),
                            mixed(kExpertsPerRow * kExpertWidth)};
  return std::reduce(bytes.begin(), bytes.begin() + ops);
}

class Bench {
 public:
  static Bench& Get() {
    static auto* bench = new Bench;  // Never destroyed, as CUDA may shut down first.
    return *bench;
  }

  // Up to kSlots rows decode after `context` tokens each; more rows are a prompt that starts there.
  void RunLayers(benchmark::State& state, int rows, int context, int ops) {
    const bool decodes = rows <= kSlots;
    std::vector<RowPlace> places(rows);
    for (int i = 0; i < rows; ++i)
      places[i] = decodes ? RowPlace{i, context} : RowPlace{0, context + i};
    const PrefillChunk run = {0, rows, places[0]};
    const Batch batch = {rows, decodes ? rows : 0, Upload(places), {&run, decodes ? 0U : 1U}};
    Time(state, kLayers, [&] {
      for (const Layer& layer : layers_) RunLayer(layer, batch, ops);
    });
    if (rows == 1) state.counters["bytes"] = BytesOfRow(context, ops);
    state.SetLabel(kOpNames[ops - 1]);
  }

  void RunHead(benchmark::State& state, WeightType type, int rows) {
    const Matrix head = Load(type, kVocabulary, kHidden);
    Time(state, 4, [&] {
      for (int i = 0; i < 4; ++i) gpu_->NormGemm(rows, input_, {&head, 1}, logits_);
    });
    state.counters["bytes"] = Bytes(type, kVocabulary, kHidden);
    state.SetLabel(FormatOf(type).name);
  }

  void RunMixing(benchmark::State& state, int rows) {
    constexpr int kMixes = 24, kStreamsWidth = 16384;
    std::vector<Matrix> matrices(kLayers);
    for (Matrix& matrix : matrices) matrix = Load(WeightType::kF32, kMixes, kStreamsWidth);
    const Normed streams = {{input_.rows.data, kStreamsWidth}, nullptr, 1e-6F};
    Time(state, kLayers, [&] {
      for (const Matrix& matrix : matrices) gpu_->NormGemm(rows, streams, {&matrix, 1}, qkv_);
    });
    state.counters["bytes"] = Bytes(WeightType::kF32, kMixes, kStreamsWidth);
  }

  void RunSampling(benchmark::State& state, const Sampling& rule) {
    const Rows logits = {Upload(RandomNormal(random_, kVocabulary, 0, 3)), kVocabulary};
    const RowPlace* place = Upload<RowPlace>({{0, 0}});
    const Sampling* sampling = Upload<Sampling>({rule});
    SampledToken* out = Upload<SampledToken>({{}});
    const TokenTable tokens = {Upload<int32_t>({0, 0}), 2};
    Time(state, kLayers, [&] {
      for (int i = 0; i < kLayers; ++i) gpu_->Sample(1, place, logits, tokens, sampling, out);
    });
    state.counters["bytes"] = Bytes(WeightType::kF32, 1, kVocabulary);
  }

 private:
  struct Layer {
    std::array<Matrix, 3> qkv;
    Matrix output;
    Router router;
    Experts experts;
    KvLayer kv;
  };

  Bench() : gpu_(MakeCudaBackend("").value()) {
    YOKE_CHECK(gpu_->Reserve({kMostRows, kSlots, kHidden, kHeads, kHeadWidth, 0, kExperts,
                              kExpertsPerRow, kExpertWidth, kVocabulary})
                   .ok());
    const float* ones = Upload(std::vector<float>(kHidden, 1));
    input_ = {{Upload(RandomNormal(random_, int64_t{kMostRows} * kHidden)), kHidden}, ones, 1e-6F};
    sum_ = {{Allocate<float>(int64_t{kMostRows} * kHidden), kHidden}};
    qkv_ = {Allocate<float>(int64_t{kMostRows} * (kQueryWidth + 2 * kKvWidth)),
            kQueryWidth + 2 * kKvWidth};
    logits_ = {Allocate<float>(int64_t{kSlots} * kVocabulary), kVocabulary};
    attention_ = {kHeads,     kKvHeads,
                  kHeadWidth, kHeads / kKvHeads,
                  0,          1 / std::sqrt(float{kHeadWidth}),
                  ones,       ones,
                  1e-6F,      Upload(RandomNormal(random_, kHeadWidth / 2))};

    // Slot 0 has every page, and the others overlap it at different starts.
    std::vector<int32_t> pages(size_t{kSlots} * kSlotPages);
    for (int i = 0; i < kSlots * kSlotPages; ++i) pages[i] = (i + i / kSlotPages * 32) % kSlotPages;
    const int32_t* page_table = Upload(pages);
    auto* kv = Allocate<std::byte>(kLayerPageBytes * kLayers * kSlotPages);
    for (int i = 0; i < kLayers; ++i) {
      layers_.push_back(MakeLayer(i % 2 == 0 ? WeightType::kQ6_K : WeightType::kQ4_K));
      layers_[i].kv = {kv + i * kLayerPageBytes, kLayerPageBytes * kLayers, page_table, kSlotPages,
                       i + 1 < kLayers};
    }
  }

  Layer MakeLayer(WeightType wide) {
    constexpr WeightType kNarrow = WeightType::kQ4_K;
    const int64_t bytes = WeightBytes(kNarrow, int64_t{kExpertWidth} * kHidden);
    const int64_t slot_bytes = 2 * bytes + WeightBytes(wide, int64_t{kExpertWidth} * kHidden);
    const Weights in = RandomWeights(random_, kNarrow, kExpertWidth, kHidden);
    const Weights down = RandomWeights(random_, wide, kHidden, kExpertWidth);
    std::byte* slot = Allocate<std::byte>(slot_bytes * kExperts);
    std::vector<const std::byte*> slots;
    for (; slots.size() < kExperts; slot += slot_bytes) {
      gpu_->LoadMatrix(in.View(), slot);
      gpu_->LoadMatrix(in.View(), slot + bytes);
      gpu_->LoadMatrix(down.View(), slot + 2 * bytes);
      slots.push_back(slot);
    }
    return {{Load(kNarrow, kQueryWidth, kHidden), Load(kNarrow, kKvWidth, kHidden),
             Load(wide, kKvWidth, kHidden)},
            Load(kNarrow, kHidden, kQueryWidth),
            {Load(WeightType::kF32, kExperts, kHidden), {kExpertsPerRow}},
            {Upload(slots), {0, kNarrow}, {bytes, kNarrow}, {2 * bytes, wide}, kExpertWidth}};
  }

  void RunLayer(const Layer& layer, const Batch& batch, int ops) {
    gpu_->NormGemm(batch.rows, input_, layer.qkv, qkv_);
    if (ops == 1) return;
    const Operand attended = gpu_->FusedAttention(batch, qkv_, attention_, layer.kv);
    if (ops == 2) return;
    gpu_->Gemm(batch.rows, attended, layer.output, sum_);
    if (ops == 3) return;
    const Routing routing = gpu_->Route(batch, input_, layer.router);
    if (ops == 4) return;
    const Operand gated = gpu_->MoeGateUp(batch, routing, layer.experts);
    if (ops == 5) return;
    gpu_->MoeDown(batch, routing, gated, layer.experts, sum_);
  }

  // `work` is `count` iterations. Several launches are in flight, as they are in the server.
  void Time(benchmark::State& state, int count, const std::function<void()>& work) {
    const int key = ++graphs_;
    gpu_->LaunchGraph(key, work);
    YOKE_CHECK(gpu_->Finish().ok());
    constexpr int kLaunches = 4;
    while (state.KeepRunningBatch(int64_t{kLaunches} * count)) {
      for (int i = 0; i < kLaunches; ++i) gpu_->LaunchGraph(key, work);
      YOKE_CHECK(gpu_->Finish().ok());
    }
  }

  template <typename T>
  T* Allocate(int64_t count) {
    buffers_.push_back(gpu_->Allocate(count * static_cast<int64_t>(sizeof(T))).value());
    return reinterpret_cast<T*>(buffers_.back().get());
  }

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    T* device = Allocate<T>(std::ssize(values));
    gpu_->CopyIn(static_cast<const void*>(values.data()), static_cast<void*>(device),
                 std::ssize(values) * static_cast<int64_t>(sizeof(T)));
    return device;
  }

  // Tall matrices repeat their rows, since drawing them all would take seconds.
  Matrix Load(WeightType type, int rows, int columns) {
    const Weights drawn = RandomWeights(random_, type, std::gcd(rows, kExperts), columns);
    Weights all = {type, rows, columns};
    for (int row = 0; row < rows; row += drawn.rows) {
      all.bytes.insert(all.bytes.end(), drawn.bytes.begin(), drawn.bytes.end());
    }
    return gpu_->LoadMatrix(all.View(), Allocate<std::byte>(std::ssize(all.bytes)));
  }

  std::unique_ptr<Backend> gpu_;
  std::vector<Buffer> buffers_;
  Random random_{1};
  int graphs_ = 0;
  std::vector<Layer> layers_;
  Normed input_;
  Sum sum_;
  Rows qkv_, logits_;
  Attention attention_;
};

int Arg(const benchmark::State& state, int index) { return static_cast<int>(state.range(index)); }

void Layer(benchmark::State& state) {
  Bench::Get().RunLayers(state, Arg(state, 0), Arg(state, 1), Arg(state, 2));
}

void Format(benchmark::State& state) {
  Bench::Get().RunHead(state, static_cast<WeightType>(Arg(state, 0)), Arg(state, 1));
}

void Mixing(benchmark::State& state) { Bench::Get().RunMixing(state, Arg(state, 0)); }

void Sample(benchmark::State& state) {
  Bench::Get().RunSampling(
      state, {.top_k = Arg(state, 0), .top_p = static_cast<float>(Arg(state, 1)) / 100});
}

void LayerCases(benchmark::internal::Benchmark* cases) {
  for (const auto& [rows, context] :
       {std::pair{1, 160}, {16, 160}, {512, 0}, {2048, 0}, {8192, 0}}) {
    for (int ops = 1; ops <= std::ssize(kOpNames); ++ops) cases->Args({rows, context, ops});
  }
  for (const int context : {1024, 4096, 32896}) cases->Args({1, context, kOpNames.size()});
  for (const int rows : {2, 3, 4, 8, 32, 128, 256}) cases->Args({rows, 160, kOpNames.size()});
}

void FormatCases(benchmark::internal::Benchmark* cases) {
  for (const WeightFormat& format : kWeightFormats) cases->Args({static_cast<int>(format.type), 1});
  cases->Args({static_cast<int>(WeightType::kQ6_K), kSlots});
}

// A fixed count, since each run of a case allocates and captures anew.
void Timed(benchmark::internal::Benchmark* cases) {
  cases->Iterations(int64_t{8} * kLayers)->UseRealTime()->Unit(benchmark::kMicrosecond);
}

BENCHMARK(Layer)->Apply(LayerCases)->Apply(Timed);
BENCHMARK(Format)->Apply(FormatCases)->Apply(Timed);
BENCHMARK(Mixing)->ArgsProduct({{1, 4, 16, 40, 64}})->Apply(Timed);
BENCHMARK(Sample)->ArgsProduct({{0, 40}, {95, 100}})->Apply(Timed);

}  // namespace
}  // namespace yoke::testing

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  yoke::testing::CardDifferences differences;
  std::optional<yoke::testing::StandInCard> card;
  absl::string_view option = argv[argc - 1];
  if (absl::ConsumePrefix(&option, "--multiprocessors=") &&
      absl::SimpleAtoi(option, &differences.multiprocessors) && differences.multiprocessors > 0) {
    differences.confines_streams = true;
    card.emplace(differences);
    benchmark::AddCustomContext("simulated multiprocessors", std::string(option));
    --argc;
  }
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
}
