#include <atomic>
#include <future>
#include <latch>

#include "common/model/rank_layout.h"
#include "coordinator/plan/splits.h"
#include "kernels/miss_channel.h"
#include "kernels/sparse_attention.h"
#include "tests/common/models/test_model.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/ranks.h"
#include "tests/worker/tiered_plan.h"
#include "worker/graph_keys.h"

namespace yoke::testing {
namespace {

using namespace std::chrono_literals;

struct CallLog {
  int64_t allocated_bytes = 0;
  int64_t host_bytes = 0;
  int64_t lockable_bytes = 0;
  OpLimits limits;
  std::map<const std::byte*, int64_t> matrices;  // Where each was loaded, and its bytes.
  std::vector<int> graphs;
  int copies_in = 0;
  int copies_out = 0;
  int ops = 0;
};

// Notes what it is asked to do, and computes nothing.
class NotingBackend final : public Backend {
 public:
  explicit NotingBackend(CallLog& log) : log_(log) {}

  absl::Status Reserve(const OpLimits& limits) override {
    log_.limits = limits;
    return absl::OkStatus();
  }
  void UseScratch(std::byte*, const OpLimits&) override {}
  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    log_.allocated_bytes += bytes;
    return memory_->Allocate(bytes);
  }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override {
    log_.host_bytes += bytes;
    return memory_->AllocateHost(bytes);
  }
  absl::StatusOr<Buffer> PageLock(std::byte* memory, int64_t bytes) override {
    if (bytes > log_.lockable_bytes) return absl::ResourceExhaustedError("cannot page-lock");
    log_.lockable_bytes -= bytes;
    return memory_->PageLock(memory, bytes);
  }
  Matrix LoadMatrix(const HostMatrix& source, std::byte* destination) override {
    log_.matrices[destination] = source.rows * WeightBytes(source.type, source.columns);
    return {destination, source.type, source.rows, source.columns};
  }
  void CopyIn(const void*, void*, int64_t) override { ++log_.copies_in; }
  void CopyOut(const void*, void*, int64_t) override { ++log_.copies_out; }
  void Copy(const void*, void*, int64_t) override { Op(); }
  void Clear(void*, int64_t) override { Op(); }
  void LaunchGraph(int key, const std::function<void()>&) override { log_.graphs.push_back(key); }
  std::unique_ptr<Fence> MakeFence() override { return memory_->MakeFence(); }
  std::unique_ptr<CopyStream> MakeCopyStream() override { return memory_->MakeCopyStream(); }
  std::unique_ptr<UploadStream> MakeUploadStream() override { return memory_->MakeUploadStream(); }
  void* stream() override { return nullptr; }

  void Embed(const Batch&, const TokenTable&, const Matrix&, int, float, Rows) override { Op(); }
  void NormGemm(int, const Normed&, std::span<const Matrix>, Rows) override { Op(); }
  void Gemm(int, const Operand&, const Matrix&, const Sum&) override { Op(); }
  void BatchedGemm(int, const Operand&, std::span<const Matrix>, Rows) override { Op(); }
  Operand FusedAttention(const Batch&, Rows, const Attention&, const KvLayer&) override {
    return Op();
  }
  Operand GateUpGemm(int, const Normed&, const Matrix&, const Matrix&, const SwiGluForm&) override {
    return Op();
  }
  void Apply(const Batch&, const RowOp&) override { Op(); }
  Operand NewOperand(int) override { return {}; }
  void GatedDeltaRule(const Batch&, const DeltaRule&) override { Op(); }
  TopKIndices IndexerTopK(const Batch&, const IndexerProblem&) override {
    return Op(), TopKIndices();
  }
  void SparseAttention(const Batch&, const SparseAttentionProblem&) override { Op(); }
  Operand AttendPatches(const PatchHeads&, int, int) override { return Op(); }
  Routing Route(const Batch&, const Normed&, const Router&) override { return {Op()}; }
  Operand MoeGateUp(const Batch&, const Routing&, const Experts&) override { return Op(); }
  void MoeDown(const Batch&, const Routing&, const Operand&, const Experts&, const Sum&) override {
    Op();
  }
  void FetchExperts(std::span<const Fetch>, const Experts&, int) override { Op(); }
  void RequestExperts(const Batch&, const Normed&, const Routing&, const Experts&,
                      const MissRequest& request) override {
    // So that the host expects no requests.
    std::atomic_ref(request.channel->signals.closed).store(1);
    Op();
  }
  void RequestLookup(const Batch&, const TokenTable&, const LookupRequest& request) override {
    std::atomic_ref(request.link.signals->closed).store(1);
    Op();
  }
  void AddHostRows(int, const HostLink&, const Sum&) override { Op(); }
  void GatherRows(int, const int32_t*, Rows, Rows) override { Op(); }
  void Sample(int, const RowPlace*, Rows, const TokenTable&, const Sampling*,
              SampledToken*) override {
    Op();
  }
  void AppendTokens(int, const RowPlace*, const SampledToken*, const TokenTable&) override { Op(); }

