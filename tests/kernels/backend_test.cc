// Memory, LaunchGraph, and what a whole step promises.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

using enum WeightType;

constexpr int kHidden = 256;
constexpr int kVocabulary = 300;
constexpr int kContext = 384;

// No more than SmallModel needs, so that working memory which is laid out too small shows.
constexpr OpLimits kSmallLimits = {.rows = 300,
                                   .sampled_rows = 2,
                                   .hidden = kHidden,
                                   .heads = 3,
                                   .head_dim = 64,
                                   .dense_width = 96,
                                   .experts = 6,
                                   .experts_per_row = 3,
                                   .expert_width = 256,
                                   .vocabulary = kVocabulary};

// One layer with every op, and two slots. All instances have the same weights and prompts.
class SmallModel {
 public:
  explicit SmallModel(Device& device) : device_(device) {
    Random random(7);
    const auto load = [&](WeightType type, int rows, int columns) {
      return device.Load(RandomWeights(random, type, rows, columns));
    };
    embedding_ = load(kQ6_K, kVocabulary, kHidden);
    qkv_ = {load(kQ4_K, 192, kHidden), load(kBF16, 64, kHidden), load(kIQ3_S, 64, kHidden)};
    output_ = load(kQ8_0, kHidden, 192);
    dense_ = {load(kF16, 96, kHidden), load(kIQ4_XS, 96, kHidden), load(kQ5_0, kHidden, 96)};
    router_ = {load(kF32, 6, kHidden), {3}};
    std::vector<Expert> experts(6);
    for (Expert& expert : experts) {
      expert = {RandomWeights(random, kQ5_K, 256, kHidden),
                RandomWeights(random, kMXFP4, 256, kHidden),
                RandomWeights(random, kQ6_K, kHidden, 256)};
    }
    experts_ = device.Load(experts);
    residual_ = {device.FilledRows(300, kHidden, 0), device.FilledRows(1, kHidden, 1).data,
                 kEpsilon};
    attention_ = {.heads = 3,
                  .kv_heads = 1,
                  .head_dim = 64,
                  .group_size = 3,
                  .scale = 0.125F,
                  .frequencies = device.Upload(RandomNormal(random, 32))};

    constexpr int kSlotPages = kContext / kPageTokens;
    constexpr int64_t kPageBytes = 4L * kPageTokens * 64;
    std::vector<int32_t> pages(size_t{2} * kSlotPages);
    std::iota(pages.begin(), pages.end(), 0);
    kv_ = {device.Allocate(std::ssize(pages) * kPageBytes), kPageBytes, device.Upload(pages),
           kSlotPages};
    std::vector<int32_t> tokens(size_t{2} * kContext);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kVocabulary);
    tokens_ = {device.Upload(tokens), kContext};
    projected_ = device.FilledRows(300, 320, 0);
    logits_ = device.FilledRows(300, kVocabulary, 0);
    sampling_ = device.Upload<Sampling>({{.top_p = 0.9F, .seed = 1}, {.temperature = 0}});
    sampled_ = device.Upload(std::vector<SampledToken>(2));
  }

  void Forward(const Batch& batch) {
    const Sum sum = {residual_.rows};
    device_->Embed(batch, tokens_, embedding_, 0, 16, residual_.rows);
    device_->NormGemm(batch.rows, residual_, qkv_, projected_);
    device_->Gemm(batch.rows, device_->FusedAttention(batch, projected_, attention_, kv_), output_,
                  sum);
    device_->Gemm(batch.rows, device_->GateUpGemm(batch.rows, residual_, dense_[0], dense_[1], {}),
                  dense_[2], sum);
    const Routing routing = device_->Route(batch, residual_, router_);
    device_->MoeDown(batch, routing, device_->MoeGateUp(batch, routing, experts_), experts_, sum);
    device_->NormGemm(batch.rows, residual_, {&embedding_, 1}, logits_);
  }

  void Decode(const Batch& batch) {
    Forward(batch);
    device_->Sample(batch.rows, batch.places, logits_, tokens_, sampling_, sampled_);
    device_->AppendTokens(batch.rows, batch.places, sampled_, tokens_);
  }

  std::vector<float> Logits(int rows) { return device_.Download(logits_, rows); }

 private:
  Device& device_;
  Matrix embedding_, output_;
  std::array<Matrix, 3> qkv_, dense_;
  Router router_;
  Experts experts_;
  Normed residual_;
  Attention attention_;
  KvLayer kv_;
  TokenTable tokens_;
  Rows projected_, logits_;
  const Sampling* sampling_;
  SampledToken* sampled_;
};

