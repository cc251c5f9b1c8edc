#include "coordinator/plan/offloading.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "common/model/cache_layout.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/plan/splits.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {
namespace {

// What these take of a device's room for experts, at most: KV beyond one context, and activations
// that are not borrowed from the expert cache.
constexpr int kRoomPerSpareKvByte = 16;
int64_t MostOwnBytes(int64_t room) { return std::max(room / 32, std::min(room / 8, 128 * kMib)); }

// Resident experts leave the rest of the cache to follow the text, and to hold the activations of
// prefill chunks. Those should be large, since each may have to read the file.
constexpr int kAmpleChunkRows = 4096;
int64_t MostResidentBytes(int64_t cache_bytes, int64_t ample_loan_bytes) {
  return cache_bytes - std::clamp(ample_loan_bytes, cache_bytes / 4, cache_bytes / 2);
}

using Bytes = std::vector<int64_t>;  // By rank.

class Offloader {
 public:
  Offloader(const PlanInputs& inputs, Trial& trial)
      : inputs_(inputs), options_(inputs.options), trial_(trial), plan_(trial.plan()) {}

  void Grow() {
    const bool has_caches = HasCache(0);
    const auto spare_pages = static_cast<int>(trial_.PagesWithin(kRoomPerSpareKvByte));
    plan_.set_kv_pages(std::max(plan_.kv_pages(), spare_pages));
    if (has_caches) plan_.set_idle_pages(std::max(spare_pages, 1));
    if (!plan_.exact()) SizeOwnRows();
    if (has_caches) SizeCaches();
    SizeRam();
    LimitStepToLoans();
    if (HasSharedPath(plan_)) BalanceSharedPath();
  }

 private:
  enum class Memory : uint8_t { kDevice, kHot, kCold };

  v1::ExpertTiers& Tiers(int rank) { return *plan_.mutable_ranks(rank)->mutable_tiers(); }
  bool HasCache(int rank) const { return plan_.ranks(rank).tiers().has_cache(); }
  const RankLayout& Layout(int rank) const { return trial_.Layout(rank); }

  // Without an expert cache to borrow from, those are all the rows.
  void SetOwnRows(int wanted) {
    const int rows = LegalRows(plan_, wanted);
    HasCache(0) ? plan_.set_own_rows(rows) : plan_.set_step_rows(rows);
  }

  // Ranks that want more than a pool has left share it in proportion to their wants.
  Bytes Grant(Memory memory, absl::FunctionRef<int64_t(int)> want_of) const {
    Bytes wants(plan_.ranks_size());
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) wants[rank] = want_of(rank);
    const std::vector<RankFootprint> ranks = trial_.Measure();
    const int64_t swap_pages = ReservedSwapPages(options_, ranks, plan_.context());
    Bytes grants = wants;
    for (const Pool& pool : trial_.pools()) {
      if (pool.is_vram != (memory == Memory::kDevice && OnGpus(plan_))) continue;
      const std::vector<int>& members = memory == Memory::kCold ? pool.guests : pool.ranks;
      int64_t wanted = 0;
      for (const int rank : members) wanted += wants[rank];
      const int64_t spare = std::max<int64_t>(
          trial_.SpareBytes(pool, ranks) - swap_pages * SwapPageBytes(pool, ranks), 0);
      if (wanted <= spare) continue;
      const double part = static_cast<double>(spare) / static_cast<double>(wanted);
      for (const int rank : members) {
        const auto share = static_cast<int64_t>(part * static_cast<double>(wants[rank]));
        grants[rank] = std::min(grants[rank], share - share % kAlignmentBytes);
      }
    }
    return grants;
  }

  int64_t SlotBytesWanted(int rank) const {
    const RankLayout& layout = Layout(rank);
    const int64_t all = layout.weights.ExpertBytes();
    if (!options_.expert_cache_slots) return all;
    return std::min(all, *options_.expert_cache_slots * LayOutCache(layout, plan_).slot_bytes);
  }

