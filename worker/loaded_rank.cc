#include "worker/loaded_rank.h"

#include "proto/plan.pb.h"

namespace yoke {

absl::StatusOr<std::unique_ptr<LoadedRank>> LoadRank(const RankContext& context,
                                                     const ModelSpec& model, const v1::Plan& plan,
                                                     const RankLayout& layout,
                                                     const LoadProgress& progress,
                                                     const RankSetting& setting) {
  Backend& backend = context.backend;
  const v1::RankPlan& own = plan.ranks(context.rank);
  RETURN_IF_ERROR(backend.Reserve(layout.limits));
  auto pools = std::make_unique<HostPools>(backend, context.rank, setting.warn);
  ASSIGN_OR_RETURN(Sequences sequences,
                   Sequences::Allocate(backend, *pools, layout, plan,
                                       own.has_cold_node() ? own.cold_node() : own.numa_node()));
  auto rank = std::make_unique<LoadedRank>(LoadedRank{.context = context,
                                                      .layout = layout,
                                                      .pools = std::move(pools),
                                                      .sequences = std::move(sequences)});
  ASSIGN_OR_RETURN(rank->weights, backend.Allocate(layout.weights.bytes));
  ASSIGN_OR_RETURN(rank->activations, backend.Allocate(layout.activations.bytes));
  if (layout.weights.host_bytes > 0) {
    ASSIGN_OR_RETURN(rank->host_weights, backend.AllocateHost(layout.weights.host_bytes));
  }

  const v1::ExpertTiers& tiers = own.tiers();
  const int64_t total_bytes = layout.weights.bytes + tiers.cache().resident_bytes() +
                              tiers.hot_bytes() + tiers.cold_bytes();
  WeightLoader loader(*model.files, backend, total_bytes, progress);
  loader.Load(layout.weights, rank->weights.get(), rank->host_weights.get());
  if (layout.widths.looked_up > 0) {
    ASSIGN_OR_RETURN(std::unique_ptr<NgramTable> table, NgramTable::Open(model, setting.cpus));
    ASSIGN_OR_RETURN(
        rank->ngrams,
        NgramServer::Start(backend, std::move(table), layout.limits.sampled_rows, plan.step_rows(),
                           rank->Activation<LinkState>(&ActivationsLayout::lookup_state)));
  }
  if (model.vision && layout.vision) {
    ASSIGN_OR_RETURN(rank->images, EncoderCache::Load(backend, {rank->weights.get()}, *model.vision,
                                                      *layout.vision));
    backend.UseScratch(nullptr, layout.limits);
  }
  if (own.has_tiers()) {
    const auto load = tiers.has_cache() ? LoadCachedOffload : LoadPooledOffload;
    ASSIGN_OR_RETURN(rank->offload,
                     load({backend, *rank->pools, loader, model, plan, own, layout, setting.cpus,
                           setting.popularity, rank->sequences.shareable(), setting.wrap_uploads}));
    if (tiers.has_cache()) rank->sequences.ShareWith(rank->offload.get());
  }
  if (setting.transfer_buffers != nullptr) {
    rank->pools->Lock(setting.transfer_buffers, setting.portable_layout.buffers().bytes());
    rank->sequences.Connect(setting.transfer_buffers, setting.portable_layout, context.rank);
  }
  RETURN_IF_ERROR(backend.Finish());
  loader.Finish();
  return rank;
}

}  // namespace yoke
