// What requests get from real workers.
#include <cmath>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "tests/coordinator/engine/rig/engine_rig.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::Client;
using testing::FailsWith;
using testing::ReferenceEngine;

class RanksTest : public ::testing::TestWithParam<int> {};

TEST_P(RanksTest, MatchTheReference) {
  const auto reference = nlohmann::json::parse(std::ifstream("tests/data/reference/qwen3moe.json"));
  EngineOptions options = ReferenceEngine({.ranks = GetParam()});
  options.plan.set_step_rows(77);
  const auto engine = Engine::Start(options);
  const Client greedy(
      *engine,
      {.prompt = reference["greedy"]["prompt"], .max_tokens = 32, .sampling = {.temperature = 0}});
  const Client scored(*engine,
                      {.prompt = reference["tokens"], .max_tokens = 0, .score_prompt = true});
  ASSERT_OK(engine->WaitUntilReady());

  EXPECT_EQ(greedy.AwaitTokens(), reference["greedy"]["tokens"].get<std::vector<int32_t>>());
  const std::vector<float> expected = reference["next_logprob"];
  const std::vector<ScoredToken>& scores = scored.AwaitEnd().prompt_scores;
  ASSERT_EQ(scores.size(), expected.size());
  // The reference files' limit for a float16 KV cache.
  for (size_t i = 0; i < scores.size(); ++i) EXPECT_NEAR(scores[i].logprob, expected[i], 0.05) << i;
}

INSTANTIATE_TEST_SUITE_P(, RanksTest, ::testing::Values(1, 2, 3));

TEST(ServingTest, PreemptedRequestsGetTheTokensThatTheyGetAlone) {
  EngineOptions options = ReferenceEngine({.ranks = 2, .context = 256, .parallel = 4});
  options.plan.set_kv_pages(6);
  const auto engine = Engine::Start(options);
  const auto request = [](int i) {
    return TokenRequest{
        .prompt = std::vector<int32_t>(5 + 9 * i, i),
        .max_tokens = 150,
        .sampling = {.frequency_penalty = 0.5F, .top_k = 40, .seed = static_cast<uint64_t>(i)}};
  };
  constexpr int kRequests = 5;
  std::vector<Client> together;
  together.reserve(kRequests);
  for (int i = 0; i < kRequests; ++i) together.emplace_back(*engine, request(i));
  for (const Client& client : together) EXPECT_EQ(client.AwaitTokens().size(), 150);
  EXPECT_GT(engine->status().scheduler.preemptions, 0);
  for (int i = 0; i < kRequests; ++i) {
    EXPECT_EQ(Client(*engine, request(i)).AwaitTokens(), together[i].AwaitTokens()) << i;
  }
}

TEST(ServingTest, ALogitBiasHoldsUnderSplitsDraftsAndPreemption) {
  for (const char* split : {"tensor", "layer"}) {
    EngineOptions options =
        ReferenceEngine({.ranks = 2, .split = split, .context = 256, .parallel = 3});
    options.plan.set_speculate("on");
    options.plan.set_kv_pages(4);
    const auto engine = Engine::Start(options);
    // Each request may draw only its own two tokens, and the last has no bias.
    const auto request = [](int i) {
      TokenRequest request = {.prompt = {1, 2, i}, .max_tokens = 200};
      if (i < 3) request.sampling.logit_bias = {{i, 100}, {511 - i, 100}};
      return request;
    };
    const std::vector<int32_t> unbiased = Client(*engine, request(3)).AwaitTokens();
    const std::array together = {Client(*engine, request(0)), Client(*engine, request(1)),
                                 Client(*engine, request(2)), Client(*engine, request(3))};
    EXPECT_EQ(together[3].AwaitTokens(), unbiased) << "a slot keeps no earlier bias";
    for (int i = 0; i < 3; ++i) {
      EXPECT_THAT(together[i].AwaitTokens(), ::testing::Each(::testing::AnyOf(i, 511 - i)));
      EXPECT_EQ(Client(*engine, request(i)).AwaitTokens(), together[i].AwaitTokens());
    }
    EXPECT_GT(engine->status().scheduler.preemptions, 0);
    EXPECT_GT(engine->status().scheduler.drafts.accepted_tokens, 0);
  }
}

