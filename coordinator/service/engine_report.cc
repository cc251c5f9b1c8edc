#include "coordinator/service/engine_report.h"

#include <algorithm>
#include <fstream>

#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/supervisor/pool_pages.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

void DescribeRecovery(const EngineStatus& engine, v1::StatusResponse& status) {
  status.set_state(v1::STATE_RECOVERING);
  const std::string absence = DescribeAbsentHosts(engine.ranks);
  status.set_error(absence.empty() ? ToValidUtf8(std::string(engine.fault.message())) : absence);
  const auto [loaded_bytes, total_bytes] = LoadedAndTotalBytes(engine.ranks);
  status.mutable_progress()->set_activity("restarting the ranks");
  status.mutable_progress()->set_done_bytes(loaded_bytes);
  status.mutable_progress()->set_total_bytes(total_bytes);
}

v1::DraftStatus DraftStatusOf(const DraftUse& use) {
  v1::DraftStatus status;
  status.set_drafted_tokens(use.drafted_tokens);
  status.set_accepted_tokens(use.accepted_tokens);
  status.set_acceptance_rate(static_cast<double>(use.accepted_tokens) /
                             static_cast<double>(std::max<int64_t>(use.drafted_tokens, 1)));
  status.set_gain(use.seconds > 0 ? use.plain_seconds / use.seconds : 1);
  return status;
}

void AddDiskTotals(const DiskUse& use, v1::DiskStatus& disk) {
  disk.set_restored_tokens(disk.restored_tokens() + use.restored_tokens);
  disk.set_read_bytes(disk.read_bytes() + use.read_bytes);
  disk.set_written_bytes(disk.written_bytes() + use.written_bytes);
  disk.set_failed_reads(disk.failed_reads() + use.failed_reads);
  disk.set_failed_writes(disk.failed_writes() + use.failed_writes);
  // These two also describe the folder while no model is loaded.
  disk.set_budget_bytes(use.budget_bytes);
  disk.set_stored_bytes(use.stored_bytes);
}

}  // namespace

void AddTotals(const EngineStatus& engine, v1::StatusResponse& status) {
  const SchedulerStatus& scheduler = engine.scheduler;
  status.set_restarts(status.restarts() + engine.restarts);
  status.set_prompt_tokens(status.prompt_tokens() + scheduler.prompt_tokens);
  status.set_generated_tokens(status.generated_tokens() + scheduler.generated_tokens);
  status.set_cached_tokens(status.cached_tokens() + scheduler.cached_tokens);
  if (scheduler.disk) AddDiskTotals(*scheduler.disk, *status.mutable_disk());
}

void DescribeEngine(const EngineStatus& engine, const v1::Plan& plan, v1::StatusResponse& status) {
  if (status.state() == v1::STATE_READY && engine.state == EngineState::kRecovering) {
    DescribeRecovery(engine, status);
  }
  const SchedulerStatus& scheduler = engine.scheduler;
  *status.mutable_plan() = plan;
  for (const RankStatus& rank : engine.ranks) status.add_locked_bytes(rank.locked_bytes);
  status.set_kv_pages_used(scheduler.kv_pages_used);
  status.set_running_requests(scheduler.running);
  status.set_queued_requests(scheduler.queued);
  if (plan.speculate() != "off") *status.mutable_drafts() = DraftStatusOf(scheduler.drafts);
  if (scheduler.disk) status.mutable_disk()->set_pending_nodes(scheduler.disk->pending_nodes);
  if (std::ranges::any_of(plan.ranks(), &v1::RankPlan::has_tiers)) {
    v1::ExpertStatus& experts = *status.mutable_experts();
    *experts.mutable_traffic() = scheduler.tiers.traffic;
    experts.set_hit_rate(HitRate(scheduler.tiers.traffic));
    experts.set_last_path(scheduler.tiers.path);
    experts.set_last_chunk_tokens(scheduler.tiers.chunk_rows);
  }
}

std::vector<v1::PoolStatus> CountPools(const std::vector<RankStatus>& ranks) {
  std::vector<v1::PoolStatus> pools;
  for (int index = 0; const RankStatus& rank : ranks) {
    std::ifstream maps("/proc/" + std::to_string(rank.pid) + "/numa_maps");
    const std::vector<std::map<int, int64_t>> pages = CountPoolPages(maps, rank.pools);
    for (size_t i = 0; i < pages.size(); ++i) {
      v1::PoolStatus& pool = pools.emplace_back();
      pool.set_rank(index);
      pool.set_name(rank.pools[i].name);
      pool.set_bytes(rank.pools[i].bytes);
      pool.mutable_pages()->insert(pages[i].begin(), pages[i].end());
    }
    ++index;
  }
  return pools;
}

}  // namespace yoke
