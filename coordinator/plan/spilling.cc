#include "coordinator/plan/spilling.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/model/cache_layout.h"
#include "common/model/sharding.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

// Each chunk of a prompt streams the absent experts anew, so chunks are worth making larger.
constexpr int kMostBorrowedRows = 16384;

// What these take of a device's room for experts, at most: KV for the default context, KV beyond
// one context, and the working memory that is never lent.
constexpr int kRoomPerContextByte = 4;
constexpr int kRoomPerSpareKvByte = 16;
int64_t MostOwnBytes(int64_t room) { return std::max(room / 32, std::min(room / 8, 128 * kMib)); }

// The rest of the cache follows the text, and is lent to prompts, whose every chunk may have to
// read the file.
constexpr int kAmpleChunkRows = 4096;
int64_t MostResidentBytes(int64_t cache_bytes, int64_t ample_loan_bytes) {
  return cache_bytes - std::clamp(ample_loan_bytes, cache_bytes / 4, cache_bytes / 2);
}

using Bytes = std::vector<int64_t>;  // By rank.

class Spiller {
 public:
  Spiller(const PlanInputs& inputs, const std::vector<Pool>& pools, v1::Plan plan)
      : inputs_(inputs),
        options_(inputs.options),
        pools_(pools),
        plan_(std::move(plan)),
        on_gpus_(plan_.ranks(0).gpu() >= 0),
        has_caches_(on_gpus_ || options_.expert_cache_slots) {
    plan_.set_parallel(inputs.Parallel());
    for (v1::RankPlan& rank : *plan_.mutable_ranks()) {
      v1::ExpertTiers& tiers = *rank.mutable_tiers();
      if (has_caches_)
        tiers.mutable_cache()->set_most_slots(options_.expert_cache_slots.value_or(0));
    }
    if (has_caches_) ShareLayers(inputs.model, std::vector<double>(plan_.ranks_size(), 1), plan_);
  }

  absl::StatusOr<v1::Plan> Finish() && {
    int context = inputs_.AmpleContext();
    while (!Fits(context) && !options_.context && context > kPageTokens) context /= 2;
    if (!Fits(context)) return Shortfall(pools_, layouts_.Measure(), context);
    SizeKv(context);
    if (!plan_.exact()) SizeOwnRows();
    if (has_caches_) SizeCaches();
    SizeRam();
    LimitStepToLoans();
    if (HasSharedPath(plan_)) BalanceSharedPath();
    SetBudgets();
    return std::move(plan_);
  }

 private:
  enum class Memory : uint8_t { kDevice, kHot, kCold };

  v1::ExpertTiers& Tiers(int rank) { return *plan_.mutable_ranks(rank)->mutable_tiers(); }
  bool HasCache(int rank) const { return plan_.ranks(rank).tiers().has_cache(); }
  const RankLayout& Layout(int rank) const { return layouts_.Of(rank); }