 private:
  Operand Op() {
    ++log_.ops;
    return {};
  }

  CallLog& log_;
  std::unique_ptr<Backend> memory_ = OneCpuThread().value();
};

class StepRunnerTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(runner_, StartRank(model_, plan_, 0, std::make_unique<NotingBackend>(log_),
                                            nullptr, [&](int64_t loaded, int64_t total) {
                                              progress_.emplace_back(loaded, total);
                                            }));
  }

  absl::Status RunLastStep() {
    RETURN_IF_ERROR(runner_->Submit(script_.steps().back()));
    return runner_->NextReport().status();
  }

  const ModelSpec model_ = OpenModel(ReferencePath("qwen3moe-quant")).value();
  const v1::Plan plan_ = DividedPlan(model_, {1});
  const RankLayout layout_ = LayOutRank(model_, plan_, 0).value();
  Script script_{plan_};
  CallLog log_;
  std::vector<std::pair<int64_t, int64_t>> progress_;
  std::unique_ptr<StepRunner> runner_;
};

TEST_F(StepRunnerTest, GoesOnWithOneWarningIfPageLockingIsRefused) {
  v1::Plan plan = plan_;
  AddTiers(model_, {}, plan);
  std::vector<std::string> warnings;
  const RankSetting setting = {.warn = [&](const std::string& text) { warnings.push_back(text); }};
  plan.mutable_ranks(0)->set_numa_node(-1);
  EXPECT_OK(
      StartRank(model_, plan, 0, std::make_unique<NotingBackend>(log_), nullptr, nullptr, setting));
  EXPECT_THAT(warnings,
              ::testing::ElementsAre(::testing::HasSubstr("rank 0 has page-locked 0 MiB")));
}

TEST_F(StepRunnerTest, LocksInPiecesAndSoUsesAQuotaThatIsTooSmallForThePool) {
  v1::Plan plan = plan_;
  AddTiers(model_, {}, plan);
  plan.mutable_ranks(0)->set_numa_node(-1);
  const int64_t quota_bytes = layout_.weights.ExpertBytes() * 9 / 10;
  log_.lockable_bytes = quota_bytes;
  ASSERT_OK_AND_ASSIGN(const auto runner,
                       StartRank(model_, plan, 0, std::make_unique<NotingBackend>(log_), nullptr,
                                 nullptr, RankSetting()));
  EXPECT_GT(runner->pools().locked_bytes(), 0);
  EXPECT_EQ(runner->pools().locked_bytes(), quota_bytes - log_.lockable_bytes);
}

TEST_F(StepRunnerTest, ARefusedLockNamesTheRankAndWhatItHasLocked) {
  log_.lockable_bytes = 3 * kMib;
  NotingBackend backend(log_);
  std::string warnings;
  HostPools pools(backend, 5, [&](const std::string& text) { warnings += text; });
  std::byte* data = pools.Map("hot", 5 * kMib, -1).value().data;
  EXPECT_TRUE(pools.Lock(data, 2 * kMib));
  EXPECT_FALSE(pools.Lock(data + 2 * kMib, 2 * kMib));
  EXPECT_FALSE(pools.Lock(data + 4 * kMib, kMib));
  EXPECT_EQ(pools.locked_bytes(), 2 * kMib);
  EXPECT_THAT(warnings, ::testing::StartsWith("rank 5 has page-locked 2 MiB"));
}

