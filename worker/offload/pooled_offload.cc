// Offloading for a CPU rank, which only has pools in RAM. Its results do not depend on where an
// expert lies.
#include "worker/offload/host_expert_store.h"

namespace yoke {
namespace {

class PooledOffload final : public ExpertOffload {
 public:
  PooledOffload(Backend& backend, HostExpertStore store)
      : backend_(backend), store_(std::move(store)), counts_(store_.ids()) {}

  std::byte* BeginPass(v1::PromptPath /*path*/, int /*rows*/, int64_t /*loan_bytes*/) override {
    return nullptr;
  }

  void RunExperts(int index, const Batch& batch, const Normed& /*input*/, const Routing& routing,
                  Experts experts, const Sum& sum) override {
    const HostExpertStore::Layer& layer = store_.layers()[index];
    store_.ReadAheadAfter(layer, batch.rows * routing.experts_per_row);
    experts.hosted = store_.Hosted(layer).hosted;
    experts.uses = &counts_[layer.first_id];
    RunMoe(backend_, batch, routing, experts, sum);
  }

  std::shared_future<v1::ExpertTraffic> EndPass() override {
    v1::ExpertTraffic traffic;
    for (const int id : store_.ranking()) {
      if (counts_[id] > 0) CountBytes(store_.TierOf(id), store_.LayerOf(id).slot_bytes, traffic);
    }
    uses_.Collect(counts_);
    return AtOnce(traffic);
  }

 private:
  Backend& backend_;
  HostExpertStore store_;
  std::vector<int32_t> counts_;  // Of this pass.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertOffload>> LoadPooledOffload(const OffloadSource& source) {
  std::vector<int> cpus = source.cpus;
  cpus[0] = -1;  // The back end has pinned this thread already.
  ASSIGN_OR_RETURN(std::shared_ptr<cpu::ThreadPool> threads, cpu::ThreadPool::Create(cpus));
  ASSIGN_OR_RETURN(HostExpertStore store, HostExpertStore::Load(source, std::move(threads)));
  return std::make_unique<PooledOffload>(source.backend, std::move(store));
}

}  // namespace yoke
