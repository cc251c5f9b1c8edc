// Experts that enter the cache while passes run must never be read half written.
#include <atomic>
#include <random>
#include <thread>

#include "kernels/miss_channel.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/cuda_card.h"
#include "tests/worker/scores.h"
#include "tests/worker/tiered_plan.h"

namespace yoke::testing {
namespace {

// Sends NaNs first and then each half of the expert, with pauses of up to several layers' time.
class DelayedUploads final : public UploadStream {
 public:
  DelayedUploads(std::unique_ptr<UploadStream> stream, std::atomic<int>& count)
      : stream_(std::move(stream)), count_(count) {}

  void Send(const Fetch& move, int64_t bytes, const SlotUpdate& update,
            SlotUpdate* inbox) override {
    const std::vector<std::byte> spoilt(bytes, std::byte{0xFF});
    const int64_t half = bytes / 2;
    SendLate({spoilt.data(), move.to}, bytes, {}, inbox);
    SendLate(move, half, {}, inbox);
    SendLate({move.from + half, move.to + half}, bytes - half, update, inbox);
    ++count_;
  }

  void Wait() override { stream_->Wait(); }

 private:
  void SendLate(const Fetch& move, int64_t bytes, const SlotUpdate& update, SlotUpdate* inbox) {
    if (random_() % 3 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random_() % 300));
    stream_->Send(move, bytes, update, inbox);
    stream_->Wait();
  }

  std::unique_ptr<UploadStream> stream_;
  std::atomic<int>& count_;
  std::mt19937 random_{1};
};

// The CPU and a GPU round differently, so DeepSeek's many choices must not hang on near ties.
TestModel ModelOf(const std::string& name) {
  TestModel model = WithFloatWeights(ReadReference(name));
  if (name != "deepseek4") return model;
  model.metadata["deepseek4.attention.indexer.top_k"] = 512;
  model.metadata["deepseek4.hash_layer_count"] = 4;
  for (const std::string layer : {"blk.2.", "blk.3."}) {
    model.tensors.erase(layer + "exp_probs_b.bias");
    model.tensors[layer + "ffn_gate_tid2eid.weight"] =
        model.tensors.at("blk.0.ffn_gate_tid2eid.weight");
  }
  return model;
}

class BackgroundUploadTest : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (std::get<1>(GetParam()) != "Cuda") return;
    SKIP_WITHOUT_CARD();
    make_backend_ = OneCudaCard;
    plan_.mutable_ranks(0)->set_gpu(0);
  }

  // Decode steps of three sequences, with a prompt now and then that takes the slots away.
  std::vector<Outputs> Play(const v1::Plan& plan) {
    constexpr int kSequences = 3;
    std::mt19937 random(2);
    const auto text = [&](int length) {
      std::vector<int> tokens(length);
      for (int& token : tokens) token = static_cast<int>(random() % model_.vocabulary);
      return tokens;
    };
    Script script(plan);
    for (int slot = 0; slot < kSequences; ++slot) script.Step().Admit(slot, text(200));
    for (int step = 0; step < 200; ++step) {
      if (step % 40 == 20) script.Step().Admit(kSequences, text(40)).Chunk(kSequences, 40, 0);
      script.Step();
      for (int slot = 0; slot <= step % kSequences; ++slot) script.Chunk(slot, 1, 1);
    }
    const RankSetting setting = {.wrap_uploads = [&](std::unique_ptr<UploadStream> stream) {
      return std::make_unique<DelayedUploads>(std::move(stream), uploads_);
    }};
    const auto start = [&](int rank, std::unique_ptr<Collectives> /*collectives*/) {
      return StartRank(model_, plan, rank, make_backend_().value(), nullptr, nullptr, setting);
    };
    return RunScript(plan, script, start).value();
  }

  const ModelFolder folder_;
  const ModelSpec model_ = OpenModel(folder_.WriteGguf(ModelOf(std::get<0>(GetParam())))).value();
  v1::Plan plan_ = DividedPlan(model_, {1});
  MakeBackend make_backend_ = OneCpuThread;
  std::atomic<int> uploads_ = 0;
};

TEST_P(BackgroundUploadTest, DelayedCopiesIntoFewSlotsChangeNoResult) {
  const std::vector<Outputs> expected = Play(plan_);
  for (const Tiering& tiering :
       {Tiering{.slots = 7, .path = v1::PROMPT_PATH_BORROWED},
        {.slots = 7, .path = v1::PROMPT_PATH_OWN, .hot = 0.5},
        {.slots = 12, .path = v1::PROMPT_PATH_CPU, .borrows_pages = true}}) {
    v1::Plan plan = plan_;
    AddTiers(model_, tiering, plan);
    const std::vector<Outputs> found = Play(plan);
    std::vector<double> errors;
    for (size_t slot = 0; slot < expected.size(); ++slot) {
      ASSERT_EQ(found[slot].size(), expected[slot].size());
      for (size_t i = 0; i < found[slot].size(); ++i) {
        const internal::OutputToken& right = expected[slot][i];
        errors.push_back(
            std::abs(LogprobOf(found[slot][i], right.top_tokens(0)) - right.top_logprobs(0)));
      }
    }
    ExpectSmall(errors, false);
    EXPECT_GE(uploads_.exchange(0), 5) << "at least one from each prompt to the next";
  }
}

#ifdef YOKE_CUDA
const std::string kDevices[] = {"Cpu", "Cuda"};
#else
const std::string kDevices[] = {"Cpu"};
#endif

INSTANTIATE_TEST_SUITE_P(Tiers, BackgroundUploadTest,
                         ::testing::Combine(::testing::Values("qwen3moe", "deepseek4"),
                                            ::testing::ValuesIn(kDevices)),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

}  // namespace
}  // namespace yoke::testing
