// A CPU rank's tiers. Its results do not depend on where an expert lies.
#include "worker/tiers/expert_homes.h"

namespace yoke {
namespace {

class PooledTiers final : public ExpertTiers {
 public:
  PooledTiers(Backend& backend, ExpertHomes homes)
      : backend_(backend), homes_(std::move(homes)), counts_(homes_.ids()) {}

  std::byte* BeginPass(v1::PromptPath /*path*/, int /*rows*/, int64_t /*loan_bytes*/) override {
    return nullptr;
  }

  void Mix(int index, const Batch& batch, const Normed& /*input*/, const Routing& routing,
           Experts experts, const Sum& sum) override {
    const ExpertHomes::Layer& layer = homes_.layers()[index];
    homes_.ReadAheadAfter(layer, batch.rows * routing.experts_per_row);
    experts.hosted = homes_.Hosted(layer).hosted;
    experts.uses = &counts_[layer.first_id];
    MixExperts(backend_, batch, routing, experts, sum);
  }

  std::shared_future<v1::ExpertTraffic> EndPass() override {
    v1::ExpertTraffic traffic;
    for (const int id : homes_.ranking()) {
      if (counts_[id] > 0) CountBytes(homes_.TierOf(id), homes_.LayerOf(id).slot_bytes, traffic);
    }
    uses_.Collect(counts_);
    return AtOnce(traffic);
  }

 private:
  Backend& backend_;
  ExpertHomes homes_;
  std::vector<int32_t> counts_;  // Of this pass.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertTiers>> LoadPooledTiers(const TierSource& source) {
  std::vector<int> cpus = source.cpus;
  cpus[0] = -1;  // The back end has pinned this thread already.
  ASSIGN_OR_RETURN(std::shared_ptr<cpu::ThreadPool> threads, cpu::ThreadPool::Create(cpus));
  ASSIGN_OR_RETURN(ExpertHomes homes, ExpertHomes::Load(source, std::move(threads)));
  return std::make_unique<PooledTiers>(source.backend, std::move(homes));
}

}  // namespace yoke
