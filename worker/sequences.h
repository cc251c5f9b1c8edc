// What a rank keeps of its sequences from step to step.
#pragma once

#include <span>
#include <vector>

#include "common/model/rank_layout.h"
#include "kernels/history.h"
#include "kernels/images.h"
#include "worker/sequence_store.h"
#include "worker/staging.h"

namespace yoke {

namespace internal {
class Admission;
class Chunk;
class Drafting;
class Step;
}  // namespace internal

// Each slot's tokens, sampling rule, page table and state, and the KV pages that all slots share,
// in the back end's memory. A page holds all of the rank's layers, one after another.
class Sequences {
 public:
  // Parks on `node`.
  static absl::StatusOr<Sequences> Allocate(Backend& backend, HostPools& pools,
                                            const RankLayout& layout, const v1::Plan& plan,
                                            int node);

  // The memory of all states and pages, and the cache that uses those which are free.
  std::span<std::byte> shareable() const { return {stored_.get(), stored_bytes_}; }
  void ShareWith(ExpertTiers* tiers);

  // Queues all that a step which StepChecker has accepted does before its rows run.
  void Update(const internal::Step& step, Staging& staging);

  // Replaces a slot's tokens from `first` on.
  void SetTokens(RowPlace first, std::span<const int32_t> given, Staging& staging);

  // Queues rowwise::Halt for the batch's single rows, if the rank has state.
  void Halt(int rows, RowPlace* places) const;

  // Whether TokensUpTo can do without waiting for the queue, where a token may yet be drawn.
  bool KnowsToken(RowPlace place) const { return place.position < std::ssize(known_[place.slot]); }
  // Valid until the next call for that slot with a later position.
  std::span<const int32_t> TokensUpTo(RowPlace place);

  TokenTable tokens() const;
  const Sampling* sampling() const;
  ImageSpans images() const;
  KvLayer kv() const;  // With `base` at the start of the first page.
  SlotState state() const { return {states_.data(), states_.piece_bytes()}; }

 private:
  Sequences(Backend& backend, const RankLayout& layout, const v1::Plan& plan, Buffer tables,
            Buffer stored, Parking parked_states, Parking parked_pages);

  uint32_t* Mask(int slot) const;
  void UploadSampling(const internal::Admission& admission, Staging& staging);
  void Admit(const internal::Admission& admission, Staging& staging);
  void Prepare(const internal::Chunk& chunk, Staging& staging);

  Backend& backend_;
  SequencesLayout layout_;
  KvType kv_type_;
  Buffer tables_;
  Buffer stored_;
  size_t stored_bytes_;
  SequenceStore states_, pages_;
  std::vector<std::vector<int32_t>>
      known_;  // By slot: the first tokens, if the host looks rows up.
};

}  // namespace yoke
