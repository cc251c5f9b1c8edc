#include "coordinator/plan/sizing.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"

namespace yoke {
namespace {

// Unless --ram-mib says how much RAM is Yoke's, CPU ranks put only half of the spare RAM into KV
// beyond the first few pages, and go past one context only while that is cheap.
constexpr int64_t kBasicCpuPages = 4096 / kPageTokens;
constexpr int64_t kCheapCpuKvBytes = 2048 * kMib;

// Tries sizes on a plan whose split is fixed.
class Sizer {
 public:
  Sizer(const PlanInputs& inputs, const std::vector<Pool>& pools, v1::Plan plan)
      : model_(inputs.model),
        options_(inputs.options),
        pools_(pools),
        plan_(std::move(plan)),
        on_gpus_(plan_.ranks(0).gpu() >= 0),
        is_modest_(!on_gpus_ && !options_.ram_mib) {
    plan_.set_parallel(inputs.Parallel());
  }

  absl::StatusOr<v1::Plan> Finish() && {
    const int least = options_.context.value_or(std::min(model_.trained_context, kPageTokens));
    if (!Fits(least, kFewestStepRows)) return Shortfall(pools_, footprints_, least);
    const int context = options_.context ? least : DefaultContext(least);
    int rows = !on_gpus_ ? kCpuStepRows : plan_.exact() ? kEfficientStepRows : kGpuStepRows;
    while (!Fits(context, rows)) rows /= 2;
    SetBudgets();
    return std::move(plan_);
  }

 private:
  // Leaves these sizes in the plan.
  bool Fits(int context, int step_rows) {
    const int64_t all_tokens = int64_t{context} * plan_.parallel();
    plan_.set_context(context);
    plan_.set_step_rows(
        static_cast<int>(std::clamp<int64_t>(step_rows, plan_.parallel(), all_tokens)));
    footprints_ = layouts_.Measure();
    return ContextPages() <= (options_.context ? PagesThatFit() : PagesToOffer());
  }

  int64_t ContextPages() const { return DivideUp(plan_.context(), kPageTokens); }

  int64_t PagesThatFit() const {
    int64_t pages = std::numeric_limits<int32_t>::max();
    for (const Pool& pool : pools_) {
      const Footprint need = DrawOn(pool, footprints_);
      const int64_t spare_bytes = pool.free_bytes - need.fixed_bytes();
      if (spare_bytes < 0) return 0;
      if (need.page_bytes > 0) pages = std::min(pages, spare_bytes / need.page_bytes);
    }
    return pages;
  }

  int64_t PagesToOffer() const {
    const int64_t pages = PagesThatFit();
    return is_modest_ ? std::max(pages / 2, std::min(pages, kBasicCpuPages)) : pages;
  }

  // The trained length, or else the most whole pages that fit.
  int LongestContext(int step_rows) {
    if (Fits(model_.trained_context, step_rows)) return model_.trained_context;
    int fitting = 0;
    for (int too_many = DivideUp(model_.trained_context, kPageTokens); too_many - fitting > 1;) {
      const int pages = (fitting + too_many) / 2;
      (Fits(pages * kPageTokens, step_rows) ? fitting : too_many) = pages;
    }
    return fitting * kPageTokens;
  }

  // Gives up at most a quarter of the context for steps of an efficient size.
  int DefaultContext(int least) {
    const int longest = LongestContext(kFewestStepRows);
    for (int rows = on_gpus_ ? kEfficientStepRows : kCpuStepRows; rows > kFewestStepRows;
         rows /= 2) {
      const int context = LongestContext(rows);
      if (context >= std::max(longest - longest / 4, least)) return context;
    }
    return longest;
  }

