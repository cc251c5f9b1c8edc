// Ranks on machines that differ from the one at hand.
#include <atomic>
#include <latch>
#include <thread>

#include "coordinator/plan/splits.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/cuda_card.h"
#include "tests/worker/scores.h"
#include "tests/worker/tiered_plan.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#include "tests/stand_in_card/stand_in_card.h"
#endif

namespace yoke::testing {
namespace {

// Passes exchanges on, and calls `before` ahead of each.
class WatchedCollectives final : public Collectives {
 public:
  WatchedCollectives(
      std::unique_ptr<Collectives> inner, bool is_unlike, std::function<void()> before = [] {})
      : inner_(std::move(inner)), is_unlike_(is_unlike), before_(std::move(before)) {}

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    before_();
    inner_->Run(exchange, data, bytes);
  }
  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    before_();
    inner_->GatherColumns(to, rows, matrix, columns);
  }
  bool joins_unlike_devices() const override { return is_unlike_; }
  absl::Status status() override { return inner_->status(); }
  void Abort() override { inner_->Abort(); }

 private:
  std::unique_ptr<Collectives> inner_;
  bool is_unlike_;
  std::function<void()> before_;
};

// A prompt, and then tokens one by one.
Script PromptAndReply(const v1::Plan& plan, int prompt_rows = 130) {
  std::vector<int> prompt(150);
  for (int i = 0; int& token : prompt) token = ++i * 37 % 499;
  Script script(plan);
  script.Step().Admit(0, prompt).Chunk(0, prompt_rows, prompt_rows);
  for (int i = prompt_rows; i < 150; ++i) script.Step().Chunk(0, 1, 1);
  return script;
}

TEST(MachinesTest, NoRankEntersAnExchangeWhileAnotherLoads) {
  const ModelSpec model = OpenModel(ReferencePath("qwen3moe")).value();
  const v1::Plan plan = DividedPlan(model, {1, 1});
  std::latch loaded(2);
  std::atomic<int> exchanges = 0;
  std::atomic<int> early_exchanges = 0;
  const auto start = [&](int rank, std::unique_ptr<Collectives> collectives) {
    if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    const auto count = [&] { ++(loaded.try_wait() ? exchanges : early_exchanges); };
    return StartRank(model, plan, rank, OneCpuThread().value(),
                     std::make_unique<WatchedCollectives>(std::move(collectives), false, count),
                     nullptr, {.await_peers = [&] { loaded.arrive_and_wait(); }});
  };
  ASSERT_OK(RunScript(plan, PromptAndReply(plan), start));
  EXPECT_EQ(early_exchanges, 0);
  EXPECT_GT(exchanges, 0);
}

// Rank 1 stands for a card that rounds differently: it blends the hyper-connections for the experts
// with weights whose last bits differ.
TEST(MachinesTest, UnlikeCardsRouteTheSameInput) {
  const TestModel weights = ReadReference("qwen4exp");
  TestModel rounded = weights;
  for (auto& [name, tensor] : rounded.tensors) {
    if (!name.ends_with("hc_ffn_up.weight")) continue;
    for (size_t i = 0; i < tensor.bytes.size(); i += 2) tensor.bytes[i] ^= 1;
  }
  const ModelFolder folder;
  const ModelSpec model = OpenModel(ReferencePath("qwen4exp")).value();
  const ModelSpec other = OpenModel(folder.WriteGguf(rounded)).value();
  for (const char* split : {"tensor", "expert"}) {
    SCOPED_TRACE(split);
    v1::Plan plan = DividedPlan(model, {1, 1, 1});
    ASSERT_OK(SplitModel(model, split, {1, 1, 1}, plan));
    const Script script = PromptAndReply(plan);
    const auto run = [&](bool is_unlike) {
      const auto start = [&](int rank, std::unique_ptr<Collectives> collectives) {
        return StartRank(rank == 1 ? other : model, plan, rank, OneCpuThread().value(),
                         std::make_unique<WatchedCollectives>(std::move(collectives), is_unlike),
                         nullptr);
      };
      return RunScript(plan, script, start).value()[0];
    };
    const Outputs alike = RunScript(model, plan, script).value()[0];
    ASSERT_NE(run(false).back().logprob(), alike.back().logprob());
    ExpectBitEqual(run(true), alike);
  }
}

#ifdef YOKE_CUDA
TEST(MachinesTest, CudaFetchesExpertsWhereLockedMemoryHasAnotherAddress) {
  SKIP_WITHOUT_CARD();
  const ModelSpec model = OpenModel(ReferencePath("qwen3moe")).value();
  for (const v1::PromptPath path : {v1::PROMPT_PATH_CPU, v1::PROMPT_PATH_OWN}) {
    v1::Plan plan = DividedPlan(model, {1});
    plan.mutable_ranks(0)->set_gpu(0);
    plan.mutable_ranks(0)->set_numa_node(-1);
    AddTiers(model, {.slots = 8, .path = path}, plan);
    plan.set_exact(true);  // Every miss is then fetched.
    const Script script = PromptAndReply(plan, path == v1::PROMPT_PATH_CPU ? 1 : 130);
    ASSERT_OK_AND_ASSIGN(const auto usual, RunScript(model, plan, script, OneCudaCard));

    const StandInCard wsl({.moves_registered_memory = true});
    const auto start = [&](int rank, std::unique_ptr<Collectives> /*none*/) {
      return StartRank(model, plan, rank, OneCudaCard().value(), nullptr, nullptr,
                       {.warn = [](const std::string& warning) { ADD_FAILURE() << warning; }});
    };
    ASSERT_OK_AND_ASSIGN(const auto moved, RunScript(plan, script, start));
    EXPECT_GT(StandInCard::moved_ranges(), 0);
    ExpectBitEqual(moved[0], usual[0]);
  }
}
#endif

}  // namespace
}  // namespace yoke::testing
