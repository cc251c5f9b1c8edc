// Turns steps into work on a rank's back end.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "worker/draft_head.h"
#include "worker/image_rows.h"
#include "worker/layers/vocabulary.h"
#include "worker/models/model.h"
#include "worker/sequences.h"
#include "worker/staggering.h"
#include "worker/tiers/tiers.h"

namespace yoke {

// What a rank needs beside its plan.
struct RankSetting {
  std::vector<int> cpus = {-1};     // See MakeCpuBackend.
  std::vector<int64_t> popularity;  // Like ExpertUses::Totals, or empty.
  Warn warn;                        // May be null.
  // Blocks until every rank has loaded its weights. May be null.
  std::function<void()> await_peers;
};

// Owns the rank's weights, activations and sequences. Only the back end's thread may call it.
class Executor {
 public:
  // Allocates all memory, and then loads the weights.
  static absl::StatusOr<std::unique_ptr<Executor>> Load(
      const RankContext& context, const ModelSpec& model, const v1::Plan& plan,
      const RankLayout& layout, const LoadProgress& progress, const RankSetting& setting);

  // Prepares the Replay of every size of decode step and of staggered window, and of every guess.
  absl::Status CaptureDecoding();

  // Queues a step that StepChecker has accepted. Its outputs will be at sampled(), in its order,
  // if this rank samples. The result is valid if the step reads experts from tiers.
  absl::StatusOr<std::shared_future<v1::ExpertTraffic>> Queue(const internal::Step& step,
                                                              Staging& staging);

  bool samples() const { return context_.rank == flow_.sampler(); }
  const SampledToken* sampled() const { return Activation<SampledToken>(offsets_.sampled); }
  ExpertTiers* tiers() const { return memory_.tiers.get(); }  // May be null.
  const HostPools& pools() const { return *memory_.pools; }

 private:
  struct Memory {
    std::unique_ptr<HostPools> pools;
    Buffer weights, host_embedding, draft_embedding, activations;
    Sequences sequences;
    std::unique_ptr<ExpertTiers> tiers;
    std::unique_ptr<ImageRows> images;
  };

  Executor(const RankContext& context, const ModelSpec& spec, const v1::Plan& plan,
           const RankLayout& layout, Memory memory, const Vocabulary& vocabulary,
           std::unique_ptr<Model> model, std::unique_ptr<DraftHead> draft_head);

  // Orders a step's rows, fills the vectors below, and returns the number of single rows.
  int Arrange(const internal::Step& step);
  absl::StatusOr<std::span<const float>> LookUp();
  // For a step that does more than decode.
  void EmitOutputs(bool withholds_tokens, Staging& staging);

  // These two surround each run of Decode or Forward, also one that is replayed.
  void BeginPass(v1::PromptPath path, int rows);
  std::shared_future<v1::ExpertTraffic> EndPass();

  bool CanStagger(int rows) const;
  Batch WindowOf(int rows) const;
  // These two need padding in places().
  void CaptureWindows();
  void CaptureGuesses(int most);
  // Begins the pass of one short run, drafted or of a prompt, and returns whether that is to be
  // staggered.
  bool BeginWindow(int rows, Staging& staging);

  void ReplayDecode(int rows, bool withholds_tokens);
  void Decode(int rows, bool withholds_tokens);
  Pass PassOf(Relay& relay, const Batch& batch) const;
  void Forward(const Flow& flow, const Batch& batch);
  void InsertImages();
  void Follow(const Batch& batch);
  void Draft(const internal::Drafting& drafting, Staging& staging);
  void ReplayGuess(int depth);
  void Guess(int depth);
  void Emit(int rows, Rows hidden, const RowPlace* places, SampledToken* out);
  void AppendTokens(int rows, const RowPlace* places, SampledToken* sampled);

  template <typename T>
  T* Activation(int64_t offset_bytes) const {
    return At<T>(memory_.activations, offset_bytes);
  }
  RowPlace* places() const { return Activation<RowPlace>(offsets_.places); }
  int32_t* window_marks() const { return Activation<int32_t>(offsets_.window_marks); }
  void UseMemory(std::byte* memory, const PassLayout& layout);
  void UseOwnMemory();

  RankContext context_;
  const RankLayout layout_;
  const OpLimits& limits_ = layout_.limits;
  const ActivationsLayout& offsets_ = layout_.activations;
  int parallel_;
  int step_rows_;
  Flow flow_;
  std::optional<Flow> shared_flow_;
  std::optional<Staggering> staggering_;     // From CaptureWindows on.
  std::vector<Interval> vocabulary_shares_;  // By rank.
  Memory memory_;
  Sequences& sequences_ = memory_.sequences;
  Vocabulary vocabulary_;
  std::unique_ptr<Model> model_;
  std::unique_ptr<DraftHead> draft_head_;  // May be null.

  // Of the pass being queued: the rank's own memory, or a loan from the expert cache.
  Rows residual_, working_, looked_up_;
  std::byte* scratch_ = nullptr;
  OpLimits scratch_limits_;
  std::shared_future<v1::ExpertTraffic> last_traffic_;

  // Of the step being queued, and kept so that steps allocate nothing.
  std::vector<RowPlace> places_;
  std::vector<Run> runs_;
  std::vector<Mark> marks_;
  std::vector<std::pair<const internal::Chunk*, int>> image_chunks_;  // With their first rows.
  std::vector<std::span<const int32_t>> row_tokens_;
  std::vector<RowPlace> output_places_;
  std::vector<int32_t> output_rows_;
};

}  // namespace yoke