  void SizeOwnRows() {
    const Bytes rooms = Grant(Memory::kDevice, [&](int rank) { return SlotBytesWanted(rank); });
    int rows = OnGpus(plan_) ? kGpuChunkRows : kCpuChunkRows;
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      const RankLayout& layout = Layout(rank);
      while (LayOutLoan(layout, rows).bytes > MostOwnBytes(rooms[rank])) rows /= 2;
    }
    SetOwnRows(std::max(rows, kFewestChunkRows));
    if (!trial_.Fits()) SetOwnRows(kFewestChunkRows);
  }

  void SizeCaches() {
    const Bytes grants = Grant(Memory::kDevice, [&](int rank) {
      const RankLayout& layout = Layout(rank);
      const int64_t loan = LayOutCache(layout, plan_).WantedLoanBytes(layout, plan_.step_rows());
      const int64_t had = plan_.ranks(rank).tiers().cache().bytes();
      return std::max({SlotBytesWanted(rank), loan, had}) - had;
    });
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      v1::ExpertCache& cache = *Tiers(rank).mutable_cache();
      cache.set_bytes(cache.bytes() + grants[rank]);
    }
    LimitStepToLoans();
    if (options_.expert_cache_slots || options_.prompt_path == "shared") return;
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) KeepResidentIfItFits(rank);
  }

  // Among unlike cards, one may have room for all of its shard.
  void KeepResidentIfItFits(int rank) {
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
    trial_.ForgetPrograms();
    if (trial_.Fits()) return;
    plan_ = before;
    trial_.ForgetPrograms();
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
      const Bytes grants = Grant(Memory::kHot, [&](int rank) {
        const Load& load = loads[rank];
        return load.TierFor(load.Beyond(load.expert_bytes,
                                        counts_residents ? load.most_resident_bytes : 0)) -
               plan_.ranks(rank).tiers().hot_bytes();
      });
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
    const Bytes cold = Grant(Memory::kCold, [&](int rank) {
      return plan_.ranks(rank).has_cold_node() ? loads[rank].TierFor(tails[rank]) : 0;
    });
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      if (tails[rank] == 0) continue;
      Tiers(rank).set_cold_bytes(cold[rank]);
      Tiers(rank).set_file_bytes(loads[rank].Beyond(tails[rank], cold[rank]));
    }
  }

  // A layer's owner finds a part of its experts in VRAM, and so takes more of them.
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
    trial_.ForgetPrograms();
  }

  const PlanInputs& inputs_;
  const PlanOptions& options_;
  Trial& trial_;
  v1::Plan& plan_;
};

}  // namespace

void AddTiers(const PlanOptions& options, v1::Plan& plan) {
  for (v1::RankPlan& rank : *plan.mutable_ranks()) {
    v1::ExpertTiers& tiers = *rank.mutable_tiers();
    if (rank.gpu() < 0 && !options.expert_cache_slots) continue;
    tiers.mutable_cache()->set_most_slots(options.expert_cache_slots.value_or(0));
  }
}

void GrowOffloadedPlan(const PlanInputs& inputs, Trial& trial) { Offloader(inputs, trial).Grow(); }

absl::Status OfferPromptPaths(const PlanInputs& inputs, v1::Plan& plan) {
  if (plan.own_rows() == 0) return absl::OkStatus();
  const std::vector<RankSpeed> speeds = RankSpeeds(inputs.topology, inputs.rates, plan);
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (!plan.ranks(rank).has_tiers()) continue;
    v1::ExpertCache& cache = *plan.mutable_ranks(rank)->mutable_tiers()->mutable_cache();
    cache.set_pcie_bytes_per_second(speeds[rank].pcie_bytes_per_second.value);
    cache.set_cores_bytes_per_second(speeds[rank].cores_bytes_per_second.value);
  }

  const std::string& forced = inputs.options.prompt_path;
  for (const v1::PromptPath path : {v1::PROMPT_PATH_CPU, v1::PROMPT_PATH_OWN,
                                    v1::PROMPT_PATH_BORROWED, v1::PROMPT_PATH_SHARED}) {
    const bool is_wanted = forced != "auto" ? PathName(path) == forced
                                            : !plan.exact() || path == v1::PROMPT_PATH_BORROWED;
    if (!is_wanted || (path == v1::PROMPT_PATH_SHARED && !SharedFlowOf(plan))) continue;
    const int most_rows = path >= v1::PROMPT_PATH_BORROWED ? plan.step_rows() : plan.own_rows();
    for (int rows = most_rows; rows >= (plan.exact() ? most_rows : plan.own_rows()); rows /= 2) {
      v1::PromptOption& option = *plan.add_prompt_options();
      option.set_path(path);
      option.set_chunk_rows(rows);
    }
  }
  if (!plan.prompt_options().empty()) return absl::OkStatus();
  return Invalid(
      "--prompt-path shared needs the layer split on two or more ranks, and an expert for each; "
      "under the other splits, the ranks share the experts on every path");
}

}  // namespace yoke