TEST_F(StepRunnerTest, AllocatesExactlyWhatThePlannerCounts) {
  const int64_t fixed_bytes = layout_.weights.bytes + layout_.page_bytes * plan_.kv_pages();
  EXPECT_EQ(log_.allocated_bytes + log_.host_bytes + CpuScratchBytes(log_.limits, 1),
            fixed_bytes + layout_.working_bytes);
  v1::Plan gpu = plan_;
  gpu.mutable_ranks(0)->set_gpu(0);
  EXPECT_EQ(log_.allocated_bytes + CudaScratchBytes(log_.limits),
            fixed_bytes + LayOutRank(model_, gpu, 0)->working_bytes);
}

TEST_F(StepRunnerTest, LoadsMatricesAlignedApartAndWithProgress) {
  const std::byte* start = log_.matrices.begin()->first;
  const std::byte* end = start;
  for (const auto& [data, bytes] : log_.matrices) {
    EXPECT_EQ((data - start) % kAlignmentBytes, 0);
    EXPECT_GE(data, end);
    end = data + bytes;
  }
  EXPECT_LE(end - start, layout_.weights.bytes);
  EXPECT_GE(progress_.size(), log_.matrices.size());
  EXPECT_TRUE(std::ranges::is_sorted(progress_));
  EXPECT_EQ(progress_.back(), std::pair(layout_.weights.bytes, layout_.weights.bytes));
}

TEST_F(StepRunnerTest, ADecodeStepIsOneCopyInOneGraphAndOneCopyOut) {
  EXPECT_THAT(log_.graphs,
              ::testing::ElementsAre(VerifyKey(2), VerifyKey(4), VerifyKey(8), 1, 2, 3, 4, 7));
  script_.Step();
  for (int slot = 0; slot < 5; ++slot) script_.Admit(slot, {1, 2}).Chunk(slot, 2, 1);
  ASSERT_OK(RunLastStep());
  log_ = {};
  script_.Step();
  for (int slot = 0; slot < 5; ++slot) script_.Chunk(slot, 1, 1);
  ASSERT_OK(RunLastStep());
  EXPECT_THAT(log_.graphs, ::testing::ElementsAre(7));
  EXPECT_EQ(std::tuple(log_.copies_in, log_.copies_out, log_.ops), std::tuple(1, 1, 0));
}

TEST_F(StepRunnerTest, AVerifyBatchIsOneGraphUnlessNothingDrafts) {
  for (const auto& [speculate, offloads] :
       {std::pair<std::string, bool>{"auto", false}, {"auto", true}, {"off", true}}) {
    v1::Plan plan = plan_;
    plan.set_speculate(speculate);
    if (offloads) AddTiers(model_, {.slots = 8, .path = v1::PROMPT_PATH_CPU}, plan);
    ASSERT_OK_AND_ASSIGN(
        const auto runner,
        StartRank(model_, plan, 0, std::make_unique<NotingBackend>(log_), nullptr, nullptr));
    Script script(plan);
    std::vector<int> launched;
    for (const int rows : {2, 2, 4, 3, 8}) {
      log_.graphs.clear();
      ASSERT_OK(runner->Submit(
          script.Step().Admit(0, std::vector(rows, 7)).Chunk(0, rows, 1).steps().back()));
      ASSERT_OK(runner->NextReport());
      if (log_.graphs == std::vector{VerifyKey(rows)}) launched.push_back(rows);
    }
    EXPECT_EQ(launched, speculate == "off" ? std::vector<int>() : (std::vector{2, 2, 4, 8}));
  }
}

TEST_F(StepRunnerTest, ADecodeStepWithAnNgramTableDoesNotReadItsTokenBack) {
  const ModelSpec model = OpenModel(ReferencePath("qwen4exp")).value();
  const v1::Plan plan = DividedPlan(model, {1});
  ASSERT_OK_AND_ASSIGN(
      runner_, StartRank(model, plan, 0, std::make_unique<NotingBackend>(log_), nullptr, nullptr));
  Script script(plan);
  ASSERT_OK(runner_->Submit(script.Step().Admit(0, {1, 2}).Chunk(0, 2, 1).steps().back()));
  log_ = {};
  ASSERT_OK(runner_->Submit(script.Step().Chunk(0, 1, 1).steps().back()));
  EXPECT_EQ(std::tuple(log_.copies_in, log_.copies_out, log_.ops), std::tuple(1, 1, 0));
}

