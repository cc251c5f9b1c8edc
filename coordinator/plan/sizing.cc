#include "coordinator/plan/sizing.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/affinity.h"
#include "common/arithmetic.h"
#include "common/op_limits.h"
#include "coordinator/plan/pools.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

constexpr int kDefaultParallel = 16;

// A large step gives each expert enough rows to fill tensor-core tiles. A CPU is limited by
// arithmetic long before that, and a larger step would only delay the other requests.
constexpr int kGpuStepRows = 8192;
constexpr int kCpuStepRows = 256;
constexpr int kFewestStepRows = 64;
// Steps grow past this only with memory that the context does not want.
constexpr int kEfficientStepRows = 2048;

// Unless --ram-mib says how much RAM is Yoke's, CPU ranks put only half of the spare RAM into KV
// beyond the first few pages, and go past one context only while that is cheap.
constexpr int64_t kBasicCpuPages = 4096 / kPageTokens;
constexpr int64_t kCheapCpuKvBytes = 2048 * kMib;

// Tries sizes on a plan whose split is fixed.
class Sizer {
 public:
  Sizer(const ModelSpec& model, const PlanOptions& options, const std::vector<Pool>& pools,
        v1::Plan plan)
      : model_(model),
        options_(options),
        pools_(pools),
        plan_(std::move(plan)),
        on_gpus_(plan_.ranks(0).gpu() >= 0),
        is_modest_(!on_gpus_ && !options.ram_mib) {
    plan_.set_parallel(options.parallel.value_or(kDefaultParallel));
  }

  absl::StatusOr<v1::Plan> Finish() && {
    const int least = options_.context.value_or(std::min(model_.trained_context, kPageTokens));
    if (!Fits(least, kFewestStepRows)) return Shortfall();
    const int context = options_.context ? least : DefaultContext(least);
    int rows = on_gpus_ ? kGpuStepRows : kCpuStepRows;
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
    footprints_ = MeasureRanks(model_, plan_);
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
      const Footprint& need = on_gpus_ ? footprints_[rank].vram : footprints_[rank].ram;
      v1::MemoryBudget& budget = *plan_.mutable_ranks(rank)->mutable_memory();
      budget.set_weight_bytes(need.weight_bytes);
      budget.set_kv_bytes(need.page_bytes * plan_.kv_pages());
      budget.set_working_bytes(need.working_bytes);
      budget.set_runtime_bytes(need.runtime_bytes);
    }
  }

  absl::Status Shortfall() const {
    const auto needed_bytes = [&](const Pool& pool) {
      const Footprint need = DrawOn(pool, footprints_);
      return need.fixed_bytes() + ContextPages() * need.page_bytes;
    };
    const Pool& pool = *std::ranges::max_element(
        pools_, {}, [&](const Pool& each) { return needed_bytes(each) - each.free_bytes; });
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the model does not fit in %s: with a context of %d tokens it needs %s there, of which %d "
        "MiB are weights, but only %s are free to use",
        pool.name, plan_.context(), FormatBytes(needed_bytes(pool)),
        DrawOn(pool, footprints_).weight_bytes / kMib, FormatBytes(pool.free_bytes)));
  }

  const ModelSpec& model_;
  const PlanOptions& options_;
  const std::vector<Pool>& pools_;
  v1::Plan plan_;
  const bool on_gpus_;
  const bool is_modest_;
  std::vector<RankFootprint> footprints_;  // Of the sizes in the plan.
};

// Every rank waits for the slowest. GPUs are taken to be equally fast, and so are cores.
std::vector<double> WeightsBySpeed(const v1::Plan& plan) {
  std::vector<double> weights;
  for (const v1::RankPlan& rank : plan.ranks()) {
    weights.push_back(rank.gpu() >= 0 ? 1 : static_cast<double>(ParseCpuList(rank.cpus())->size()));
  }
  return weights;
}

std::vector<double> WeightsByMemory(const std::vector<Pool>& pools, const v1::Plan& plan) {
  const bool on_gpus = plan.ranks(0).gpu() >= 0;
  std::vector<double> weights(plan.ranks_size(), std::numeric_limits<double>::max());
  for (const Pool& pool : pools) {
    if (pool.is_vram != on_gpus) continue;
    // A pool of all the ranks says nothing about who should hold more.
    const bool is_common = pool.ranks.size() == weights.size();
    const int64_t part = is_common ? pool.free_bytes : pool.free_bytes / std::ssize(pool.ranks);
    const auto room = static_cast<double>(std::max<int64_t>(part - RuntimeBytes(plan), 1));
    for (const int rank : pool.ranks) weights[rank] = std::min(weights[rank], room);
  }
  return weights;
}

}  // namespace

absl::StatusOr<v1::Plan> SizePlan(const v1::Topology& topology, const ModelSpec& model,
                                  const PlanOptions& options, const v1::Plan& placed) {
  const std::vector<Pool> pools = MakePools(topology, options, placed);
  const auto size = [&](const std::vector<double>& weights) -> absl::StatusOr<v1::Plan> {
    v1::Plan plan = placed;
    RETURN_IF_ERROR(
        SplitModel(model, options.split == "auto" ? "tensor" : options.split, weights, plan));
    return Sizer(model, options, pools, std::move(plan)).Finish();
  };
  absl::StatusOr<v1::Plan> fast = size(WeightsBySpeed(placed));
  if (fast.ok() && fast->context() == options.context.value_or(model.trained_context)) return fast;

  // Uneven shares are slower, so they must buy a much longer context.
  absl::StatusOr<v1::Plan> roomy = size(WeightsByMemory(pools, placed));
  if (fast.ok() && (!roomy.ok() || roomy->context() < fast->context() + fast->context() / 2)) {
    return fast;
  }
  return roomy;
}

}  // namespace yoke