  void SetBudgets() {
    int64_t pages = std::min(PagesToOffer(), ContextPages() * plan_.parallel());
    if (is_modest_) {
      int64_t page_bytes = 0;
      for (const RankFootprint& rank : footprints_) page_bytes += rank.ram.page_bytes;
      pages = std::min(pages, kCheapCpuKvBytes / page_bytes);
    }
    plan_.set_kv_pages(static_cast<int>(std::max(pages, ContextPages())));
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      *plan_.mutable_ranks(rank)->mutable_memory() =
          MakeBudget(footprints_[rank].device(), plan_.kv_pages());
    }
  }

  const ModelSpec& model_;
  const PlanOptions& options_;
  const std::vector<Pool>& pools_;
  v1::Plan plan_;
  const TrialLayouts layouts_{model_, plan_};
  const bool on_gpus_;
  const bool is_modest_;
  std::vector<RankFootprint> footprints_;  // Of the sizes in the plan.
};

}  // namespace

// Without checkpoints, a model with state would compute every turn from its start.
int64_t ReservedParkedPages(const PlanInputs& inputs, const std::vector<RankFootprint>& ranks,
                            int context) {
  constexpr int kLeastCheckpoints = 6;
  const std::optional<int64_t> mib = inputs.options.conversation_cache_mib;
  return mib ? ParkedPagesIn(*mib, ranks) : kLeastCheckpoints * PagesPerCheckpoint(ranks, context);
}

absl::Status SizeParking(const PlanInputs& inputs, const std::vector<Pool>& pools, v1::Plan& plan) {
  constexpr int kUsualContexts = 2;
  constexpr int kUsualCheckpoints = 32;
  constexpr int64_t kMostPages = 1 << 22;
  constexpr int64_t kMostCheckpoints = 1024;
  const std::optional<int64_t> given_mib = inputs.options.conversation_cache_mib;
  const std::vector<RankFootprint> ranks = MeasureRanks(inputs.model, plan);
  const int64_t checkpoint_pages = PagesPerCheckpoint(ranks, plan.context());
  const int64_t reserved = ReservedParkedPages(inputs, ranks, plan.context());
  const int64_t usual = std::max(kUsualContexts * DivideUp<int64_t>(plan.context(), kPageTokens),
                                 kUsualCheckpoints * checkpoint_pages);
  int64_t pages = std::min(given_mib ? reserved : usual, kMostPages);
  for (const Pool& pool : pools) {
    const int64_t page_bytes = ParkedPageBytes(pool, ranks);
    if (page_bytes == 0) continue;
    const int64_t spare_bytes =
        pool.free_bytes - MakeBudget(DrawOn(pool, ranks), plan.kv_pages()).total_bytes();
    if (!given_mib) {
      const int64_t all = spare_bytes / page_bytes;
      pages = std::min({pages, all, std::max(inputs.options.ram_mib ? all : all / 2, reserved)});
    } else if (pages * page_bytes > spare_bytes) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the conversation cache does not fit in %s: it needs %s there, but only %s are left",
          pool.name, FormatBytes(pages * page_bytes), FormatBytes(spare_bytes)));
    }
  }
  plan.set_parked_pages(static_cast<int>(pages));
  if (checkpoint_pages > 0) {
    plan.set_parked_states(static_cast<int>(std::min(pages / checkpoint_pages, kMostCheckpoints)));
  }
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    plan.mutable_ranks(rank)->mutable_memory()->set_parked_bytes(
        pages * ranks[rank].device().page_bytes + plan.parked_states() * ranks[rank].state_bytes);
  }
  return absl::OkStatus();
}

void SetTrialSizes(const PlanInputs& inputs, v1::Plan& plan) {
  plan.set_context(inputs.WantedContext());
  plan.set_parallel(inputs.Parallel());
  plan.set_step_rows(plan.ranks(0).gpu() >= 0 ? kEfficientStepRows : kCpuStepRows);
}

absl::StatusOr<v1::Plan> SizePlan(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                  v1::Plan plan) {
  return Sizer(inputs, pools, std::move(plan)).Finish();
}

}  // namespace yoke