TEST(NgramStepTest, ATableThatCannotBeReadFailsTheStep) {
  for (const int rows : {1, 100}) {
    const ModelFolder folder;
    const std::filesystem::path path = folder.WriteGguf(ReadReference("qwen4exp"));
    const ModelSpec model = OpenModel(path).value();
    const v1::Plan plan = DividedPlan(model, {1});
    const auto runner = StartRank(model, plan, 0, OneCpuThread().value(), nullptr, nullptr).value();
    std::filesystem::resize_file(path, 0);
    Script script(plan);
    ASSERT_OK(runner->Submit(
        script.Step().Admit(0, std::vector(rows, 7)).Chunk(0, rows, 1).steps().back()));
    EXPECT_THAT(runner->NextReport().status(), FailsWith("cannot read the model's n-gram table"));
  }
}

TEST_F(StepRunnerTest, RefusesABadStepAndQueuesNothingOfIt) {
  using internal::Step;
  const Step good = script_.Step().Admit(1, {5, 6, 7}).Chunk(1, 3, 1).steps().back();
  const std::pair<void (*)(Step&), const char*> faults[] = {
      {[](Step& s) { s.mutable_admissions(0)->set_slot(7); }, "a slot is 7, outside 0 to 6"},
      {[](Step& s) { s.mutable_admissions(0)->set_tokens(1, 512); },
       "a token is 512, outside 0 to 511"},
      {[](Step& s) { s.mutable_admissions(0)->mutable_tokens()->Resize(257, 0); }, "tokens is 257"},
      {[](Step& s) { s.mutable_admissions(0)->set_prompt_length(4); }, "prompt_length is 4"},
      {[](Step& s) { s.mutable_admissions(0)->mutable_sampling()->set_top_logprobs(21); },
       "top_logprobs is 21"},
      {[](Step& s) { s.mutable_admissions(0)->mutable_sampling()->set_temperature(NAN); },
       "temperature is nan"},
      {[](Step& s) {
         s.mutable_admissions(0)->mutable_sampling()->add_logit_biases()->set_token(512);
       },
       "a biased token is 512"},
      {[](Step& s) { s.mutable_grants(0)->set_pages(0, 28); }, "a page is 28"},
      {[](Step& s) { s.mutable_grants(0)->set_first(1); }, "first page index is 1"},
      {[](Step& s) { s.mutable_grants(0)->add_pages(0); }, "granted pages is 5"},
      {[](Step& s) { s.mutable_chunks(0)->set_rows(4); },
       "ends at position 4, but slot 1 has 3 tokens"},
      {[](Step& s) { s.mutable_chunks(0)->set_position(-1); }, "position is -1"},
      {[](Step& s) { s.mutable_chunks(0)->set_outputs(4); }, "outputs is 4"},
      {[](Step& s) { *s.add_chunks() = s.chunks(0); }, "slot 1 has two chunks"},
      {[](Step& s) { s.mutable_chunks(0)->add_tokens(512); }, "a token is 512"},
      {[](Step& s) { s.mutable_chunks(0)->mutable_tokens()->Resize(4, 0); }, "of tokens is 4"},
      {[](Step& s) { s.mutable_draft(); }, "both chunks and drafting"},
      {[](Step& s) { s.clear_chunks(), s.mutable_draft(); }, "number of drafts is 0"},
      {[](Step& s) { s.clear_chunks(), s.mutable_draft()->add_sequences(); }, "length is 0"},
      {[](Step& s) { s.clear_grants(); }, "pages for 0"},
      {[](Step& s) { s.clear_admissions(); }, "slot 1 has 0 tokens"},
  };
  log_ = {};
  for (const auto& [spoil, message] : faults) {
    Step step = good;
    spoil(step);
    EXPECT_THAT(runner_->Submit(step), FailsWith(message));
  }
  script_.Step().Admit(2, std::vector<int>(256)).Chunk(2, 225, 0);
  EXPECT_THAT(RunLastStep(), FailsWith("number of rows is 225, outside 0 to 224"));
  EXPECT_EQ(log_.copies_in + log_.ops, 0);
  EXPECT_OK(runner_->Submit(good));
}

