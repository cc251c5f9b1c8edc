// A rank's memory, with its weights in it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "worker/cache/encoder_cache.h"
#include "worker/cache/sequences.h"
#include "worker/ngram_server.h"
#include "worker/offload/expert_offload.h"

namespace yoke {

// What a rank needs beside its plan.
struct RankSetting {
  std::vector<int> cpus = {-1};     // See MakeCpuBackend.
  std::vector<int64_t> popularity;  // Like ExpertUses::Totals, or empty.
  Warn warn;                        // May be null.
  // Blocks until every rank has loaded its weights. May be null.
  std::function<void()> await_peers;
  // If conversations are kept on disk: the transfer buffers, which must outlive the rank.
  std::byte* transfer_buffers = nullptr;
  PortableLayout portable_layout;
  WrapUploads wrap_uploads;
};

struct LoadedRank {
  RankContext context;
  RankLayout layout;  // Its views of the weights must not be read, since the model may be gone.
  std::unique_ptr<HostPools> pools;
  Buffer weights, host_weights, activations;
  Sequences sequences;
  // These three may be null.
  std::unique_ptr<ExpertOffload> offload;
  std::unique_ptr<EncoderCache> images;
  std::unique_ptr<NgramServer> ngrams;

  // A part of the activations.
  template <typename T>
  T* Activation(int64_t ActivationsLayout::* part) const {
    return At<T>(activations, layout.activations.*part);
  }
  RowPlace* places() const { return Activation<RowPlace>(&ActivationsLayout::places); }
  SampledToken* sampled() const { return Activation<SampledToken>(&ActivationsLayout::sampled); }
};

// Allocates all memory, and then loads the weights.
absl::StatusOr<std::unique_ptr<LoadedRank>> LoadRank(const RankContext& context,
                                                     const ModelSpec& model, const v1::Plan& plan,
                                                     const RankLayout& layout,
                                                     const LoadProgress& progress,
                                                     const RankSetting& setting);

}  // namespace yoke