// The logits of `steps` decoding steps of both slots, after which places change only on the device.
std::vector<float> DecodeBoth(Device& device, int steps, bool uses_graph) {
  SmallModel model(device);
  RowPlace* places = device.Upload(std::vector<RowPlace>(2));
  std::vector<float> all;
  for (int step = 0; step < steps; ++step) {
    device.Write<RowPlace>({{step % 2, step}, {1 - step % 2, step}}, places);
    const auto work = [&] { model.Decode({2, 2, places}); };
    uses_graph ? device->LaunchGraph(2, work) : work();
    const std::vector<float> logits = model.Logits(2);
    all.insert(all.end(), logits.begin(), logits.end());
  }
  return all;
}

// The logits of slot 0's first 300 positions, in pieces of `chunk`, perhaps behind a row of slot 1.
std::vector<float> ReadPrompt(Device& device, int chunk, bool with_company) {
  SmallModel model(device);
  std::vector<float> all;
  for (int first = 0, step = 0; first < 300; first += chunk, ++step) {
    std::vector<RowPlace> places;
    if (with_company) places.push_back({1, step});
    const int others = static_cast<int>(places.size());
    for (int at = first; at < std::min(300, first + chunk); ++at) places.push_back({0, at});
    model.Forward(device.MakeBatch(places, others + (chunk == 1 ? 1 : 0)));
    const std::vector<float> logits = model.Logits(static_cast<int>(places.size()));
    all.insert(all.end(), logits.begin() + int64_t{others} * kVocabulary, logits.end());
  }
  return all;
}

// Where two results first differ, or -1. NaNs differ from everything.
int64_t FirstDifference(const std::vector<float>& a, const std::vector<float>& b) {
  return a == b ? -1 : std::ranges::mismatch(a, b).in1 - a.begin();
}

TEST_P(OpsTest, AllocatesZeroedAlignedMemory) {
  for (const int64_t bytes : {0, 1, 1000, 5 << 20}) {
    const Buffer buffer = device()->Allocate(bytes).value();
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % kAlignmentBytes, 0U);
    EXPECT_TRUE(device().Download(buffer.get(), bytes) == std::vector<std::byte>(bytes)) << bytes;
  }
}

TEST_P(OpsTest, RefusesAnImpossibleAllocationAndGoesOn) {
  EXPECT_EQ(device()->Allocate(int64_t{1} << 60).status().code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(device().Download(device().Upload<int>({5}), 1)[0], 5);
}

TEST_P(OpsTest, CopiesAndClearsInOrder) {
  const Buffer host = device()->AllocateHost(8).value();
  std::fill_n(host.get(), 4, std::byte{7});
  std::byte* memory = device().Allocate(4);
  device()->CopyIn(host.get(), memory, 4);
  device()->Clear(memory + 1, 2);
  device()->CopyOut(memory, host.get() + 4, 4);
  ASSERT_EQ(device()->Finish(), absl::OkStatus());
  EXPECT_EQ(std::string(reinterpret_cast<char*>(host.get() + 4), 4), std::string("\7\0\0\7", 4));
}

TEST_P(OpsTest, AGraphRepeatsAStepAtNewPlaces) {
  Open(kSmallLimits, 2);
  const std::vector<float> direct = DecodeBoth(device(), 140, false);
  EXPECT_EQ(FirstDifference(DecodeBoth(device(), 140, true), direct), -1);
}

TEST_P(CpuOpsTest, GivesTheSameBitsForAnyBatchChunkAndThreadCount) {
  Open(kSmallLimits, 1);
  const std::vector<float> whole = ReadPrompt(device(), 300, false);
  for (const auto& [chunk, threads] :
       {std::pair{1, 1}, {1, 4}, {2, 2}, {7, 3}, {64, 2}, {101, 16}}) {
    Open(kSmallLimits, threads);
    EXPECT_EQ(FirstDifference(ReadPrompt(device(), chunk, threads > 1), whole), -1)
        << "chunks of " << chunk << " on " << threads << " threads";
  }
}

}  // namespace
}  // namespace yoke::testing