TEST_F(StepRunnerTest, RefusesToGoOnWithoutAWithheldToken) {
  script_.Step().WithholdTokens().Admit(0, {1, 2}).Chunk(0, 2, 1);
  ASSERT_OK(RunLastStep());
  internal::Step next = script_.Step().Feed(0, 9).steps().back();
  next.mutable_chunks(0)->clear_tokens();
  EXPECT_THAT(runner_->Submit(next), FailsWith("slot 0 has 2 tokens"));
  EXPECT_OK(RunLastStep());
}

TEST_F(StepRunnerTest, RunsAFewStepsAheadOfTheReports) {
  const auto submit = [&] { return runner_->Submit(script_.Step().steps().back()); };
  for (int i = 0; i < kStepsInFlight; ++i) ASSERT_OK(submit());
  std::future<absl::Status> one_more = std::async(std::launch::async, submit);
  EXPECT_EQ(one_more.wait_for(20ms), std::future_status::timeout);
  for (int number = 1; number <= kStepsInFlight + 1; ++number)
    EXPECT_EQ(runner_->NextReport()->number(), number);
  EXPECT_OK(one_more.get());
}

TEST_F(StepRunnerTest, AbortEndsAWaitForAReport) {
  auto report = std::async(std::launch::async, [&] { return runner_->NextReport().status(); });
  EXPECT_EQ(report.wait_for(20ms), std::future_status::timeout);
  runner_->Abort();
  EXPECT_TRUE(absl::IsAborted(report.get()));
  EXPECT_TRUE(absl::IsAborted(runner_->Submit({})));
}

class ImageStepTest : public ::testing::Test {
 protected:
  static constexpr int kTokens = 6;

  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(model_.vision, OpenVision("tests/data/images/mmproj-F16.gguf", model_));
    plan_.set_image_tokens(kTokens);
    ASSERT_OK_AND_ASSIGN(runner_, StartRank(model_, plan_, 0, std::make_unique<NotingBackend>(log_),
                                            nullptr, nullptr));
  }

  // Admits a prompt with an image from position 1 on, and runs some of its rows.
  internal::Step ImageStep(int32_t key, int position, int rows) {
    internal::Step step =
        script_.Step().Admit(0, std::vector<int>(9)).Chunk(0, rows, 1).steps().back();
    internal::Image& image = *step.mutable_admissions(0)->add_images();
    image.set_position(1);
    image.set_height(2);
    image.set_width(3);
    image.set_key(key);
    internal::Chunk& chunk = *step.mutable_chunks(0);
    chunk.set_position(position);
    (*chunk.add_images() = image).mutable_pixels()->resize(size_t{kTokens} * 32 * 32 * 3);
    return step;
  }

  int OpsOf(const internal::Step& step) {
    log_.ops = 0;
    EXPECT_OK(runner_->Submit(step));
    EXPECT_OK(runner_->NextReport());
    return log_.ops;
  }

  ModelSpec model_ = OpenModel("tests/data/images/qwen35moe.gguf").value();
  v1::Plan plan_ = DividedPlan(model_, {1});
  Script script_{plan_};
  CallLog log_;
  std::unique_ptr<StepRunner> runner_;
};

TEST_F(ImageStepTest, AllocatesExactlyWhatThePlannerCounts) {
  const RankLayout layout = LayOutRank(model_, plan_, 0).value();
  EXPECT_EQ(log_.allocated_bytes + log_.host_bytes + CpuScratchBytes(log_.limits, 1),
            layout.weights.bytes + layout.page_bytes * plan_.kv_pages() + layout.working_bytes);
}

TEST_F(ImageStepTest, OnlyOneRankHoldsTheEncoder) {
  for (const char* split : {"tensor", "layer", "expert"}) {
    v1::Plan plan = DividedPlan(model_, {1, 1, 1});
    plan.set_image_tokens(kTokens);
    ASSERT_OK(SplitModel(model_, split, {1, 1, 1}, plan));
    const auto encodes = [&](int rank) {
      return LayOutRank(model_, plan, rank)->vision.has_value();
    };
    EXPECT_EQ(std::ranges::count_if(std::array{0, 1, 2}, encodes), 1) << split;
  }
}