TEST(ServingTest, ABadOrCancelledRequestLeavesTheOthersRunning) {
  const auto engine = Engine::Start(ReferenceEngine({.context = 30000, .parallel = 1}));
  const Client endless(*engine, {.prompt = {1, 2, 3}});
  const Client waiting(*engine, {.prompt = {4}, .max_tokens = 5});
  EXPECT_THAT(engine->Submit({.prompt = {512}}, nullptr), FailsWith("ids 0 to 511"));
  endless.AwaitFirstUpdate();
  engine->Cancel(endless.id());
  EXPECT_EQ(endless.AwaitEnd().ending, Ending::kCancelled);
  EXPECT_EQ(waiting.AwaitTokens().size(), 5);
}

// Allows the even tokens. After `quick_masks`, Allowed waits for the gate.
class GatedConstraint final : public TokenConstraint {
 public:
  GatedConstraint(int quick_masks, std::shared_future<void> gate)
      : quick_masks_(quick_masks), gate_(std::move(gate)) {}

  const std::vector<uint32_t>& Allowed() override {
    if (quick_masks_-- == 0) {
      is_stuck.set_value();
      gate_.wait();
    }
    return mask_;
  }
  bool Advance(int32_t token) override { return token % 2 == 0; }
  std::shared_ptr<TokenConstraint> Fork() override {
    return std::make_shared<GatedConstraint>(quick_masks_, gate_);
  }

  std::promise<void> is_stuck;

 private:
  int quick_masks_;
  std::shared_future<void> gate_;
  std::vector<uint32_t> mask_ = std::vector<uint32_t>(16, 0x55555555);
};

TEST(ServingTest, AStuckMaskHoldsUpNoOtherReplyNorACancelNorAStop) {
  std::promise<void> gate;
  const std::shared_future<void> opened = gate.get_future();
  const auto engine = Engine::Start(ReferenceEngine({.parallel = 3}));
  const auto stuck_after = [&](int masks) {
    const auto constraint = std::make_shared<GatedConstraint>(masks, opened);
    const std::future<void> is_stuck = constraint->is_stuck.get_future();
    Client client(*engine, {.prompt = {1, 2, 3}, .constraint = constraint});
    is_stuck.wait();
    return client;
  };
  const Client cancelled = stuck_after(5);
  const Client stopped = stuck_after(0);
  const Client free(*engine, {.prompt = {4},
                              .max_tokens = 40,
                              .constraint = std::make_shared<GatedConstraint>(40, opened)});
  EXPECT_EQ(std::ranges::count(free.AwaitTokens(), 0, [](int32_t token) { return token % 2; }), 40);
  engine->Cancel(cancelled.id());
  EXPECT_EQ(cancelled.AwaitTokens().size(), 5);
  engine->Stop();
  EXPECT_THAT(stopped.AwaitEnd().failure, FailsWith("stopping"));
  gate.set_value();
}

TEST(ServingTest, TheStatusIsNeverBehindWhatAClientHasSeen) {
  std::promise<SchedulerStatus> at_end;
  int64_t tokens = 0;
  const auto engine = Engine::Start(ReferenceEngine({}));
  ASSERT_OK(engine->Submit({.prompt = {1, 2, 3}, .max_tokens = 5}, [&](const TokenUpdate& update) {
    const SchedulerStatus status = engine->status().scheduler;
    tokens += std::ssize(update.tokens);
    EXPECT_GE(status.generated_tokens, tokens);
    if (update.ending) at_end.set_value(status);
  }));
  const SchedulerStatus status = at_end.get_future().get();
  EXPECT_EQ(status.generated_tokens, 5);
  EXPECT_EQ(status.running, 0);
}

TEST(ServingTest, ProgressEndsAtThePlannedBytes) {
  const EngineOptions options = ReferenceEngine({.ranks = 2});
  const auto engine = Engine::Start(options);
  ASSERT_OK(engine->WaitUntilReady());
  const int64_t planned =
      options.plan.ranks(0).memory().weight_bytes() + options.plan.ranks(1).memory().weight_bytes();
  EXPECT_EQ(LoadedAndTotalBytes(engine->status().ranks), std::pair(planned, planned));
}

}  // namespace
}  // namespace yoke
