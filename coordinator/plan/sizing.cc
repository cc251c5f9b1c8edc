#include "coordinator/plan/sizing.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "common/model/cache_layout.h"

namespace yoke {
namespace {

// Steps grow this far only with memory that the context does not need. With offloading, each chunk
// streams the absent experts anew, so larger ones still pay.
constexpr int kMostResidentRows = 8192;
constexpr int kMostOffloadedRows = 16384;

// CPU ranks that leave RAM to others take this much at most for KV beyond one context.
constexpr int64_t kCheapCpuKvBytes = 2048 * kMib;

int MostRows(const v1::Plan& plan, int most) {
  return OnGpus(plan) && !plan.exact() ? LegalRows(plan, most) : EfficientRows(plan);
}

}  // namespace

int LegalRows(const v1::Plan& plan, int wanted) {
  // Offloading leaves room for a prefill chunk beside a full batch of decode tokens.
  const int least = plan.parallel() * (plan.ranks(0).has_tiers() ? 2 : 1);
  const int64_t all_tokens = int64_t{plan.context()} * plan.parallel();
  return static_cast<int>(std::min<int64_t>(std::max(wanted, least), all_tokens));
}

int EfficientRows(const v1::Plan& plan) {
  return LegalRows(plan, OnGpus(plan) ? kGpuChunkRows : kCpuChunkRows);
}

void SetLeastSizes(const Demand& demand, Trial& trial) {
  v1::Plan& plan = trial.plan();
  plan.set_context(demand.context);
  plan.set_kv_pages(static_cast<int>(demand.kv_contexts * DivideUp(demand.context, kPageTokens)));
  const int fewest = LegalRows(plan, kFewestChunkRows);
  const int rows = demand.efficient_chunks ? EfficientRows(plan) : fewest;
  plan.set_step_rows(rows);
  if (!plan.ranks(0).tiers().has_cache()) return;
  // A chunk beyond `own_rows` borrows its activations from the expert cache.
  plan.set_own_rows(fewest);
  plan.set_step_rows(MostRows(plan, kMostOffloadedRows));
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const RankLayout& layout = trial.Layout(rank);
    plan.mutable_ranks(rank)->mutable_tiers()->mutable_cache()->set_bytes(
        std::max(LayOutCache(layout, plan).least_bytes, LayOutLoan(layout, rows).bytes));
  }
}

void GrowResidentPlan(const PlanInputs& inputs, Trial& trial) {
  v1::Plan& plan = trial.plan();
  for (int rows = MostRows(plan, kMostResidentRows); true; rows /= 2) {
    plan.set_step_rows(LegalRows(plan, rows));
    if (trial.Fits()) break;
  }
  const int parts = SpareMemoryParts(inputs.options, plan);
  int64_t pages = trial.PagesWithin(parts);
  if (parts > 1) {
    int64_t page_bytes = 0;
    for (const RankFootprint& rank : trial.Measure()) page_bytes += rank.ram.page_bytes;
    pages = std::min(pages, kCheapCpuKvBytes / page_bytes);
  }
  plan.set_kv_pages(std::max(static_cast<int>(pages), plan.kv_pages()));
}

void SetBudgets(Trial& trial) {
  v1::Plan& plan = trial.plan();
  const std::vector<double> ram_shares = RamShares(trial.pools(), plan.ranks_size());
  for (int index = 0; const RankFootprint& footprint : trial.Measure()) {
    const int64_t expert_bytes = trial.Layout(index).weights.ExpertBytes();
    v1::RankPlan& rank = *plan.mutable_ranks(index);
    rank.set_ram_share_bytes(static_cast<int64_t>(ram_shares[index++]));
    const Footprint& need = footprint.device();
    v1::MemoryBudget& budget = *rank.mutable_memory();
    budget.set_weight_bytes(need.weight_bytes);
    budget.set_kv_bytes(need.page_bytes * plan.kv_pages());
    budget.set_working_bytes(need.working_bytes);
    budget.set_runtime_bytes(need.runtime_bytes);
    budget.set_total_bytes(need.BytesWith(plan.kv_pages()));
    budget.set_parked_bytes(plan.parked_pages() * need.page_bytes +
                            plan.parked_states() * footprint.state_bytes);
    if (!rank.has_tiers()) continue;
    const v1::ExpertTiers& tiers = rank.tiers();
    const int64_t on_device =
        OnGpus(plan) ? tiers.cache().bytes() + tiers.cache().resident_bytes() : tiers.hot_bytes();
    const int64_t offloaded = std::max<int64_t>(expert_bytes - on_device, 0);
    budget.set_spilled_file_bytes(std::min(tiers.file_bytes(), offloaded));
    budget.set_spilled_ram_bytes(offloaded - budget.spilled_file_bytes());
  }
}

// Without checkpoints, a model with recurrent state would compute every turn from its start.
int64_t ReservedSwapPages(const PlanOptions& options, const std::vector<RankFootprint>& ranks,
                          int context) {
  constexpr int kLeastCheckpoints = 6;
  const std::optional<int64_t> mib = options.conversation_cache_mib;
  if (!mib) return kLeastCheckpoints * PagesPerCheckpoint(ranks, context);
  int64_t page_bytes = 0;
  for (const RankFootprint& rank : ranks) page_bytes += rank.swap_page_bytes;
  return *mib * kMib / page_bytes;
}

absl::Status SizeSwapSpace(const PlanOptions& options, Trial& trial) {
  constexpr int kUsualContexts = 2;
  constexpr int kUsualCheckpoints = 32;
  constexpr int64_t kMostPages = 1 << 22;
  constexpr int64_t kMostCheckpoints = 1024;
  v1::Plan& plan = trial.plan();
  const bool is_given = options.conversation_cache_mib.has_value();
  const std::vector<RankFootprint> ranks = trial.Measure();
  const int64_t checkpoint_pages = PagesPerCheckpoint(ranks, plan.context());
  const int64_t reserved = ReservedSwapPages(options, ranks, plan.context());
  const int64_t usual = std::max(kUsualContexts * DivideUp<int64_t>(plan.context(), kPageTokens),
                                 kUsualCheckpoints * checkpoint_pages);
  int64_t pages = std::min(is_given ? reserved : usual, kMostPages);
  for (const Pool& pool : trial.pools()) {
    const int64_t page_bytes = SwapPageBytes(pool, ranks);
    if (page_bytes == 0) continue;
    const int64_t spare_bytes = trial.SpareBytes(pool, ranks);
    if (!is_given) {
      const int64_t all = spare_bytes / page_bytes;
      pages = std::min({pages, all, std::max(options.ram_mib ? all : all / 2, reserved)});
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
  return absl::OkStatus();
}

}  // namespace yoke