TEST_F(ImageStepTest, AnImageUnderWayIsEncodedOnceWhileOthersPass) {
  const int encoding = OpsOf(ImageStep(-1, 0, 3));
  for (int i = 0; i < 2 * kKeptImages; ++i) EXPECT_EQ(OpsOf(ImageStep(-2 - i, 0, 8)), encoding);
  EXPECT_LT(OpsOf(ImageStep(-1, 3, 5)), encoding);
  EXPECT_EQ(OpsOf(ImageStep(-2, 0, 8)), encoding);
}

TEST_F(ImageStepTest, ALoneRowOfAnImageIsNoDecodeStep) {
  log_.graphs.clear();
  EXPECT_GT(OpsOf(ImageStep(-1, 6, 1)), 0);
  EXPECT_THAT(log_.graphs, ::testing::IsEmpty());
}

TEST_F(ImageStepTest, RefusesImagesThatDoNotFit) {
  using internal::Step;
  const std::pair<void (*)(Step&), const char*> faults[] = {
      {[](Step& s) { s.mutable_chunks(0)->mutable_images(0)->set_pixels("a"); }, "bytes is 1"},
      {[](Step& s) { s.mutable_chunks(0)->mutable_images(0)->set_width(4); }, "width is 4"},
      {[](Step& s) { s.mutable_chunks(0)->mutable_images(0)->set_key(0); }, "key is 0"},
      {[](Step& s) { s.mutable_chunks(0)->mutable_images(0)->set_position(3); },
       "outside its chunk"},
      {[](Step& s) { s.mutable_admissions(0)->mutable_images(0)->set_position(4); }, "end is 10"},
      {[](Step& s) { *s.mutable_admissions(0)->add_images() = s.chunks(0).images(0); },
       "position is 1"},
  };
  for (const auto& [spoil, message] : faults) {
    Step step = ImageStep(-1, 0, 3);
    spoil(step);
    EXPECT_THAT(runner_->Submit(step), FailsWith(message));
  }
}

TEST(PipelineTest, TheFirstStageEndsAStepBeforeTheLastBeginsIt) {
  const ModelSpec model = OpenModel(ReferencePath("llama")).value();
  v1::Plan plan = DividedPlan(model, {1, 1});
  ASSERT_OK(SplitModel(model, "layer", {1, 1}, plan));
  Script script(plan);
  script.Step().WithholdTokens().Admit(0, {1, 2}).Chunk(0, 2, 1);
  std::promise<void> first_has_ended;
  std::latch both_have_ended(2);
  OnEachRank(2, [&](int rank, std::unique_ptr<Collectives> collectives) {
    const auto runner =
        StartRank(model, plan, rank, OneCpuThread().value(), std::move(collectives), nullptr)
            .value();
    if (rank == 1) {
      EXPECT_EQ(first_has_ended.get_future().wait_for(30s), std::future_status::ready);
    }
    EXPECT_OK(runner->Submit(script.steps()[0]));
    EXPECT_EQ(runner->NextReport()->outputs_size(), rank);
    if (rank == 0) first_has_ended.set_value();
    both_have_ended.arrive_and_wait();
  });
}

TEST(LostRankTest, FailsTheOthersInsteadOfHangingThem) {
  const ModelSpec model = OpenModel(ReferencePath("llama")).value();
  const v1::Plan plan = DividedPlan(model, {1, 1, 1});
  Script script(plan);
  script.Step().Admit(0, {1, 2}).Chunk(0, 2, 1);
  OnEachRank(3, [&](int rank, std::unique_ptr<Collectives> collectives) {
    ASSERT_OK_AND_ASSIGN(const auto runner, StartRank(model, plan, rank, OneCpuThread().value(),
                                                      std::move(collectives), nullptr));
    if (rank == 1) return;
    ASSERT_OK(runner->Submit(script.steps()[0]));
    EXPECT_THAT(runner->NextReport().status(), FailsWith("a rank has stopped"));
  });
}

}  // namespace
}  // namespace yoke::testing