  Bytes ByRank(const std::function<int64_t(int)>& bytes_of) const {
    Bytes bytes(plan_.ranks_size());
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) bytes[rank] = bytes_of(rank);
    return bytes;
  }

  int64_t SpareBytes(const Pool& pool, const std::vector<RankFootprint>& ranks) const {
    return pool.free_bytes - MakeBudget(DrawOn(pool, ranks), plan_.kv_pages()).total_bytes() -
           ReservedParkedPages(inputs_, ranks, plan_.context()) * ParkedPageBytes(pool, ranks);
  }

  bool Fits() const {
    const std::vector<RankFootprint> ranks = layouts_.Measure();
    return std::ranges::all_of(pools_, [&](const Pool& pool) {
      return MakeBudget(DrawOn(pool, ranks), plan_.kv_pages()).total_bytes() <= pool.free_bytes;
    });
  }

  // Leaves room for a prompt beside a full batch.
  int LegalRows(int wanted) const {
    const int64_t all_tokens = int64_t{plan_.context()} * plan_.parallel();
    return static_cast<int>(std::min<int64_t>(std::max(wanted, 2 * plan_.parallel()), all_tokens));
  }

  // Without a cache to borrow from, those are all the rows.
  void SetOwnRows(int wanted) {
    has_caches_ ? plan_.set_own_rows(LegalRows(wanted)) : plan_.set_step_rows(LegalRows(wanted));
  }

  // Leaves this context in the plan, with the least of all else.
  bool Fits(int context) {
    plan_.set_context(context);
    plan_.set_kv_pages(DivideUp(context, kPageTokens));
    plan_.set_step_rows(LegalRows(!on_gpus_       ? kCpuStepRows
                                  : plan_.exact() ? kEfficientStepRows
                                                  : kMostBorrowedRows));
    SetOwnRows(kFewestStepRows);
    if (!has_caches_) return Fits();
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      Tiers(rank).mutable_cache()->set_bytes(LayOutCache(Layout(rank), plan_).least_bytes);
    }
    return Fits();
  }

  // Ranks that want more than a pool has left share it in proportion to their wants.
  Bytes Grant(Memory memory, const Bytes& wants) const {
    const std::vector<RankFootprint> ranks = layouts_.Measure();
    Bytes grants = wants;
    for (const Pool& pool : pools_) {
      if (pool.is_vram != (memory == Memory::kDevice && on_gpus_)) continue;
      const std::vector<int>& members = memory == Memory::kCold ? pool.guests : pool.ranks;
      int64_t wanted = 0;
      for (const int rank : members) wanted += wants[rank];
      const int64_t spare = std::max<int64_t>(SpareBytes(pool, ranks), 0);
      if (wanted <= spare) continue;
      const double part = static_cast<double>(spare) / static_cast<double>(wanted);
      for (const int rank : members) {
        const auto share = static_cast<int64_t>(part * static_cast<double>(wants[rank]));
        grants[rank] = std::min(grants[rank], share - share % kAlignmentBytes);
      }
    }
    return grants;
  }

  // The pages that take one part in `parts` of the room that KV and experts compete for.
  int64_t PagesWithin(int parts) const {
    const std::vector<RankFootprint> ranks = layouts_.Measure();
    int64_t pages = int64_t{DivideUp(inputs_.WantedContext(), kPageTokens)} * plan_.parallel();
    for (const Pool& pool : pools_) {
      const Footprint need = DrawOn(pool, ranks);
      if (need.page_bytes == 0) continue;
      pages = std::min(pages, (pool.free_bytes - need.fixed_bytes()) / parts / need.page_bytes);
    }
    return pages;
  }

  void SizeKv(int fitting_context) {
    const int64_t affordable = PagesWithin(kRoomPerContextByte) * kPageTokens;
    const auto context =
        static_cast<int>(std::clamp<int64_t>(affordable, fitting_context, inputs_.WantedContext()));
    if (!Fits(context)) Fits(fitting_context);
    const int64_t pages = plan_.kv_pages();
    plan_.set_kv_pages(static_cast<int>(
        std::clamp(PagesWithin(kRoomPerSpareKvByte), pages, pages * plan_.parallel())));
    if (has_caches_)
      plan_.set_idle_pages(static_cast<int>(
          std::clamp<int64_t>(PagesWithin(kRoomPerSpareKvByte), 1, plan_.kv_pages())));
  }

  int64_t SlotBytesWanted(int rank) const {
    const RankLayout& layout = Layout(rank);
    const int64_t all = layout.weights.ExpertBytes();
    if (!options_.expert_cache_slots) return all;
    return std::min(all, *options_.expert_cache_slots * LayOutCache(layout, plan_).slot_bytes);
  }

  void SizeOwnRows() {
    const Bytes rooms =
        Grant(Memory::kDevice, ByRank([&](int rank) { return SlotBytesWanted(rank); }));
    int rows = on_gpus_ ? kEfficientStepRows : kCpuStepRows;
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      const RankLayout& layout = Layout(rank);
      while (LayOutLoan(layout, rows).bytes > MostOwnBytes(rooms[rank])) rows /= 2;
    }
    SetOwnRows(std::max(rows, kFewestStepRows));
    if (!Fits()) SetOwnRows(kFewestStepRows);
  }

  void SizeCaches() {
    const Bytes grants =
        Grant(Memory::kDevice, ByRank([&](int rank) {
                const RankLayout& layout = Layout(rank);
                const int64_t loan =
                    LayOutCache(layout, plan_).WantedLoanBytes(layout, plan_.step_rows());
                const int64_t had = plan_.ranks(rank).tiers().cache().bytes();
                return std::max({SlotBytesWanted(rank), loan, had}) - had;
              }));
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      v1::ExpertCache& cache = *Tiers(rank).mutable_cache();
      cache.set_bytes(cache.bytes() + grants[rank]);
    }
    LimitStepToLoans();
    if (options_.expert_cache_slots || options_.prompt_path == "shared") return;
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) KeepWholeIfItFits(rank);
  }

  // Among unlike cards, one may have room for all of its share.
  void KeepWholeIfItFits(int rank) {
    if (Tiers(rank).cache().bytes() < Layout(rank).weights.ExpertBytes()) return;
    const v1::Plan before = plan_;
    plan_.mutable_ranks(rank)->clear_tiers();
    for (v1::RankPlan& each : *plan_.mutable_ranks()) {
      for (v1::LayerShare& layer : *each.mutable_layers()) layer.clear_shared_experts();
    }
    if (std::ranges::none_of(plan_.ranks(), &v1::RankPlan::has_tiers)) {
      plan_.clear_own_rows();
      plan_.clear_idle_pages();
    }
    layouts_.Forget();
    if (Fits()) return;
    plan_ = before;
    layouts_.Forget();
  }

  void LimitStepToLoans() {
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      while (HasCache(rank) &&
             LayOutLoan(Layout(rank), plan_.step_rows()).bytes > Tiers(rank).cache().bytes()) {
        plan_.set_step_rows(std::max(plan_.step_rows() / 2, plan_.own_rows()));
      }
    }
  }

  // Slots differ in size, so a tier that cannot hold all experts may leave nearly one slot unused.
  struct Load {
    int64_t expert_bytes = 0;
    int64_t slot_bytes = 0;
    int64_t most_resident_bytes = 0;

    int64_t Beyond(int64_t bytes, int64_t tier_bytes) const {
      return tier_bytes >= expert_bytes
                 ? 0
                 : std::max<int64_t>(bytes - std::max<int64_t>(tier_bytes - slot_bytes, 0), 0);
    }
    int64_t TierFor(int64_t bytes) const {
      return bytes == 0 ? 0 : std::min(bytes + slot_bytes, expert_bytes);
    }
  };

  Load LoadOf(int rank) const {
    if (!plan_.ranks(rank).has_tiers()) return {};
    const RankLayout& layout = Layout(rank);
    const CacheLayout cache = LayOutCache(layout, plan_);
    const int64_t bytes = plan_.ranks(rank).tiers().cache().bytes();
    const int64_t most = std::clamp<int64_t>(
        bytes - cache.least_bytes, 0,
        MostResidentBytes(bytes, cache.WantedLoanBytes(layout, kAmpleChunkRows)));
    return {layout.weights.ExpertBytes(), cache.slot_bytes, most - most % kAlignmentBytes};
  }

  // RAM goes first to the experts that no resident slot could take, and then to the others.
  void SizeRam() {
    std::vector<Load> loads(plan_.ranks_size());
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) loads[rank] = LoadOf(rank);
    for (const bool counts_residents : {true, false}) {
      const Bytes grants =
          Grant(Memory::kHot, ByRank([&](int rank) {
                  const Load& load = loads[rank];
                  return load.TierFor(load.Beyond(
                             load.expert_bytes, counts_residents ? load.most_resident_bytes : 0)) -
                         plan_.ranks(rank).tiers().hot_bytes();
                }));
      for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
        if (grants[rank] > 0) Tiers(rank).set_hot_bytes(Tiers(rank).hot_bytes() + grants[rank]);
      }
    }
    Bytes tails(plan_.ranks_size());
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      const Load& load = loads[rank];
      const int64_t short_bytes =
          load.Beyond(load.expert_bytes, plan_.ranks(rank).tiers().hot_bytes());
      const int64_t resident = std::min(load.TierFor(short_bytes), load.most_resident_bytes);
      tails[rank] = load.Beyond(short_bytes, resident);
      if (resident == 0) continue;
      v1::ExpertCache& cache = *Tiers(rank).mutable_cache();
      cache.set_resident_bytes(resident);
      cache.set_bytes(cache.bytes() - resident);
    }
    const Bytes cold =
        Grant(Memory::kCold, ByRank([&](int rank) {
                return plan_.ranks(rank).has_cold_node() ? loads[rank].TierFor(tails[rank]) : 0;
              }));
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      if (tails[rank] == 0) continue;
      Tiers(rank).set_cold_bytes(cold[rank]);
      Tiers(rank).set_file_bytes(loads[rank].Beyond(tails[rank], cold[rank]));
    }
  }

  // A layer's holder finds a part of its experts in VRAM, and so takes more of them.
  void BalanceSharedPath() {
    std::vector<double> weights(plan_.ranks_size());
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      const auto all = static_cast<double>(Layout(rank).weights.ExpertBytes());
      const v1::ExpertCache& cache = Tiers(rank).cache();
      const auto cached = static_cast<double>(
          std::min(cache.bytes() + cache.resident_bytes(), SlotBytesWanted(rank)));
      weights[rank] = all / std::max(all - cached, all / 8);
    }
    ShareLayers(inputs_.model, weights, plan_);
    layouts_.Forget();
  }

  void SetBudgets() {
    const std::vector<RankFootprint> footprints = layouts_.Measure();
    for (int index = 0; index < plan_.ranks_size(); ++index) {
      v1::RankPlan& rank = *plan_.mutable_ranks(index);
      v1::MemoryBudget& budget = *rank.mutable_memory() =
          MakeBudget(footprints[index].device(), plan_.kv_pages());
      if (!rank.has_tiers()) continue;
      const v1::ExpertTiers& tiers = rank.tiers();
      const int64_t on_device =
          on_gpus_ ? tiers.cache().bytes() + tiers.cache().resident_bytes() : tiers.hot_bytes();
      const int64_t spilled = std::max<int64_t>(Layout(index).weights.ExpertBytes() - on_device, 0);
      budget.set_spilled_file_bytes(std::min(tiers.file_bytes(), spilled));
      budget.set_spilled_ram_bytes(spilled - budget.spilled_file_bytes());
    }
  }

  const PlanInputs& inputs_;
  const PlanOptions& options_;
  const std::vector<Pool>& pools_;
  v1::Plan plan_;
  TrialLayouts layouts_{inputs_.model, plan_};
  const bool on_gpus_;
  const bool has_caches_;
};

}  // namespace

absl::StatusOr<v1::Plan> SizeSpilledPlan(const PlanInputs& inputs, const std::vector<Pool>& pools,
                                         v1::Plan plan) {
  return Spiller(inputs, pools, std::move(plan)).Finish();
}

}  // namespace yoke
